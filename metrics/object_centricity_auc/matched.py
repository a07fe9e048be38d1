"""The distance-matched variant: only cells at exactly the same distance from the anchor cell are compared."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .inputs import Floats


def compute_matched_auc(
    affinities: NDArray[Any], anchor_cell_index: int, is_inside: NDArray[np.bool_], is_outside: NDArray[np.bool_]
) -> float | None:
    """Return one trial's AUC, or None if no ring around the anchor cell has cells of both classes.

    The arrays have shape (rows, cols). A ring's AUC is weighted by the smaller of its two class counts.
    """
    rows, cols = np.indices(affinities.shape)
    anchor_row, anchor_col = divmod(anchor_cell_index, affinities.shape[1])
    rings = (rows - anchor_row) ** 2 + (cols - anchor_col) ** 2
    inside_counts, outside_counts = (
        np.bincount(rings[mask], minlength=rings.max() + 1) for mask in (is_inside, is_outside)
    )
    ring_weights = np.minimum(inside_counts, outside_counts)
    if not ring_weights.any():
        return None
    # These keys sort the cells by ring, and then by affinity.
    ring_keys = rings * affinities.size
    keys = ring_keys + np.unique(affinities, return_inverse=True)[1].reshape(rings.shape)
    outside_keys = np.sort(keys[is_outside])
    lower_counts = sum(outside_keys.searchsorted(keys[is_inside], side) for side in ("left", "right")) / 2
    pair_weights = ring_weights / np.maximum(inside_counts * outside_counts, 1)
    ordered_counts = lower_counts - outside_keys.searchsorted(ring_keys[is_inside])
    return float(ordered_counts @ pair_weights[rings[is_inside]] / ring_weights.sum())


def bootstrap_mean(trial_aucs: list[float], weights: Floats, image_indices: Any, image_counts: Floats) -> Floats:
    """Return the weighted mean of `trial_aucs` for each column of `image_counts`."""
    sums, weight_sums = (
        np.bincount(image_indices, terms, len(image_counts)) for terms in (weights * trial_aucs, weights)
    )
    with np.errstate(invalid="ignore"):
        return (sums @ image_counts) / (weight_sums @ image_counts)
