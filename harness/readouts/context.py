"""Inputs of the context readout: each dot's neighborhood, and the scalar features that give a trial's P(same).

Both are computed from L2-normalized features minus the image's mean. They use no labels, masks or reaction times.
"""

from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.csgraph import dijkstra
from scipy.special import expit

from harness.sources.reducers import FeatureMap, normalize_rows

from .folds import Masks
from .hyperparameters import ContextHyperparameters

NEIGHBORHOOD_RADIUS = 2  # in cells, which gives a 5 × 5 square
RING_RADII = (1.5, 3)  # the inner and outer radius of the ring around a dot, in cells
SIMILARITY_THRESHOLD = 0.3  # a cell counts toward a dot's area if their cosine similarity exceeds this
NEIGHBOR_OFFSETS = ((0, 1), (1, 0), (1, 1), (1, -1))  # (row, column); gives each 8-connected pair of cells once

FloatArray = NDArray[np.float64]


def compute_neighborhood_features(feature_map: FeatureMap) -> torch.Tensor:
    """Return the L2-normalized mean of the square of cells around each dot, with shape (dots, channels)."""
    features = feature_map.centered_features
    rows, columns = np.divmod(feature_map.grid.locate_cells(feature_map.image.dots), feature_map.grid.cols)
    means = [
        features[
            max(0, row - NEIGHBORHOOD_RADIUS) : row + NEIGHBORHOOD_RADIUS + 1,
            max(0, column - NEIGHBORHOOD_RADIUS) : column + NEIGHBORHOOD_RADIUS + 1,
        ].mean(dim=(0, 1))
        for row, column in zip(rows.tolist(), columns.tolist(), strict=True)
    ]
    return normalize_rows(torch.stack(means))


def compute_centered_affinity(feature_map: FeatureMap) -> NDArray[np.float32]:
    """Return the cosine similarity of the centered features between each dot's cell and every cell."""
    cell_features = feature_map.centered_unit_features.flatten(0, 1)
    return (cell_features[feature_map.dot_cell_indices] @ cell_features.T).cpu().numpy()


def compute_trial_features(feature_map: FeatureMap) -> torch.Tensor:
    """Return the scalar features that docs/method.md lists, with shape (trials, 11)."""
    image, column_count = feature_map.image, feature_map.grid.cols
    affinity, dot_cells = compute_centered_affinity(feature_map), feature_map.grid.locate_cells(image.dots)
    source_cells, target_cells, _ = list_neighbor_edges(feature_map.grid.rows, column_count)
    edge_cosines = _compute_edge_cosines(feature_map.centered_unit_features)
    coordinates = np.column_stack(np.divmod(np.arange(affinity.shape[1]), column_count))
    distances = np.linalg.norm(coordinates[dot_cells, None] - coordinates, axis=2)
    ring_mask = (distances >= RING_RADII[0]) & (distances <= RING_RADII[1])
    ring_means = (affinity * ring_mask).sum(axis=1) / np.maximum(ring_mask.sum(axis=1), 1)
    log_areas = np.log(np.maximum((affinity > SIMILARITY_THRESHOLD).sum(axis=1), 1))
    normalized_affinity = normalize_rows(torch.from_numpy(affinity - affinity.mean(axis=1, keepdims=True))).numpy()

    edges = np.r_[source_cells, target_cells], np.r_[target_cells, source_cells]
    edge_costs = sparse.csr_array((np.tile(1 - edge_cosines, 2) ** 2 + 1e-6, edges), shape=(len(coordinates),) * 2)
    start_dots, start_indices = np.unique(image.trial_dot_indices[:, 0], return_inverse=True)
    path_costs, rows = dijkstra(edge_costs, indices=dot_cells[start_dots]), []
    for (center_dot, peripheral_dot), start_index in zip(image.trial_dot_indices, start_indices, strict=True):
        start, end = coordinates[dot_cells[[center_dot, peripheral_dot]]]
        line_cells = np.rint(np.linspace(start, end, np.abs(start - end).max() + 1)).astype(int) @ [column_count, 1]
        max_cosine_distance = edge_costs[line_cells[:-1], line_cells[1:]].max() ** 0.5 if len(line_cells) > 1 else 0.0
        rows.append(
            [
                affinity[center_dot, dot_cells[peripheral_dot]],
                normalized_affinity[center_dot] @ normalized_affinity[peripheral_dot],
                np.log(path_costs[start_index, dot_cells[peripheral_dot]] + 1e-6),
                1 - max_cosine_distance,
                affinity[center_dot, line_cells].mean(),
                affinity[[center_dot, peripheral_dot]][:, line_cells].max(axis=0).min(),
                ring_means[center_dot],
                ring_means[peripheral_dot],
                log_areas[center_dot],
                log_areas[peripheral_dot],
                np.linalg.norm(image.dots[center_dot] - image.dots[peripheral_dot]),
            ]
        )
    return torch.from_numpy(np.array(rows, np.float32))


def _list_neighbor_slices(height: int, width: int) -> list[tuple[tuple[slice, slice], tuple[slice, slice]]]:
    """Return, for each of `NEIGHBOR_OFFSETS`, the slices of a grid that select the cells and their neighbors."""
    return [
        (np.s_[: height - dy, max(0, -dx) : width - max(0, dx)], np.s_[dy:height, max(0, dx) : width - max(0, -dx)])
        for dy, dx in NEIGHBOR_OFFSETS
    ]


@lru_cache(maxsize=16)
def list_neighbor_edges(height: int, width: int) -> tuple[NDArray[np.int64], NDArray[np.int64], FloatArray]:
    """Return the two flat cell indices and the length of each pair of adjacent cells."""
    cell_indices = np.arange(height * width).reshape(height, width)
    source_cells, target_cells = (
        np.concatenate([cell_indices[slices].ravel() for slices in all_slices])
        for all_slices in zip(*_list_neighbor_slices(height, width), strict=True)
    )
    return source_cells, target_cells, np.hypot(*np.subtract(divmod(source_cells, width), divmod(target_cells, width)))


def _compute_edge_cosines(unit_features: torch.Tensor) -> FloatArray:
    """Return the cosine similarity of each pair of `list_neighbor_edges`."""
    cosines = [
        torch.linalg.vecdot(unit_features[source], unit_features[target]).flatten()
        for source, target in _list_neighbor_slices(*unit_features.shape[:2])
    ]
    return torch.cat(cosines).cpu().numpy().astype(np.float64)


def gate_segment_features(
    trial_features: NDArray[np.float32],
    segment_features: NDArray[np.float32],
    labels: NDArray[np.int64],
    held_out: Masks,
    hyperparameters: ContextHyperparameters = ContextHyperparameters(),
) -> NDArray[np.float32]:
    """Return the geometry readout's inputs. A trial's P(same) comes from the fold of `held_out` that holds it out."""
    scalar_features = _standardize_scalars(np.hstack([trial_features, segment_features]))
    p_same = np.zeros((len(labels), 1))
    for mask in held_out:
        p_same[mask, 0] = _predict_same_probability(
            scalar_features, np.flatnonzero(~mask), labels[~mask], hyperparameters.logistic_penalty
        )[mask]
    # A measure can have opposite effects on "same" and "different" reaction times, so it gets a column for each label.
    geometry = (
        _standardize_scalars(segment_features) * (hyperparameters.geometry_weight / segment_features.shape[1]) ** 0.5
    )
    inputs = np.hstack([geometry * p_same, geometry * (1 - p_same), _standardize_scalars(p_same)])
    return (inputs - inputs.mean(axis=0)).astype(np.float32)


def _predict_same_probability(
    inputs: FloatArray, training_indices: NDArray[np.intp], labels: NDArray[np.int64], penalty: float
) -> FloatArray:
    """Fit an L2-regularized logistic regression by Newton's method, and return its probability for every row."""
    inputs = np.column_stack([inputs, np.ones(len(inputs))])
    training_inputs, weights = inputs[training_indices], np.zeros(inputs.shape[1])
    for _ in range(10):
        p = expit(training_inputs @ weights)
        hessian = (training_inputs.T * (p * (1 - p))) @ training_inputs + penalty * np.eye(len(weights))
        weights += np.linalg.solve(hessian, training_inputs.T @ (labels - p) - penalty * weights)
    return expit(inputs @ weights)


def _standardize_scalars(values: NDArray[np.floating]) -> FloatArray:
    """Standardize columns that have different units. A constant column becomes 0."""
    sd = values.std(axis=0, dtype=np.float64)
    return (values - values.mean(axis=0, dtype=np.float64)) / np.where(sd > 1e-6, sd, np.inf)
