"""Detect affinity maps that include the anchor's own cell, which is always ranked first and so raises the AUC."""

import numpy as np

from .curve import Trial

MIN_CELL_COUNT = 10  # a smaller trial is a toy example
MIN_TRIAL_FRACTION = 0.9
SELF_AFFINITY_TOLERANCE = 0.01  # allows for half precision


def resolve_anchor_cells(trials: list[Trial], anchor_cell: str | None) -> list[Trial]:
    """Return the cells to score, as the `anchor_cell` option of `compute` describes."""
    if anchor_cell not in (None, "drop", "keep"):
        raise ValueError(f"anchor_cell must be 'drop' or 'keep', got {anchor_cell!r}.")
    if anchor_cell == "drop":
        return [_drop_highest_cell(trial) if trial[1].any() else trial for trial in trials]
    if anchor_cell is None and _has_anchor_cells(trials):
        raise ValueError(
            "predictions appears to include each anchor's own cell: one cell inside each object has the affinity of a "
            "cell to itself, which raises the score. Pass anchor_cell='drop' to ignore it, or 'keep' if it is not the "
            "anchor."
        )
    return trials


def _drop_highest_cell(trial: Trial) -> Trial:
    affinities, is_inside = trial
    index = np.where(is_inside, affinities, -np.inf).argmax()
    return np.delete(affinities, index), np.delete(is_inside, index)


def _has_anchor_cells(trials: list[Trial]) -> bool:
    """Return whether nearly every trial has a unique maximum inside its object: a cosine of 1, or a distance of 0."""
    evidence = []
    for affinities, is_inside in trials:
        if len(affinities) >= MIN_CELL_COUNT and is_inside.any():
            maximum = affinities[index := affinities.argmax()]
            is_self_affinity = min(abs(maximum - 1), abs(maximum)) < SELF_AFFINITY_TOLERANCE
            # A saturated similarity has many cells near its maximum, and an exact one has a single cell at it.
            rival_count = np.count_nonzero(
                affinities > maximum - (1e-6 if abs(maximum - round(maximum)) < 1e-6 else 0.02)
            )
            evidence.append(is_inside[index] and is_self_affinity and rival_count == 1)
    return bool(evidence) and bool(np.mean(evidence) >= MIN_TRIAL_FRACTION)
