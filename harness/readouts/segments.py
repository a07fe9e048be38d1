"""The geometry of the dots' segments, which are the cells with the highest affinity to each dot. It needs no masks."""

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage, sparse
from scipy.sparse.csgraph import dijkstra

from harness.sources.reducers import FeatureMap

from .context import compute_centered_affinity, list_neighbor_edges

SEGMENT_PERCENTILES = (60, 75, 88)  # of a dot's affinity map. Each gives a segment, and their measures are averaged
LINE_POINT_COUNT = 24
EDGE_OFFSET = 0.5  # in cells; added to a distance from a segment's edge before taking its logarithm
OUTSIDE_SPEED = 0.3  # the growth cone's speed outside the segment. Inside, the distance to the edge is added

FloatArray = NDArray[np.float64]


def compute_segment_features(feature_map: FeatureMap) -> torch.Tensor:
    """Return the measures that docs/method.md lists, with shape (trials, 12)."""
    image, grid = feature_map.image, feature_map.grid
    affinity, dot_cells = compute_centered_affinity(feature_map), grid.locate_cells(image.dots)
    # Each dot's row and column, in units in which a cell's center is an integer.
    points = ((image.dots - grid.corner) / grid.extent * (grid.cols, grid.rows) - 0.5)[:, ::-1]
    starts, ends = points[image.trial_dot_indices.T]
    lines = np.linspace(starts, ends, LINE_POINT_COUNT).T  # (2, trials, points)
    measures = []
    for thresholds in np.percentile(affinity, SEGMENT_PERCENTILES, axis=1, keepdims=True):
        segments = affinity > thresholds
        segments[np.arange(len(segments)), dot_cells] = True
        segments = segments.reshape(-1, grid.rows, grid.cols)
        measures.append(_measure_segments(segments, dot_cells, image.trial_dot_indices, lines))
    offsets = np.diff(image.dots[image.trial_dot_indices], axis=1)[:, 0]
    distances = np.linalg.norm(offsets, axis=1)
    verticality = np.abs(offsets[:, 1]) / distances.clip(min=1)
    return torch.from_numpy(np.column_stack([np.mean(measures, axis=0), verticality, distances]).astype(np.float32))


def _measure_segments(
    segments: NDArray[np.bool_], dot_cells: NDArray[np.int64], trial_dot_indices: NDArray[np.intp], lines: FloatArray
) -> FloatArray:
    """Return ten measures for each trial, from one (rows, cols) segment for each dot."""
    edge_distances = np.array([ndimage.distance_transform_edt(np.pad(mask, 1))[1:-1, 1:-1] for mask in segments])
    center_dots, peripheral_dots = trial_dot_indices.T
    center_segments, peripheral_segments = segments[center_dots], segments[peripheral_dots]
    is_in_either = center_segments | peripheral_segments

    def sample_lines(trial_maps: NDArray[np.generic]) -> FloatArray:
        coordinates = [np.indices(lines.shape[1:])[0], *lines]
        return ndimage.map_coordinates(trial_maps, coordinates, np.float64, order=1, mode="nearest")

    center_widths, peripheral_widths = (
        sample_lines(edge_distances[dots]) + EDGE_OFFSET for dots in (center_dots, peripheral_dots)
    )
    cone_times = {dot: _compute_growth_cone_times(edge_distances[dot], dot_cells[dot]) for dot in set(center_dots)}
    positive_measures = [
        center_widths.min(axis=1),
        center_widths[:, 0],
        peripheral_widths[:, -1],
        [cone_times[center][dot_cells[peripheral]] + 1e-3 for center, peripheral in trial_dot_indices],
        np.maximum(center_widths, peripheral_widths).min(axis=1),
        center_segments.mean(axis=(1, 2)),
        peripheral_segments.mean(axis=(1, 2)),
    ]
    fractions = [
        sample_lines(center_segments).mean(axis=1),
        sample_lines(~is_in_either).mean(axis=1),
        (center_segments & peripheral_segments).sum(axis=(1, 2)) / is_in_either.sum(axis=(1, 2)),
    ]
    return np.vstack([np.log(positive_measures), fractions]).T


def _compute_growth_cone_times(edge_distances: FloatArray, start_cell: int) -> FloatArray:
    """Return each cell's arrival time, for attention whose speed grows with the distance to the segment's edge."""
    source_cells, target_cells, lengths = list_neighbor_edges(*edge_distances.shape)
    slowness = 1 / (edge_distances.ravel() + OUTSIDE_SPEED)
    times = lengths * (slowness[source_cells] + slowness[target_cells]) / 2
    graph = sparse.csr_array((times, (source_cells, target_cells)), shape=(len(slowness),) * 2)
    return dijkstra(graph, directed=False, indices=start_cell)
