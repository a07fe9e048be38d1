"""The attention spread model of Adeli et al. (2023): grow a segment from one dot until it contains the other."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage

from harness.runtime.kernels import apply_linear

from .hyperparameters import SpreadHyperparameters

BLOCK_SIZE = 256  # cells per matrix product
SUBSPACE_RANK = 31  # the dimension of the subspace that gives the lower bounds in `find_min_cosine`


def find_min_cosine(unit_features: torch.Tensor) -> float:
    """Return the exact minimum cosine similarity between the rows of `unit_features`, of shape (cells, channels).

    Most pairs are pruned. A pair's cosine is at least the dot product of the two projections onto a subspace, minus the
    product of the two residual norms. A cell whose lower bound exceeds an observed cosine is not in the minimal pair.
    """
    if len(unit_features) > BLOCK_SIZE and unit_features.shape[1] > 4 * SUBSPACE_RANK and unit_features.is_cpu:
        sample = unit_features[:: max(1, len(unit_features) // BLOCK_SIZE)]
        basis = torch.linalg.qr(
            sample.T @ (sample @ unit_features[:: len(unit_features) // SUBSPACE_RANK][:SUBSPACE_RANK].T)
        ).Q
        projections = apply_linear(unit_features, basis.T.contiguous())
        residual_norms = (1 + 1e-5 - projections.square().sum(dim=1, keepdim=True)).clamp(min=0).sqrt()
        left, right = torch.hstack([projections, residual_norms]), torch.hstack([projections, -residual_norms])
        lower_bounds = torch.cat([(block @ right.T).amin(dim=1) for block in left.split(BLOCK_SIZE)])
        observed_min = apply_linear(unit_features, unit_features[lower_bounds.topk(16, largest=False).indices]).amin()
        unit_features = unit_features[~(lower_bounds > observed_min + 1e-5)]
    block_minima = (
        apply_linear(unit_features[start:], unit_features[start : start + BLOCK_SIZE]).amin()
        for start in range(0, len(unit_features), BLOCK_SIZE)
    )
    return float(torch.stack(list(block_minima)).min())


def iter_segments(
    unit_features: torch.Tensor,
    start_cell: int,
    min_cosine: float,
    hyperparameters: SpreadHyperparameters = SpreadHyperparameters(),
) -> Iterator[NDArray[np.bool_]]:
    """Yield the segment, a (rows, cols) mask of the attended cells, before each step.

    `unit_features` has shape (rows, cols, channels), and `start_cell` is a flat cell index. The mean of the segment's
    affinity maps is computed as a single product with the mean of its features.
    """
    cell_features, grid_shape = unit_features.flatten(0, 1), unit_features.shape[:2]

    def find_connected_region(affinity: NDArray[np.float32], threshold: float) -> NDArray[np.bool_]:
        """Return the 4-connected region at `start_cell` in which `affinity`, scaled to 0..1, exceeds `threshold`."""
        is_above_threshold = affinity > min_cosine + threshold * (1 - min_cosine)
        component_labels = ndimage.label(is_above_threshold.reshape(grid_shape))[0].ravel()
        return is_above_threshold & (component_labels == component_labels[start_cell])

    segment, feature_sum = np.zeros(len(cell_features), bool), torch.zeros_like(cell_features[0])
    affinity = (cell_features @ cell_features[start_cell]).cpu().numpy()
    region = find_connected_region(affinity, hyperparameters.threshold)
    region[start_cell] = True  # if all cells have equal features, none exceeds the threshold
    for step in range(hyperparameters.max_steps):
        new_cells, segment = np.flatnonzero(region & ~segment), segment | region
        yield segment.reshape(grid_shape)
        if len(new_cells):
            feature_sum += cell_features.index_select(0, torch.from_numpy(new_cells).to(cell_features.device)).sum(
                dim=0
            )
            affinity = (cell_features @ feature_sum).cpu().numpy() / int(segment.sum())
        region = find_connected_region(affinity, hyperparameters.threshold - step * hyperparameters.threshold_decay)


def count_spread_steps(
    unit_features: torch.Tensor,
    cell_pairs: NDArray[np.int64],
    hyperparameters: SpreadHyperparameters = SpreadHyperparameters(),
) -> NDArray[np.int64]:
    """Return, for each (start, target) pair of flat cell indices, the step count until the segment contains the target.

    Pairs with the same start cell share one simulation.
    """
    min_cosine = find_min_cosine(unit_features.flatten(0, 1))
    step_counts = np.full(len(cell_pairs), hyperparameters.unreached_value)
    for start_cell in np.unique(cell_pairs[:, 0]).tolist():
        is_pending = cell_pairs[:, 0] == start_cell
        for step, segment in enumerate(iter_segments(unit_features, start_cell, min_cosine, hyperparameters)):
            is_reached = is_pending & segment.ravel()[cell_pairs[:, 1]]
            step_counts[is_reached], is_pending = step, is_pending & ~is_reached
            if not is_pending.any():
                break
    return step_counts
