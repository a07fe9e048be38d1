"""The study's two splits: its tables joined with the images and, for the test split, COCO's masks."""

import io
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from PIL import Image

from dataset_builder.coco.annotations import AnnotatedImage, Annotations
from dataset_builder.common.progress import show_progress
from dataset_builder.errors import DatasetError
from dataset_builder.images import (
    IMAGE_READ_ERRORS,
    Mask,
    encode_mask,
    strip_exif_rotation,
    wrap_image_errors,
)
from dataset_builder.near_duplicates import NearDuplicateIndex, decode_preview
from dataset_builder.trials import Origin, Scene, SplitSource, Trial

from .published_files import ImageFiles, is_published_annotations
from .raw_log import Correctness
from .tables import TableRow, TrialTable

# `TrialTable.compute_content_hash()` of the published test table.
TEST_TABLE_HASH = "e0cab93eafcaf3d7bd6ed335e1e6c87bddfc98679800ca4185798b4c1a46bb26"
MAX_DROPPED_FRACTION = 0.01
MAX_COCO_SIDE = 640  # pixels
EDITED_DESCRIPTION = "from a table that differs from the study's"
UNPUBLISHED_ANNOTATIONS = "annotations other than COCO's published file"


class HeldOutImageIndex:
    """Matches test images by content. An image missing from a partial build is matched by ID and size, or file name."""

    def __init__(self, table: TrialTable, image_paths: dict[int, Path]) -> None:
        # Other datasets may use the same IDs and file names, so they are compared only if the pixels are unavailable.
        missing_image_rows = [row for row in table.rows if row.image_id not in image_paths]
        self._missing_ids_and_sizes = {(row.image_id, row.size) for row in missing_image_rows}
        self._missing_file_names = {row.file_name for row in missing_image_rows}
        self._image_paths = list(image_paths.values())

    @cached_property
    def _duplicate_index(self) -> NearDuplicateIndex:
        return NearDuplicateIndex(decode_preview(path.read_bytes()) for path in self._image_paths)

    def contains_image(self, image_id: int, size: tuple[int, int], image: Image.Image, file_name: str = "") -> bool:
        has_test_name = file_name.lower()[-len("000000000000.jpg") :] in self._missing_file_names
        return has_test_name or (image_id, size) in self._missing_ids_and_sizes or image in self._duplicate_index


def create_test_split(
    table: TrialTable, image_paths: dict[int, Path], annotation_path: Path, correctness: Correctness
) -> SplitSource:
    """Create the split of trials with human responses. Any invalid image or mask raises a DatasetError."""
    rows_by_image = table.group_by_image()

    def generate_scenes() -> Iterator[Scene]:
        annotations = Annotations(annotation_path, image_ids=rows_by_image)
        for image_id in show_progress(
            [image_id for image_id in rows_by_image if image_id in image_paths], "Test images", unit="image"
        ):
            rows, path, image = rows_by_image[image_id], image_paths[image_id], annotations.read_image(image_id)
            trials = [row.trial for row in rows]
            with wrap_image_errors(path):
                if mismatched_sizes := {row.size for row in rows} - {image.size}:
                    raise ValueError(
                        f"the image size is {mismatched_sizes.pop()} in the table, but {image.size} in the annotations"
                    )
                image_bytes = strip_exif_rotation(path.read_bytes(), image.size)
                decode_preview(image_bytes)
                masks = _validate_and_encode_masks(trials, image)
            extra_columns = [
                {"same_category": _is_same_category(trial, image), "correct": correctness.get(trial.table_row_index)}
                for trial in trials
            ]
            yield Scene(
                image_id, rows[0].file_name, image_bytes, image.size, trials, masks, image.credit, extra_columns
            )

    origin: Origin = "study" if table.compute_content_hash() == TEST_TABLE_HASH else "edited"
    description = "the study's human trials" if origin == "study" else EDITED_DESCRIPTION
    deviations = [] if is_published_annotations(annotation_path) else [UNPUBLISHED_ANNOTATIONS]
    return SplitSource(
        origin, description, generate_scenes, len(rows_by_image) - len(image_paths), deviations=deviations
    )


class DroppedRowCounter:
    """Counts dropped training rows by reason, and raises once they exceed `MAX_DROPPED_FRACTION` of the table."""

    def __init__(self, table: TrialTable) -> None:
        self.total_row_count = len(table.rows) + len(table.row_errors)
        self.counts: Counter[str] = Counter()
        self._first_error = ""
        if table.row_errors:
            self.add_rows("invalid rows", len(table.row_errors), table.row_errors[0])

    def add_rows(self, reason: str, row_count: int, error_message: str) -> None:
        self.counts[reason] += row_count
        self._first_error = self._first_error or error_message
        if self.counts.total() > MAX_DROPPED_FRACTION * self.total_row_count:
            summary = ", ".join(f"{count:,} {reason}" for reason, count in self.counts.items())
            raise DatasetError(
                f"At least {self.counts.total():,} of the {self.total_row_count:,} training rows cannot be used, which "
                f"exceeds the limit of {MAX_DROPPED_FRACTION:.0%}: {summary}. First error: {self._first_error}. Use "
                "--no-train (train=False) or --train-from (train_from=) to build without the study's training split."
            )


def create_training_split(
    table: TrialTable, image_files: ImageFiles, held_out_index: HeldOutImageIndex, *, is_published: bool
) -> SplitSource:
    """Create the study's training split, including duplicate rows. Sizes come from the images, as in its code."""
    rows_by_image, dropped_counter = table.group_by_image(), DroppedRowCounter(table)
    for image_id, error_message in image_files.permanent_errors.items():
        dropped_counter.add_rows(
            "rows whose photograph the publisher lacks or has damaged", len(rows_by_image[image_id]), error_message
        )

    def generate_scenes() -> Iterator[Scene]:
        scenes = (
            _load_training_scene(rows_by_image[image_id], image_files.paths[image_id], held_out_index, dropped_counter)
            for image_id in show_progress(
                [image_id for image_id in rows_by_image if image_id in image_files.paths],
                "Training images",
                unit="image",
            )
        )
        yield from filter(None, scenes)

    origin: Origin = "study" if is_published else "edited"
    description = "the study's training trials" if is_published else EDITED_DESCRIPTION
    missing_image_count = len(rows_by_image) - len(image_files.paths) - len(image_files.permanent_errors)
    return SplitSource(origin, description, generate_scenes, missing_image_count, dropped_counter.counts)


def _load_training_scene(
    rows: list[TableRow], path: Path, held_out_index: HeldOutImageIndex, dropped_counter: DroppedRowCounter
) -> Scene | None:
    try:
        image_bytes = path.read_bytes()
        width, height = size = Image.open(io.BytesIO(image_bytes)).size
        if max(size) > MAX_COCO_SIDE:
            raise ValueError(
                f"the image size is {width} × {height}, but the dots refer to COCO's original, which has at most "
                f"{MAX_COCO_SIDE} px per side"
            )
        image_bytes = strip_exif_rotation(image_bytes, size)
        preview = decode_preview(image_bytes)
    except IMAGE_READ_ERRORS as error:
        dropped_counter.add_rows("rows whose photograph cannot be used", len(rows), f"{path}: {error}")
        return None
    if held_out_index.contains_image(rows[0].image_id, size, preview):
        dropped_counter.add_rows("rows on a test photograph", len(rows), f"{path} is a test image")
        return None
    trials = [row.trial for row in rows if row.trial.is_within(size)]
    if out_of_bounds_count := len(rows) - len(trials):
        dropped_counter.add_rows(
            "rows with a dot outside the photograph", out_of_bounds_count, f"{path} is only {width} × {height}"
        )
    return Scene(rows[0].image_id, rows[0].file_name, image_bytes, size, trials) if trials else None


def _is_same_category(trial: Trial, image: AnnotatedImage) -> bool | None:
    first, second = (image.category_ids[index or 0] for index in (trial.center_object_index, trial.other_object_index))
    return None if first is None or second is None else first == second


def _validate_and_encode_masks(trials: list[Trial], image: AnnotatedImage) -> dict[int, bytes]:
    masks: dict[int, Mask] = {}
    for trial in trials:
        assert trial.center_object_index is not None and trial.other_object_index is not None
        for index in {trial.center_object_index, trial.other_object_index} - masks.keys():
            if index >= len(image.masks):
                raise ValueError(
                    f"the table refers to annotation index {index}, but the image has {len(image.masks)} annotations"
                )
            masks[index] = image.masks[index].decode_mask()
        peripheral_index = trial.center_object_index if trial.is_same else trial.other_object_index
        for (x, y), index in ((trial.center_xy, trial.center_object_index), (trial.peripheral_xy, peripheral_index)):
            if not masks[index][y, x]:
                raise ValueError(
                    f"the dot at ({x}, {y}) is outside its object's mask. The annotations must be COCO's "
                    "instances_val2017.json, in its original order"
                )
    return {index: encode_mask(mask) for index, mask in masks.items()}
