"""The object-centricity AUC from per-trial affinities. It depends only on NumPy."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .anchors import resolve_anchor_cells
from .bootstrap import assign_image_indices, compute_confidence_interval, draw_image_counts
from .curve import Trial, bootstrap_area, compute_area
from .inputs import Floats, align_by_label, is_labeled, match_label_order, to_float_array
from .matched import bootstrap_mean
from .study import bootstrap_study_area, compute_class_histograms

VARIANTS = ("pooled", "study", "matched")
# The number of cells that are sorted at a time. A block fits the CPU cache, so run time is linear in the input size.
BLOCK_SIZE = 1 << 16


def compute(
    *,
    predictions: Any,
    references: Any,
    sample_weight: Any = None,
    images: Any = None,
    curve: bool = False,
    variant: str = "pooled",
    anchor_cell: str | None = None,
) -> dict[str, Any]:
    """Compute the area under the ROC curve whose rates are averaged over trials at each shared threshold.

    Inputs can be lists, arrays, tensors or pandas objects. pandas objects are matched by label. A cell that is NaN or
    masked in either input is ignored. A trial with no cell inside the object, or none outside it, is dropped.

    Args:
        predictions: For each trial, an array with each cell's affinity to the anchor. Trials may differ in shape. A
            DataFrame has one row per trial.
        references: For each trial, an array of the same shape: 1 or True inside the object, 0 or False outside it.
        sample_weight: One positive weight per trial. A weight of n is equivalent to repeating the trial n times.
        images: The name or number of each trial's image. Adds a 95% confidence interval, bootstrapped over images.
        curve: Whether to add the ROC curve.
        variant: "pooled" uses the affinities as they are, and every distinct one as a threshold. "study" scales each
            trial's affinities to 0..1, and uses the thresholds 0, 0.02, ..., 1. The study also counts pixels and
            includes the anchor, so pass maps and masks at pixel resolution, or use `from_features`. The "matched"
            variant needs each anchor's position, so only `from_features` computes it.
        anchor_cell: For the "pooled" variant: "drop" ignores each trial's highest affinity as the anchor's own, and
            "keep" scores every cell. By default, maps that appear to include the anchor's cell are an error.

    Returns:
        A dictionary with these keys.

        - `auc`: The area, from 0 to 1. 0.5 is chance.
        - `trials`: The number of scored trials.
        - `left_out`: The number of dropped trials, if there are any.
        - `ignored_cells`: The number of NaN or masked cells, if there are any.
        - `auc_low`, `auc_high`: Only with `images`. The confidence interval. Both are NaN if all scored trials share
          one image, or if more than 2.5% of the bootstrap replicates are undefined.
        - `false_positive_rate`, `true_positive_rate`: Only with `curve`. Two ascending lists, from up to 2,048
          thresholds.

    Raises:
        ValueError: Lengths, shapes or labels differ; an affinity is infinite; all affinities are equal; a reference is
            not 0 or 1; `sample_weight`, `images`, `variant` or `anchor_cell` is invalid; the maps include the anchor's
            cell; or no trial can be scored.
    """
    validate_variant(variant, curve=curve)
    if variant == "matched":
        raise ValueError("variant='matched' requires each anchor's position. Use object_centricity_auc.from_features.")
    references, predictions, sample_weight, images = align_by_label(
        references=references, predictions=predictions, sample_weight=sample_weight, images=images
    )
    input_trials = validate_trials(predictions, references)
    weights = validate_weights(sample_weight, len(input_trials))
    filtered_trials = [_drop_ignored_cells(trial) for trial in input_trials]
    trials: list[Any]
    if variant == "study":
        trials = [
            compute_class_histograms(affinities, is_inside, ~is_inside) for affinities, is_inside in filtered_trials
        ]
    else:
        trials = [
            trial if trial[1].any() and not trial[1].all() else None
            for trial in resolve_anchor_cells(filtered_trials, anchor_cell)
        ]
    if all(trial is None for trial in trials):
        raise ValueError("references has no trial with at least one cell inside the object and one outside it.")
    image_indices = None if images is None else assign_image_indices(images, len(trials))
    scores = score_trials(trials, weights, image_indices, curve=curve, variant=variant)
    if ignored_count := sum(len(cells) for cells, _ in input_trials) - sum(len(cells) for cells, _ in filtered_trials):
        scores["ignored_cells"] = ignored_count
    return scores


def validate_variant(variant: Any, *, curve: bool) -> None:
    if variant not in VARIANTS:
        raise ValueError(f"variant must be one of {', '.join(map(repr, VARIANTS))}, got {variant!r}.")
    if variant == "matched" and curve:
        raise ValueError("curve=True is not available for variant='matched', which has no common thresholds.")


def score_trials(
    trials: list[Any], weights: Floats, image_indices: NDArray[np.intp] | None, *, curve: bool, variant: str
) -> dict[str, Any]:
    """Return the dictionary of `compute`. Each trial is as `bootstrap_variant` takes it, or None if dropped."""
    scored_indices = [index for index, trial in enumerate(trials) if trial is not None]
    if image_indices is None:
        scored_image_indices, image_counts = np.zeros(len(scored_indices), np.intp), np.ones((1, 1))
    else:
        scored_image_indices = image_indices[scored_indices]
        image_counts = draw_image_counts(int(image_indices.max()) + 1)
    scored_trials, weights = [trials[index] for index in scored_indices], weights[scored_indices]
    scores: dict[str, Any] = {"auc": np.nan, "trials": len(scored_trials)}
    if len(scored_trials) < len(trials):
        scores["left_out"] = len(trials) - len(scored_trials)
    if variant == "pooled" and image_indices is None and not curve:  # only the interval and the curve need binning
        return scores | {"auc": _compute_exact_area(scored_trials, weights)}
    scores["auc"], replicates, fpr, tpr = bootstrap_variant(
        variant, scored_trials, weights, scored_image_indices, image_counts
    )
    if image_indices is not None:
        scores["auc_low"], scores["auc_high"] = compute_confidence_interval(replicates, scored_image_indices)
    if curve:
        scores |= {"false_positive_rate": fpr.clip(0, 1).tolist(), "true_positive_rate": tpr.clip(0, 1).tolist()}
    return scores


def bootstrap_variant(
    variant: str, trials: list[Any], weights: Floats, image_indices: Any, image_counts: Floats
) -> tuple[float, Floats, Floats, Floats]:
    """Return the area, its bootstrap replicates, and the false and true positive rates.

    Each trial is a `Trial` for the "pooled" variant, the output of `compute_class_histograms` for "study", and its own
    AUC for "matched", whose rates are those of chance.
    """
    if variant == "matched":
        means = bootstrap_mean(trials, weights, image_indices, image_counts)
        return float(means[0]), means[1:], np.arange(2.0), np.arange(2.0)
    if variant == "study":
        return bootstrap_study_area(trials, weights, image_indices, image_counts)
    area = _compute_exact_area(trials, weights)
    return area, *bootstrap_area(trials, weights, image_indices, image_counts, area)


def _compute_exact_area(trials: list[Trial], weights: Floats) -> float:
    if min(affinities.min() for affinities, _ in trials) == max(affinities.max() for affinities, _ in trials):
        raise ValueError("The predictions are constant, so no threshold separates inside cells from outside cells.")
    area, cumulative_outside_weight = 0.0, 0.0
    for inside_weights, outside_weights in _iter_class_weights(trials, weights / weights.sum()):
        area += compute_area(inside_weights, outside_weights) + inside_weights.sum() * cumulative_outside_weight
        cumulative_outside_weight += outside_weights.sum()
    return min(float(area), 1.0)


def validate_weights(sample_weight: Any, trial_count: int) -> Floats:
    requirement = "sample_weight must be one positive number per trial"
    weights = np.ones(trial_count) if sample_weight is None else to_float_array(sample_weight, requirement)
    if weights.shape != (trial_count,) or not (np.isfinite(weights) & (weights > 0)).all():
        raise ValueError(
            f"{requirement}, with shape ({trial_count},). Got {np.array2string(weights, threshold=10)} with shape "
            f"{weights.shape}."
        )
    return weights


def validate_trials(predictions: Any, references: Any) -> list[Trial]:
    """Validate the inputs and return each trial as flat arrays. An ignored cell's affinity is NaN."""
    if not (hasattr(predictions, "__len__") and hasattr(references, "__len__")):
        raise ValueError(
            "predictions and references must each be a list or an array with one entry per trial, got "
            f"{type(predictions).__name__} and {type(references).__name__}."
        )
    if len(predictions) != len(references):
        raise ValueError(
            f"The lengths differ: predictions has {len(predictions)} trials and references has {len(references)}."
        )
    if len(predictions) == 0:
        raise ValueError("predictions and references contain no trials.")
    trial_inputs = (
        to_float_array(values, "A table in predictions or references must contain only numbers, with one row per trial")
        if hasattr(values, "columns")
        else values
        for values in _align_rows_and_columns(predictions, references)
    )
    trials = []
    for trial_index, pair in enumerate(zip(*trial_inputs, strict=True)):
        affinities, labels = (
            to_float_array(values, f"Trial {trial_index} of predictions or references is not an array of numbers")
            for values in _align_rows_and_columns(*pair)
        )
        if affinities.shape != labels.shape or affinities.ndim == 0:
            raise ValueError(
                f"Trial {trial_index} of predictions and references must be arrays of the same shape, got "
                f"{affinities.shape} and {labels.shape}."
            )
        if np.isinf(affinities).any():
            raise ValueError(
                f"Trial {trial_index} of predictions has an affinity that is not finite. Use NaN to ignore a cell."
            )
        is_inside, is_ignored = labels == 1, np.isnan(labels)
        if not (is_inside | is_ignored | (labels == 0)).all():
            raise ValueError(
                f"Trial {trial_index} of references has values other than 0 and 1. Threshold a soft mask first, drop "
                "any ID column, and use NaN to ignore a cell."
            )
        if is_ignored.any():
            affinities = np.where(is_ignored, np.nan, affinities)
        trials.append((affinities.ravel(), is_inside.ravel()))
    return trials


def _align_rows_and_columns(predictions: Any, references: Any) -> tuple[Any, Any]:
    """Align the inputs by label if both are pandas objects, and otherwise return them unchanged."""
    if not (is_labeled(predictions) and is_labeled(references)):
        return predictions, references
    references, predictions = align_by_label(references=references, predictions=predictions)
    if predictions.ndim == references.ndim == 2:
        order = match_label_order(predictions.columns, references.columns, "columns of predictions and references")
        if order is not None:
            predictions = predictions.iloc[:, order]
    return predictions, references


def _drop_ignored_cells(trial: Trial) -> Trial:
    affinities, is_inside = trial
    is_ignored = np.isnan(affinities)
    return (affinities[~is_ignored], is_inside[~is_ignored]) if is_ignored.any() else trial


def _iter_class_weights(trials: list[Trial], weights: Floats) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
    """Yield the total inside and outside weight at each distinct affinity, in ascending buckets of affinities.

    This is a sample sort: blocks of about BLOCK_SIZE cells are sorted, and then merged one bucket at a time.
    """
    block_indices = np.cumsum([len(affinities) for affinities, _ in trials]) // BLOCK_SIZE
    blocks = [
        _concatenate_and_sort([(trials[i][0], _compute_signed_weights(trials[i][1], weights[i])) for i in indices])
        for _, indices in itertools.groupby(range(len(trials)), block_indices.__getitem__)
    ]
    subsample = np.concatenate([affinities[::64] for affinities, _ in blocks])
    bucket_edges = np.r_[-np.inf, np.unique(np.sort(subsample)[:: BLOCK_SIZE // 64]), np.inf]
    offsets_by_block: list[Any] = [np.searchsorted(affinities, bucket_edges) for affinities, _ in blocks]
    for bucket_index in range(len(bucket_edges) - 1):
        spans = [slice(offsets[bucket_index], offsets[bucket_index + 1]) for offsets in offsets_by_block]
        affinities, signed_weights = _concatenate_and_sort(
            [
                (block_affinities[span], block_weights[span])
                for (block_affinities, block_weights), span in zip(blocks, spans, strict=True)
            ]
        )
        if len(affinities):
            ranks = np.r_[0, np.cumsum(affinities[1:] != affinities[:-1])]  # ties share a rank
            yield np.bincount(ranks, np.maximum(signed_weights, 0)), np.bincount(ranks, np.maximum(-signed_weights, 0))


def _compute_signed_weights(is_inside: NDArray[np.bool_], trial_weight: float) -> Floats:
    """Return `trial_weight` divided by the size of each cell's class: positive inside the object, negative outside."""
    inside_count = np.count_nonzero(is_inside)
    return np.where(is_inside, trial_weight / inside_count, -trial_weight / (len(is_inside) - inside_count))


def _concatenate_and_sort(chunks: list[tuple[Floats, Floats]]) -> tuple[Floats, Floats]:
    affinities, signed_weights = (np.concatenate(column) for column in zip(*chunks, strict=True))
    order = np.argsort(affinities)
    return affinities[order], signed_weights[order]
