"""Synthetic inputs, only for timing: the study's trials on noise images, and a ViT-B/16 with random weights."""

import io
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from dataset_builder.images import encode_mask
from dataset_builder.storage.directory import write_dataset
from dataset_builder.study.published_files import find_table
from dataset_builder.study.tables import TableRow, read_table
from dataset_builder.trials import Scene, SplitSource, Trial


def build_synthetic_dataset(
    output_directory: Path,
    tables_directory: Path | None,
    *,
    test_image_count: int,
    train_image_count: int,
    train_trial_count: int,
) -> Path:
    """Write a dataset whose images match the study's in size, and roughly in file size. Its scores are meaningless."""
    rows_by_image = list(read_table(find_table("test", tables_directory), has_responses=True).group_by_image().values())

    def create_test_scene(image_id: int, rows: list[TableRow]) -> Scene:
        width, height = _get_image_size(rows)
        left_half_mask = np.broadcast_to(np.arange(width) < width // 2, (height, width))
        trials = [replace(row.trial, center_object_index=0, other_object_index=1) for row in rows]
        return Scene(
            image_id,
            "",
            _create_noise_jpeg(image_id, width, height),
            (width, height),
            trials,
            {0: encode_mask(left_half_mask.copy()), 1: encode_mask(~left_half_mask)},
        )

    def create_train_scene(image_id: int, rows: list[TableRow]) -> Scene:
        size, rng = _get_image_size(rows), np.random.default_rng(image_id)
        dots = [(int(x), int(y)) for x, y in rng.integers(size, size=(2 * train_trial_count // train_image_count, 2))]
        trials = [Trial(dots[i // 4 * 8], dots[2 * i + 1], bool(i % 2), "far") for i in range(len(dots) // 2)]
        return Scene(image_id, "", _create_noise_jpeg(image_id, *size), size, trials)

    def generate_scenes(create_scene: Callable[[int, list[TableRow]], Scene], image_ids: range) -> Iterator[Scene]:
        with ThreadPoolExecutor() as pool:
            yield from pool.map(create_scene, image_ids, itertools.cycle(rows_by_image))

    scene_arguments = {
        "test": (create_test_scene, range(test_image_count)),
        "train": (create_train_scene, range(1000, 1000 + train_image_count)),
    }
    write_dataset(
        output_directory,
        {
            name: SplitSource("demo", "drawn for timing", partial(generate_scenes, *arguments))
            for name, arguments in scene_arguments.items()
        },
    )
    return output_directory


def save_random_vit(output_directory: Path, **config_options: int) -> Path:
    from transformers import ViTConfig, ViTImageProcessor, ViTModel

    ViTModel(ViTConfig(**config_options)).save_pretrained(output_directory)
    ViTImageProcessor().save_pretrained(output_directory)
    return output_directory


def _get_image_size(rows: list[TableRow]) -> tuple[int, int]:
    assert rows[0].size is not None  # the test table includes image sizes
    return rows[0].size


def _create_noise_jpeg(seed: int, width: int, height: int) -> bytes:
    coarse_noise = np.random.default_rng(seed).integers(0, 256, (height // 4, width // 4, 3), np.uint8)
    buffer = io.BytesIO()
    Image.fromarray(coarse_noise).resize((width, height)).save(buffer, "JPEG", quality=92)
    return buffer.getvalue()
