"""95% intervals from resampling images. Each metric's folder must load alone, so both hold this same file."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

REPLICATE_COUNT = 1000
TAIL_PERCENT = 2.5  # on each side of the 95% confidence interval


@functools.lru_cache(maxsize=4)
def draw_image_counts(images: int) -> NDArray[np.float64]:
    """(images, 1 + RESAMPLES): how often each image is in each sample. The first sample is the data itself.

    The draws depend on nothing but the number of images, so that any two results on one split can be paired.
    """
    picks = np.random.RandomState(0).randint(images, size=(REPLICATE_COUNT, images), dtype=np.int64)
    counts = np.column_stack([np.ones(images), *(np.bincount(row, minlength=images) for row in picks)])
    counts.flags.writeable = False
    return counts


def draw_trial_counts(groups: NDArray[np.intp]) -> NDArray[np.float64]:
    """(trials, 1 + RESAMPLES), from the number of each trial's image."""
    return draw_image_counts(int(groups.max()) + 1)[groups]


def assign_image_indices(images: Any, trials: int) -> NDArray[np.intp]:
    """Each trial's image, numbered in order of first appearance."""
    names = images.tolist() if hasattr(images, "tolist") else images
    if isinstance(names, str) or not hasattr(names, "__len__") or len(names) != trials:
        raise ValueError(f"images must hold one name or number for each of the {trials} trials.")
    numbers: dict[Any, int] = {}
    groups = []
    for trial, name in enumerate(names):
        name = name.tolist() if hasattr(name, "tolist") else name  # a tensor would hash by identity
        if isinstance(name, list) or str(name) in ("None", "nan", "<NA>"):
            raise ValueError(f"images has no name or number for trial {trial}.")
        groups.append(numbers.setdefault(name, len(numbers)))
    return np.array(groups, np.intp)


def compute_confidence_interval(
    resamples: NDArray[np.float64], groups: NDArray[np.intp] | None = None
) -> tuple[float, float]:
    """The middle 95% of a statistic's resamples.

    NaN if more than one tail of them is undefined, or if the trials' `groups` show that they share a single image.
    """
    if np.isnan(resamples).mean() > TAIL_PERCENT / 100 or (groups is not None and np.ptp(groups) == 0):
        return np.nan, np.nan
    return compute_percentile_interval(resamples)


def compute_percentile_interval(replicates: NDArray[np.float64]) -> tuple[float, float]:
    """Return the central 95% of the replicates that are not NaN."""
    low, high = np.percentile(replicates[~np.isnan(replicates)], [TAIL_PERCENT, 100 - TAIL_PERCENT])
    return float(low), float(high)
