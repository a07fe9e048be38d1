"""Ridge regression of the participants' reaction-time percentiles, with each image held out in turn."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from .folds import Masks
from .hyperparameters import SD_FLOOR

FloatArray = NDArray[np.float64]


def standardize_columns(values: NDArray[np.floating]) -> NDArray[np.float32]:
    """Standardize each column, and divide by the square root of their count, so that rows have a norm of about 1."""
    centered = values.reshape(len(values), -1) - values.reshape(len(values), -1).mean(axis=0, dtype=np.float64)
    sd = centered.std(axis=0)
    return (centered / np.maximum(sd, SD_FLOOR * sd.mean() + 1e-300) / len(sd) ** 0.5).astype(np.float32)


def predict_percentiles(
    inputs: NDArray[np.float32],
    percentiles: FloatArray,
    image_indices: NDArray[np.intp],
    training_masks: Sequence[Masks] | Masks,
    penalty: float,
) -> tuple[FloatArray, FloatArray]:
    """Predict each trial's mean percentile, minus the training trials' mean. `percentiles` is (trials, participants).

    Return the predictions from all other images, and those from the trials in each of `training_masks`. A trial's
    weight is proportional to its response count. The training mean is not added back: the other images' mean is highest
    for the fastest image, so it would lower every score.
    """
    response_counts = (~np.isnan(percentiles)).sum(axis=1)
    means = np.nansum(percentiles, axis=1) / np.maximum(response_counts, 1)
    weights = response_counts / response_counts.mean()
    features = _reduce_columns(inputs)
    scaled_features = features * np.sqrt(weights)[:, None]

    def compute_gram_matrix(rows: FloatArray) -> FloatArray:
        return rows.T @ rows + penalty * np.eye(rows.shape[1])

    def predict_from_subset(mask: Masks) -> FloatArray:
        subset_weights = weights * mask
        moments = (subset_weights * (means - subset_weights @ means / (subset_weights.sum() or 1))) @ features
        return features @ np.linalg.solve(compute_gram_matrix(scaled_features[mask]), moments)

    # In these coordinates the regularized Gram matrix is the identity, so holding out an image is a small update.
    whitened = np.linalg.solve(np.linalg.cholesky(compute_gram_matrix(scaled_features)), features.T).T
    targets = means - np.average(means, weights=weights)
    held_out_predictions = _hold_out_images(whitened, weights, targets, image_indices)
    return held_out_predictions, np.array([predict_from_subset(mask) for mask in training_masks])


def _reduce_columns(inputs: NDArray[np.float32]) -> FloatArray:
    """Return float64 features with the same dot products as the rows of `inputs`, and no more columns than rows."""
    if inputs.shape[1] <= len(inputs):
        return inputs.astype(np.float64)
    kernel = (inputs @ inputs.T).astype(np.float64)
    jitter = 1e-6 * kernel.trace() + 1e-12  # exceeds the float32 rounding errors in the eigenvalues
    return np.linalg.cholesky(kernel + jitter * np.eye(len(kernel)))


def _hold_out_images(
    whitened: FloatArray, weights: FloatArray, targets: FloatArray, image_indices: NDArray[np.intp]
) -> FloatArray:
    """Return each image's predictions without its own trials, by the Woodbury identity. Its trials are contiguous.

    The targets are centered without that image too. Otherwise the others would sum to minus its own, from which wide
    features recover it. The fit is linear, so the fit of a constant is subtracted, times the others' mean.
    """
    columns = np.column_stack([targets, np.ones_like(targets)])
    fitted_values = whitened @ (whitened.T @ (weights[:, None] * columns))
    residuals, totals, predictions = columns - fitted_values, weights @ columns, np.empty_like(targets)
    for indices in np.split(np.arange(len(targets)), np.flatnonzero(np.diff(image_indices)) + 1):
        leverages = whitened[indices] @ whitened[indices].T * weights[indices]
        corrections = leverages @ np.linalg.solve(np.eye(len(indices)) - leverages, residuals[indices])
        target_sum, weight_sum = totals - weights[indices] @ columns[indices]
        predictions[indices] = (fitted_values[indices] - corrections) @ [1, -target_sum / max(weight_sum, 1e-9)]
    return predictions
