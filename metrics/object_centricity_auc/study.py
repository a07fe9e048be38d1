"""The study's variant: each affinity map is scaled to 0..1, and its pixels are counted at 51 fixed thresholds."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .curve import bootstrap_histograms, compute_area
from .grid import Grid
from .inputs import Floats

THRESHOLDS = np.arange(51) / 50


def compute_class_histograms(affinities: NDArray[Any], inside_counts: Any, outside_counts: Any) -> Floats | None:
    """Return the fractions of one trial's inside and outside pixels by the highest threshold that they reach.

    The counts are each cell's pixels inside and outside the object. The result has shape (2, thresholds), or is None
    if either class is empty. A constant map is scaled to 0.
    """
    if not (inside_counts.any() and outside_counts.any()):
        return None
    shifted = affinities.astype(np.float64) - affinities.min()
    bin_indices = np.searchsorted(THRESHOLDS, shifted / (shifted.max() or 1), side="right") - 1
    return np.array(
        [np.bincount(bin_indices, counts, len(THRESHOLDS)) / counts.sum() for counts in (inside_counts, outside_counts)]
    )


def compute_object_histograms(affinities: NDArray[Any], grid: Grid, mask: NDArray[np.bool_]) -> Floats | None:
    """Apply `compute_class_histograms` to the cells that contain unpadded pixels. The anchor cell is included."""
    inside_counts, pixel_counts = (counts.ravel() for counts in grid.count_pixels(mask))
    has_pixels = pixel_counts > 0
    return compute_class_histograms(
        affinities.ravel()[has_pixels], inside_counts[has_pixels], (pixel_counts - inside_counts)[has_pixels]
    )


def bootstrap_study_area(
    trial_histograms: list[Floats], weights: Any, image_indices: Any, image_counts: Floats
) -> tuple[float, Floats, Floats, Floats]:
    """Return the area, followed by the return values of `bootstrap_histograms`. Raise if every map is constant."""
    histograms = np.array(trial_histograms)
    if not histograms[..., 1:].any():
        raise ValueError("Every affinity map is constant, so no threshold separates inside cells from outside cells.")
    image_histograms = np.zeros((len(image_counts), *histograms.shape[1:]))
    np.add.at(image_histograms, image_indices, histograms * np.reshape(weights, (-1, 1, 1)))
    area = compute_area(*image_histograms.sum(axis=0) / np.sum(weights))
    return min(float(area), 1.0), *bootstrap_histograms(image_histograms.swapaxes(0, 1), image_counts)
