"""The reducers' outputs for each image of a split, and their rearrangement by trial."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from harness.data.grid import Grid
from harness.data.split import ANCHORS, Split

from .cache import CacheEntry
from .cache_format import parse_grid
from .reducers import AFFINITY_REDUCERS, DOT_FEATURES, ROUNDED_CELL_AFFINITY, FeatureReducer, get_anchor_dot_indices


@dataclass(frozen=True)
class AffinityMap:
    """The cosine similarity, minus 1, between one dot's grid cell and every grid cell."""

    values: NDArray[np.float32]  # (rows, cols)
    grid: Grid
    cell_index: int  # the row-major index of the dot's cell
    trial_indices: NDArray[np.intp]  # the indices of the trials whose anchor is this dot


@dataclass(frozen=True)
class ExtractedFeatures:
    split: Split
    entries: list[CacheEntry]  # one for each image

    def get_reduced(self, reducer: FeatureReducer) -> list[NDArray[np.float32]]:
        """Return the output of `reducer` for each image."""
        return [entry[reducer.key] for entry in self.entries]

    def get_dot_pairs(self, reducer: FeatureReducer = DOT_FEATURES) -> NDArray[np.float32]:
        """Return (trials, 2, channels), center dot first. `reducer` must output one row for each dot."""
        outputs = self.get_reduced(reducer)
        pairs = np.empty((self.split.images[-1].trial_stop, 2, outputs[0].shape[1]), np.float32)
        for image, dot_features in zip(self.split.images, outputs, strict=True):
            pairs[image.trial_start : image.trial_stop] = dot_features[image.trial_dot_indices]
        return pairs

    def iter_affinity_maps(self, anchor: str, *, from_rounded_cell: bool = False) -> Iterator[AffinityMap]:
        """Yield the map of each distinct `anchor` dot, from the cell that contains it or from the study's cell."""
        for image, entry in zip(self.split.images, self.entries, strict=True):
            grid, dot_indices = parse_grid(entry["grid"]), get_anchor_dot_indices(image, anchor)
            if from_rounded_cell:
                maps, cell_indices = (
                    entry[ROUNDED_CELL_AFFINITY.key][dot_indices],
                    grid.locate_rounded_cells(image.dots),
                )
            else:
                maps, cell_indices = entry[AFFINITY_REDUCERS[anchor].key], grid.locate_cells(image.dots)
            for dot_index, values in zip(dot_indices, maps, strict=True):
                trial_indices = image.trial_start + np.flatnonzero(
                    image.trial_dot_indices[:, ANCHORS.index(anchor)] == dot_index
                )
                yield AffinityMap(
                    values.reshape(grid.rows, grid.cols), grid, int(cell_indices[dot_index]), trial_indices
                )

    @property
    def seconds_per_image(self) -> float:
        return float(np.median([entry["seconds"] for entry in self.entries]))
