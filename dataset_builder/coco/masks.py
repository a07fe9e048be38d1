"""Parse an annotation's "segmentation", in the formats that annotation tools write, into a run-length mask."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as rle

from dataset_builder.images import Mask

RunLengths = NDArray[np.int64]  # alternating background and foreground pixel counts, in column-major order


@dataclass(frozen=True, eq=False)
class RunLengthMask:
    """One annotation's mask, run-length encoded until its pixels are needed."""

    run_lengths: RunLengths
    size: tuple[int, int]  # width, height
    is_crowd: bool

    @property
    def area(self) -> int:
        return int(self.run_lengths[1::2].sum())

    def decode_mask(self) -> Mask:
        # pycocotools' decoder is avoided because it turns a KeyboardInterrupt into a different exception.
        pixels = np.repeat(np.arange(len(self.run_lengths)) % 2 == 1, self.run_lengths)
        return np.ascontiguousarray(pixels.reshape(self.size).T)

    def resize_to(self, size: tuple[int, int]) -> "RunLengthMask":
        """Resize by nearest-neighbor sampling at the new pixel centers, without decoding at the original size."""
        if size == self.size:
            return self
        x, y = (
            (2 * np.arange(new_side) + 1) * old_side // (2 * new_side)
            for new_side, old_side in zip(size, self.size, strict=True)
        )
        source_indices = (x[:, None] * self.size[1] + y).ravel()
        pixels = np.searchsorted(self.run_lengths.cumsum(), source_indices, side="right") % 2
        run_boundaries = np.flatnonzero(np.diff(pixels, prepend=0))
        return RunLengthMask(np.diff(run_boundaries, prepend=0, append=len(pixels)), size, self.is_crowd)


def has_mask(segmentation: Any) -> bool:
    """Return False for the empty values that annotation tools write for a bounding box or keypoints."""
    if isinstance(segmentation, list):
        return any(item not in ([], None) for item in segmentation)
    return bool(segmentation.get("counts", segmentation) if isinstance(segmentation, dict) else segmentation)


def parse_run_lengths(segmentation: Any, size: tuple[int, int]) -> RunLengths:
    """Convert polygons or a COCO RLE to run lengths. Raise ValueError if `segmentation` is malformed."""
    if has_mask(segmentation):
        if isinstance(segmentation, list) and len(segmentation) == 1 and isinstance(segmentation[0], dict):
            segmentation = segmentation[0]
        if isinstance(segmentation, dict):
            return _parse_rle(segmentation, size)
        if polygons := _parse_polygons(segmentation, size):
            return _decode_compressed_counts(rle.merge(rle.frPyObjects(polygons, size[1], size[0]))["counts"])
    return np.array([math.prod(size)])


def _decode_compressed_counts(counts: bytes) -> RunLengths:
    """Decode COCO's compressed RLE string (5 bits per character). Return an empty array if it is empty or truncated."""
    digits = np.frombuffer(counts, np.uint8).astype(np.int64) - 48
    end_indices = np.flatnonzero(digits & 32 == 0)
    if not len(end_indices) or end_indices[-1] != len(digits) - 1:
        return np.array([], np.int64)
    start_indices = np.concatenate([[0], end_indices[:-1] + 1])
    digit_indices = np.arange(len(digits)) - np.repeat(start_indices, end_indices - start_indices + 1)
    lengths = np.add.reduceat((digits & 31) << 5 * digit_indices, start_indices)
    lengths -= np.where(digits[end_indices] & 16, 1 << 5 * (digit_indices[end_indices] + 1), 0)
    # From index 3 on, each length is stored as its difference from the length two indices earlier.
    lengths[1::2], lengths[2::2] = lengths[1::2].cumsum(), lengths[2::2].cumsum()
    return lengths


def _parse_rle(segmentation: dict[str, Any], size: tuple[int, int]) -> RunLengths:
    try:
        height, width = map(int, segmentation["size"])
        counts = segmentation["counts"]
        run_lengths = (
            _decode_compressed_counts(counts.encode()) if isinstance(counts, str) else np.fromiter(counts, np.int64)
        )
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise ValueError('an RLE mask requires "size" as [height, width] and "counts" as run lengths') from error
    if (width, height) != size:
        raise ValueError(f"the mask is {width} × {height}, but the image is {size[0]} × {size[1]}")
    if run_lengths.sum() != width * height or not 0 <= run_lengths.min() <= run_lengths.max() <= width * height:
        raise ValueError(f'"counts" must be non-negative run lengths that sum to {width * height:,} pixels')
    return run_lengths


def _parse_polygons(segmentation: Any, size: tuple[int, int]) -> list[list[float]]:
    """Parse one polygon or a list of polygons, each either [x, y, x, y, ...] or a list of [x, y] points."""
    polygon_error = ValueError("a polygon must be a list of x, y pairs in the image's pixel coordinates")
    if not isinstance(segmentation, list):
        raise polygon_error
    is_flat = not any(isinstance(item, list) for item in segmentation)
    is_point_list = all(isinstance(item, list) and len(item) == 2 for item in segmentation)
    try:
        polygons = [np.array(item, float) for item in ([segmentation] if is_flat or is_point_list else segmentation)]
    except (TypeError, ValueError) as error:
        raise polygon_error from error
    for polygon in polygons:
        if (
            polygon.size % 2
            or polygon.shape[1:] not in ((), (2,), (1, 2))
            or not (np.abs(polygon) <= 10 * sum(size)).all()
        ):
            raise polygon_error
    # A polygon with fewer than three points has no area, and pycocotools would read four values as a bounding box.
    polygons = [polygon.ravel() for polygon in polygons if polygon.size >= 6]
    if polygons and all(polygon.max() <= 1 and (polygon % 1).any() for polygon in polygons):
        raise ValueError("polygon coordinates must be pixels, not fractions of the image size")
    return [polygon.tolist() for polygon in polygons]
