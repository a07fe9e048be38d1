"""Compare the spread model on DINOv2 ViT-B's keys with the authors' released step counts and their method's speed."""

import argparse
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

import harness
from benchmarks.support.measurement import describe_hardware, measure_seconds
from benchmarks.support.study_method import compute_trial_spread
from dataset_builder.common.progress import show_progress
from dataset_builder.images import decode_image
from harness.data.locate import open_dataset
from harness.data.split import ImageRecord, Split
from harness.readouts.spread import count_spread_steps

TIMED_IMAGE_COUNT = 10


def compare_with_released_steps(
    split: Split, feature_maps: Iterable[tuple[ImageRecord, torch.Tensor]], released_steps: NDArray[np.int64]
) -> str:
    trial_ids, step_differences, harness_seconds, study_seconds = np.array(split.read_column("trial_id")), [], 0.0, 0.0
    for image_index, (image, features) in enumerate(feature_maps):
        unit_features, grid_size = torch.nn.functional.normalize(features.cpu(), dim=2), np.array(features.shape[1::-1])
        # Map dots to cells by rounding, as the authors do.
        col_indices, row_indices = (
            np.minimum(np.round(image.dots / image.size * grid_size), grid_size - 1).astype(int).T
        )
        cell_pairs = (row_indices * grid_size[0] + col_indices)[image.trial_dot_indices]
        step_differences += list(
            abs(
                count_spread_steps(unit_features, cell_pairs)
                - released_steps[trial_ids[image.trial_start : image.trial_stop]]
            )
        )
        if image_index < TIMED_IMAGE_COUNT:
            harness_seconds += measure_seconds(partial(count_spread_steps, unit_features, cell_pairs))
            study_seconds += sum(
                measure_seconds(partial(compute_trial_spread, unit_features, *pair)) for pair in cell_pairs
            )
    equal_fraction, within_one_fraction = (np.mean(np.array(step_differences) <= tolerance) for tolerance in (0, 1))
    return (
        f"{len(step_differences)} trials: {equal_fraction:.1%} equal, {within_one_fraction:.1%} within one step. "
        f"{study_seconds / harness_seconds:.0f} times as fast as the whole matrix for each trial "
        f"({harness_seconds / TIMED_IMAGE_COUNT * 1000:.0f} ms an image)."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "steps", type=Path, help="the authors' dinov2_vitb14_test_14_k_0.8_0.02.npy, or a prefix of that array"
    )
    parser.add_argument("--dataset")
    arguments = parser.parse_args()
    split, released_steps = open_dataset(arguments.dataset).test, np.load(arguments.steps)
    trial_ids = split.read_column("trial_id")
    images = [image for image in split.images if trial_ids[image.trial_stop - 1] < len(released_steps)]
    backbone = harness.load_backbone("facebook/dinov2-base", tap="key", dtype="float32")
    encoded_images = zip(show_progress(images, "Images", unit="image"), split.iter_image_bytes(images), strict=True)
    print(
        compare_with_released_steps(
            split,
            ((image, backbone.features(decode_image(image_bytes))) for image, image_bytes in encoded_images),
            released_steps,
        )
    )
    print(describe_hardware())


if __name__ == "__main__":
    main()
