"""The binned ROC curve, and bootstrap replicates of its area."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .inputs import Floats

Trial = tuple[NDArray[Any], NDArray[np.bool_]]  # each cell's affinity, and whether it is inside the object

THRESHOLD_COUNT = 2048  # for the replicates and the returned curve. The score itself uses every distinct affinity.
# The thresholds are quantiles of every SUBSAMPLE_STEP-th cell. They are quantiles of all cells if that subsample is
# smaller than MIN_SUBSAMPLE_SIZE, or if its binned area differs from the exact area by more than AREA_TOLERANCE.
SUBSAMPLE_STEP = 7
MIN_SUBSAMPLE_SIZE = 64
AREA_TOLERANCE = 1e-3


def compute_area(inside_weights: Floats, outside_weights: Floats) -> Any:
    """Return the ROC area from each class's weights, by ascending affinity along the last axis. Ties count half."""
    return (inside_weights * _compute_weight_below(outside_weights)).sum(axis=-1)


def bootstrap_area(
    trials: Sequence[Trial], weights: Any, image_indices: Any, image_counts: Floats, exact_area: float
) -> tuple[Floats, Floats, Floats]:
    """Return the bootstrap replicates of the area, and the original data's false and true positive rates.

    `image_indices` gives each trial's row in `image_counts`, whose column 0 is the original data. `exact_area` is the
    area of the original data without binning.
    """
    can_subsample = sum(len(affinities) for affinities, _ in trials) >= MIN_SUBSAMPLE_SIZE * SUBSAMPLE_STEP
    for step in (SUBSAMPLE_STEP, 1) if can_subsample else (1,):
        image_histograms = _compute_image_histograms(trials, weights, image_indices, len(image_counts), step)
        if abs(compute_area(*_pool_histograms(image_histograms, image_counts)) - exact_area) <= AREA_TOLERANCE:
            break
    return bootstrap_histograms(image_histograms, image_counts)


def bootstrap_histograms(image_histograms: Floats, image_counts: Floats) -> tuple[Floats, Floats, Floats]:
    """Like `bootstrap_area`, from the inside and outside weights in ascending bins, with shape (2, images, bins)."""
    tpr, fpr = (np.r_[0, histogram[::-1].cumsum()] for histogram in _pool_histograms(image_histograms, image_counts))
    # The sums over bins are linear, so they are computed once per image, and not once per bootstrap sample.
    (inside_weights, outside_weights), samples = image_histograms, image_counts[:, 1:].T
    raw_areas = np.einsum("sb,sb->s", samples @ inside_weights, samples @ _compute_weight_below(outside_weights))
    with np.errstate(invalid="ignore"):
        return raw_areas / (samples @ inside_weights.sum(axis=1)) / (samples @ outside_weights.sum(axis=1)), fpr, tpr


def _pool_histograms(image_histograms: Floats, image_counts: Floats) -> Floats:
    """Return the original data's inside and outside histograms, each with a sum of 1."""
    class_histograms = image_counts[:, 0] @ image_histograms
    return class_histograms / class_histograms.sum(axis=1, keepdims=True)


def _compute_weight_below(weights: Floats) -> Floats:
    return weights.cumsum(axis=-1) - weights / 2


def _compute_image_histograms(
    trials: Sequence[Trial], weights: Any, image_indices: Any, image_count: int, subsample_step: int
) -> Floats:
    """Return the weight of the inside and of the outside cells in each affinity bin, with shape (2, images, bins)."""
    bin_edges = np.unique(
        np.quantile(
            np.concatenate([affinities[::subsample_step] for affinities, _ in trials]),
            np.linspace(0, 1, THRESHOLD_COUNT),
        )
    )
    histograms = np.zeros((2, image_count, len(bin_edges) + 1))
    for (affinities, is_inside), weight, image_index in zip(trials, weights, image_indices, strict=True):
        for class_index, class_affinities in enumerate((affinities[is_inside], affinities[~is_inside])):
            cumulative_counts = np.searchsorted(np.sort(class_affinities), bin_edges)
            histograms[class_index, image_index] += (
                weight * np.diff(cumulative_counts, prepend=0, append=len(class_affinities)) / len(class_affinities)
            )
    return histograms
