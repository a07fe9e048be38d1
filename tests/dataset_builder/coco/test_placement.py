import math
from dataclasses import dataclass

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from dataset_builder.coco.placement import erode_mask, sample_dot_placements


@dataclass
class Region:
    pixels: np.ndarray
    is_crowd: bool = False

    @property
    def area(self):
        return int(self.pixels.sum())

    def decode_mask(self):
        return self.pixels


def create_box(left, top, right, bottom, is_crowd=False):
    pixels = np.zeros((480, 640), bool)
    pixels[top:bottom, left:right] = True
    return Region(pixels, is_crowd)


def compute_distance_transform(mask):
    return ndimage.distance_transform_edt(np.pad(mask, 1))[1:-1, 1:-1]


def create_random_scene(rng):
    width, height = int(rng.integers(380, 641)), int(rng.integers(300, 481))
    y, x = np.mgrid[:height, :width]
    regions = []
    for _ in range(5):
        center, radii = rng.uniform(0.2, 0.8, 2) * (width, height), rng.uniform(30, 240, 2)
        regions.append(
            Region(np.hypot((x - center[0]) / radii[0], (y - center[1]) / radii[1]) < 1, rng.random() < 0.15)
        )
    return regions, (width, height)


def test_every_placement_satisfies_the_placement_rule():
    placement_count = 0
    for seed in range(40):
        rng = np.random.default_rng(seed)
        regions, (width, height) = create_random_scene(rng)
        trials = sample_dot_placements(regions, (width, height), 3, rng)
        assert len({trial.center_xy for trial in trials}) * 4 == len(trials) <= 12
        distance_transforms = [compute_distance_transform(region.pixels) for region in regions] if trials else []
        for placement in zip(*[iter(trials)] * 4, strict=True):
            placement_count += 1
            [(center_xy, center_index, other_index)] = {
                (trial.center_xy, trial.center_object_index, trial.other_object_index) for trial in placement
            }
            assert abs(center_xy[0] - width / 2) <= 24 and abs(center_xy[1] - height / 2) <= 24
            assert (
                regions[center_index].area >= 0.06 * width * height
                and regions[other_index].area >= 0.02 * width * height
            )
            assert (
                ndimage.binary_dilation(regions[center_index].pixels, np.ones((3, 3))) & regions[other_index].pixels
            ).any()
            dots = [(center_xy, center_index, other_index)]
            dots += [
                (trial.peripheral_xy, *((center_index, other_index) if trial.is_same else (other_index, center_index)))
                for trial in placement
            ]
            for (x, y), object_index, excluded_index in dots:
                assert distance_transforms[object_index][y, x] >= 8 and not regions[excluded_index].pixels[y, x]
                assert not any(region.is_crowd and region.pixels[y, x] for region in regions)
            distances_px = {
                (trial.distance, trial.is_same): math.dist(center_xy, trial.peripheral_xy) for trial in placement
            }
            for distance, (low, high) in {"close": (97, 112), "far": (197, 212)}.items():
                assert low <= distances_px[distance, True] <= high and low <= distances_px[distance, False] <= high
                assert abs(distances_px[distance, True] - distances_px[distance, False]) < 1
    assert placement_count > 40


@given(st.integers(0, 10_000))
def test_erosion_matches_a_thresholded_distance_transform(seed):
    mask = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(70, 90)), 7) > -0.02
    assert np.array_equal(erode_mask(mask), compute_distance_transform(mask) >= 8)


def test_object_pairs_must_touch_and_exclude_crowds():
    def count_trials(*regions):
        return len(sample_dot_placements(regions, (640, 480), 1, np.random.default_rng(0)))

    center_object = create_box(0, 0, 380, 480)
    assert count_trials(center_object, create_box(380, 0, 640, 480)) == 4
    assert count_trials(center_object, create_box(381, 0, 640, 480)) == 0
    assert count_trials(center_object, create_box(380, 0, 640, 480, is_crowd=True)) == 0
    assert count_trials(center_object, create_box(380, 200, 450, 300)) == 0  # no valid location for the far dot


def test_dots_are_determined_by_the_seed():
    regions = [create_box(0, 0, 380, 480), create_box(380, 0, 640, 480)]
    trials, same_seed_trials, other_seed_trials = (
        sample_dot_placements(regions, (640, 480), 2, np.random.default_rng(seed)) for seed in (1, 1, 2)
    )
    assert trials == same_seed_trials != other_seed_trials
