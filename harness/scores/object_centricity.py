"""Object-centricity AUC, from affinity maps and masks."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.data.split import Split, decode_mask
from harness.sources.extracted_features import AffinityMap
from harness.sources.reducers import AFFINITY_REDUCERS
from object_centricity_auc.core import bootstrap_variant
from object_centricity_auc.objects import create_object_trial

from . import requirements
from .bootstrap import Estimate, UndefinedScoreError, draw_image_counts
from .score import Score, ScoreInputs, ScoreOutput

COLUMN = "auc"
ROC_FPR_GRID = np.linspace(0, 1, 101) ** 2  # the false positive rates at which the ROC curve is stored
UNSCORABLE_REASONS = {
    "pooled": "no object covers half of a cell other than its dot's own, and leaves a cell outside it",
    "study": "every object's mask is empty or covers the whole image",
    "matched": "no object covers half of a cell that is as far from its dot as a cell outside it",
}


def compute_score(inputs: ScoreInputs) -> ScoreOutput:
    affinity_maps = list(inputs.test.iter_affinity_maps(inputs.settings.anchor))
    trials = create_trials(inputs.split, affinity_maps, inputs.settings.anchor)
    estimate, roc_curve = estimate_from_trials(inputs.split, trials, "pooled")
    note = describe_dropped_trials(SCORE.name, inputs.split, estimate, "has no mask or no other cell")
    return ScoreOutput(estimate, note, roc_curve, affinity_maps, {COLUMN: compute_trial_aucs(inputs.split, trials)})


def compute_trial_aucs(split: Split, indexed_trials: list[tuple[Any, list[int]]]) -> NDArray[np.float64]:
    """Return each trial's own AUC, or NaN if it is not scored. Their mean is not the score, which shares thresholds."""
    aucs = np.full(len(split.labels), np.nan)
    for (affinities, is_inside), indices in (item for item in indexed_trials if item[0] is not None):
        outside = np.sort(affinities[~is_inside])
        ranks = np.searchsorted(outside, affinities[is_inside]) + np.searchsorted(
            outside, affinities[is_inside], "right"
        )
        aucs[indices] = ranks.mean() / 2 / len(outside)
    return aucs


def describe_dropped_trials(score_name: str, split: Split, estimate: Estimate, reason: str) -> str | None:
    dropped_count = len(split.labels) - int(estimate.details["trials"])
    return f"{score_name} leaves out {dropped_count} trials whose object {reason}." if dropped_count else None


def estimate_auc(
    split: Split, affinity_maps: Iterable[AffinityMap], anchor: str, variant: str = "pooled"
) -> tuple[Estimate, list[list[float]]]:
    """Return the AUC estimate for a `variant` of the metric, and its ROC curve as false and true positive rates."""
    return estimate_from_trials(split, create_trials(split, affinity_maps, anchor, variant), variant)


def create_trials(
    split: Split, affinity_maps: Iterable[AffinityMap], anchor: str, variant: str = "pooled"
) -> list[tuple[Any, list[int]]]:
    return [
        (
            create_object_trial(
                affinity_map.values, affinity_map.grid, decode_mask(mask), affinity_map.cell_index, variant
            ),
            trial_indices,
        )
        for affinity_map, (mask, _), trial_indices in iter_objects(split, affinity_maps, anchor)
    ]


def iter_objects(
    split: Split, affinity_maps: Iterable[AffinityMap], anchor: str
) -> Iterator[tuple[AffinityMap, tuple[bytes, bytes | None], list[int]]]:
    """Yield each map with the masks of its dot's object and of the other object, and the trials that share them."""
    for affinity_map in affinity_maps:
        if not np.isfinite(affinity_map.values).all():
            raise UndefinedScoreError("some affinities are not finite")
        indices_by_masks = defaultdict(list)
        for trial_index in affinity_map.trial_indices.tolist():
            mask, other_mask = split.get_object_masks(trial_index, anchor)
            if mask:
                indices_by_masks[mask, other_mask].append(trial_index)
        yield from ((affinity_map, *item) for item in indices_by_masks.items())


def estimate_from_trials(
    split: Split, indexed_trials: list[tuple[Any, list[int]]], variant: str
) -> tuple[Estimate, list[list[float]]]:
    """Like `estimate_auc`, from each output of `create_object_trial` and the indices of the trials that share it."""
    if not (scored_trials := [(trial, indices) for trial, indices in indexed_trials if trial is not None]):
        raise UndefinedScoreError(UNSCORABLE_REASONS[variant])
    weights = np.array([len(indices) for _, indices in scored_trials], np.float64)
    image_indices = split.image_indices[[indices[0] for _, indices in scored_trials]]
    try:
        area, replicates, fpr, tpr = bootstrap_variant(
            variant, [trial for trial, _ in scored_trials], weights, image_indices, draw_image_counts(len(split.images))
        )
    except ValueError as error:
        raise UndefinedScoreError(str(error)) from error
    estimate = Estimate.from_replicates(np.r_[area, replicates], {"trials": int(weights.sum())}, image_indices)
    return estimate, [ROC_FPR_GRID.round(6).tolist(), np.interp(ROC_FPR_GRID, fpr, tpr).round(6).tolist()]


SCORE = Score(
    "object_centricity",
    "AUC",
    "how well a cell's likeness to the dot's cell tells the dot's object from the rest of the image",
    compute_score,
    digits=4,
    requirements=(requirements.describe_missing_masks,),
    reducers=tuple(AFFINITY_REDUCERS.values()),
    settings=("anchor",),
    revisions=("values were imprecise for features with a large common offset",),
    chance=0.5,
    ceiling_text="At 1, every cell of the object is more like the dot's cell than any cell outside it.",
)
