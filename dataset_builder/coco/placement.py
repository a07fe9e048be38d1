"""The dot placement rule, for any image with object masks."""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from dataset_builder.images import Mask
from dataset_builder.trials import Point, Trial

MAX_CENTER_OFFSET = 24  # px from the image center to the center dot, on each axis
MIN_MARGIN = 8  # px from a dot to the nearest pixel outside its object
DISTANCE_RANGES = {"close": (97, 112), "far": (197, 212)}
# The minimum fractions of the image's area that the center object and the other object must cover.
MIN_CENTER_AREA_FRACTION, MIN_OTHER_AREA_FRACTION = 0.06, 0.02
MAX_CONSECUTIVE_FAILURES = 24  # an object pair is dropped after this many center dots without matching peripheral dots


class Region(Protocol):
    @property
    def area(self) -> int: ...
    @property
    def is_crowd(self) -> bool: ...
    def decode_mask(self) -> Mask: ...


def sample_dot_placements(
    regions: Sequence[Region], size: tuple[int, int], placement_count: int, rng: np.random.Generator
) -> list[Trial]:
    """Sample up to `placement_count` placements with distinct center dots. Each is four trials, one per condition."""
    trials: list[Trial] = []
    used_center_dots: set[Point] = set()
    samplers = [_iter_placements(*pair, rng, used_center_dots) for pair in _iter_object_pairs(regions, size)]
    while samplers and len(used_center_dots) < placement_count:
        sampler_index = int(rng.integers(len(samplers)))
        if placement := next(samplers[sampler_index], None):
            trials += placement
        else:
            del samplers[sampler_index]
    return trials


def erode_mask(mask: Mask) -> Mask:
    """Return the pixels that are at least MIN_MARGIN from every pixel outside `mask` or outside the image.

    This is an erosion by a disk, computed as one horizontal erosion for each row of the disk.
    """
    radius = MIN_MARGIN - 1
    height, width = mask.shape
    padded = np.pad(mask, radius)
    row_erosions = [padded[:, radius : radius + width]]  # element k is eroded by k pixels on the left and right
    for k in range(1, radius + 1):
        row_erosions.append(row_erosions[-1] & padded[:, radius - k :][:, :width] & padded[:, radius + k :][:, :width])
    eroded = mask.copy()
    for dy in range(-radius, radius + 1):
        eroded &= row_erosions[math.isqrt(MIN_MARGIN**2 - 1 - dy**2)][radius + dy : radius + dy + height]
    return eroded


def _iter_object_pairs(regions: Sequence[Region], size: tuple[int, int]) -> Iterator[tuple[int, int, "_MaskCache"]]:
    """Pair each object that reaches the center window with each object that overlaps or touches it."""
    masks = _MaskCache(regions, size)
    area_fractions = {
        index: region.area / math.prod(size) for index, region in enumerate(regions) if not region.is_crowd
    }
    for center_index in (index for index, fraction in area_fractions.items() if fraction >= MIN_CENTER_AREA_FRACTION):
        if masks.get_mask(center_index)[masks.center_window].any():
            dilated = _dilate_mask(masks.get_mask(center_index))
            for other_index, fraction in area_fractions.items():
                if (
                    other_index != center_index
                    and fraction >= MIN_OTHER_AREA_FRACTION
                    and (dilated & masks.get_mask(other_index)).any()
                ):
                    yield center_index, other_index, masks


class _MaskCache:
    """One image's masks, by region index. Each is decoded and eroded on first use."""

    def __init__(self, regions: Sequence[Region], size: tuple[int, int]) -> None:
        self.get_mask = cache(lambda index: regions[index].decode_mask())
        crowd_indices = [index for index, region in enumerate(regions) if region.is_crowd]

        def compute_interior(index: int) -> Mask:
            interior = erode_mask(self.get_mask(index))
            for crowd_index in crowd_indices:
                interior &= ~self.get_mask(crowd_index)
            return interior

        self.get_interior = cache(compute_interior)
        self.center_window = tuple(
            slice(max(0, math.ceil(side / 2 - MAX_CENTER_OFFSET)), side // 2 + MAX_CENTER_OFFSET + 1)
            for side in size[::-1]
        )

    def compute_valid_pixels(self, index: int, excluded_index: int) -> Mask:
        """Return the valid dot locations: inside the eroded region `index`, outside crowds and `excluded_index`."""
        return self.get_interior(index) & ~self.get_mask(excluded_index)


def _dilate_mask(mask: Mask) -> Mask:
    padded = np.pad(mask, 1)
    vertical_dilation = padded[:-2] | padded[1:-1] | padded[2:]
    return vertical_dilation[:, :-2] | vertical_dilation[:, 1:-1] | vertical_dilation[:, 2:]


def _iter_placements(
    center_index: int, other_index: int, masks: _MaskCache, rng: np.random.Generator, used_center_dots: set[Point]
) -> Iterator[list[Trial]]:
    center_pixels = masks.compute_valid_pixels(center_index, excluded_index=other_index)
    candidates = np.argwhere(center_pixels[masks.center_window]) + [bounds.start for bounds in masks.center_window]
    if not len(candidates):
        return
    other_pixels = masks.compute_valid_pixels(other_index, excluded_index=center_index)
    failure_count = 0
    for y, x in rng.permutation(candidates).tolist():
        if (x, y) in used_center_dots:
            continue
        far_dots = _choose_matched_dots((x, y), "far", center_pixels, other_pixels, rng)
        close_dots = far_dots and _choose_matched_dots((x, y), "close", center_pixels, other_pixels, rng)
        if far_dots and close_dots:
            failure_count = 0
            used_center_dots.add((x, y))
            yield [
                Trial((x, y), dot, is_same, distance, center_index, other_index)
                for distance, dots in (("close", close_dots), ("far", far_dots))
                for is_same, dot in zip((True, False), dots, strict=True)
            ]
        elif (failure_count := failure_count + 1) == MAX_CONSECUTIVE_FAILURES:
            return


def _choose_matched_dots(
    center_dot: Point, distance: str, center_pixels: Mask, other_pixels: Mask, rng: np.random.Generator
) -> list[Point] | None:
    """Sample one dot on each object, both in the same one-pixel ring around `center_dot`. Return None if impossible."""
    dx, dy, radii = _compute_ring_offsets(distance)
    x, y = dx + center_dot[0], dy + center_dot[1]
    height, width = center_pixels.shape
    is_in_image = (x >= 0) & (x < width) & (y >= 0) & (y < height)
    pixel_indices, radii = (y * width + x)[is_in_image], radii[is_in_image]
    validity_masks = [pixels.ravel()[pixel_indices] for pixels in (center_pixels, other_pixels)]
    shared_radii = np.flatnonzero(
        np.logical_and(*(np.bincount(radii[is_valid], minlength=256) for is_valid in validity_masks))
    )
    if not len(shared_radii):
        return None
    is_in_ring = radii == rng.choice(shared_radii)
    dot_indices = [int(rng.choice(pixel_indices[is_valid & is_in_ring])) for is_valid in validity_masks]
    return [(index % width, index // width) for index in dot_indices]


@cache
def _compute_ring_offsets(distance: str) -> tuple[NDArray[np.intp], ...]:
    """Return dx, dy and the radius, rounded down, of every pixel offset in the range of `distance`."""
    min_radius, max_radius = DISTANCE_RANGES[distance]
    dy, dx = np.mgrid[-max_radius : max_radius + 1, -max_radius : max_radius + 1]
    radii = np.hypot(dx, dy)
    is_in_range = (radii >= min_radius) & (radii < max_radius)
    return dx[is_in_range], dy[is_in_range], radii[is_in_range].astype(np.intp)
