"""95% confidence intervals from a bootstrap.

`evaluate.load` copies only one directory, so each metric has an identical copy of this file.
"""

import enum
import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

REPLICATE_COUNT = 1000
TAIL_PERCENT = 2.5  # on each side of the 95% confidence interval


class Stream(enum.IntEnum):
    """The random seed of each independent set of bootstrap samples."""

    IMAGES = 0
    PARTICIPANTS = 1
    READOUT = 2


@functools.lru_cache(maxsize=8)
def draw_counts(unit_count: int, stream: Stream) -> NDArray[np.float64]:
    """Return how often each unit occurs in each bootstrap sample, with shape (unit_count, 1 + REPLICATE_COUNT).

    Column 0 is the original data. The draws depend only on the arguments, so that the replicates of any two results
    on one split are paired.
    """
    samples = np.random.RandomState(stream).randint(unit_count, size=(REPLICATE_COUNT, unit_count), dtype=np.int64)
    counts = np.column_stack([np.ones(unit_count), *(np.bincount(row, minlength=unit_count) for row in samples)])
    counts.flags.writeable = False
    return counts


def draw_image_counts(image_count: int) -> NDArray[np.float64]:
    return draw_counts(image_count, Stream.IMAGES)


def draw_trial_counts(image_indices: NDArray[np.intp]) -> NDArray[np.float64]:
    """Return the row of `draw_image_counts` for each trial's image, with shape (trials, 1 + REPLICATE_COUNT)."""
    return draw_image_counts(int(image_indices.max()) + 1)[image_indices]


def assign_image_indices(images: Any, trial_count: int) -> NDArray[np.intp]:
    """Validate `images` and return each trial's image index. Images are indexed in order of first appearance."""
    image_ids = images.tolist() if hasattr(images, "tolist") else images
    if isinstance(image_ids, str) or not hasattr(image_ids, "__len__") or len(image_ids) != trial_count:
        raise ValueError(
            f"images must be a list or an array of {trial_count} names or numbers, one per trial. Got "
            f"{type(images).__name__} of length {len(image_ids) if hasattr(image_ids, '__len__') else 'unknown'}."
        )
    index_by_id: dict[Any, int] = {}
    image_indices = []
    for trial_index, image_id in enumerate(image_ids):
        image_id = image_id.tolist() if hasattr(image_id, "tolist") else image_id  # a tensor would hash by identity
        if isinstance(image_id, list) or str(image_id) in ("None", "nan", "<NA>"):
            raise ValueError(f"images[{trial_index}] must be a name or a number, got {image_id!r:.60}.")
        image_indices.append(index_by_id.setdefault(image_id, len(index_by_id)))
    return np.array(image_indices, np.intp)


def compute_confidence_interval(
    replicates: NDArray[np.float64], image_indices: NDArray[np.intp] | None = None
) -> tuple[float, float]:
    """Return the central 95% of the replicates.

    Both bounds are NaN if more than TAIL_PERCENT of the replicates are NaN, or if all `image_indices` are equal.
    """
    if np.isnan(replicates).mean() > TAIL_PERCENT / 100 or (image_indices is not None and np.ptp(image_indices) == 0):
        return np.nan, np.nan
    return compute_percentile_interval(replicates)


def compute_percentile_interval(replicates: NDArray[np.float64]) -> tuple[float, float]:
    """Return the central 95% of the replicates that are not NaN."""
    low, high = np.percentile(replicates[~np.isnan(replicates)], [TAIL_PERCENT, 100 - TAIL_PERCENT])
    return float(low), float(high)
