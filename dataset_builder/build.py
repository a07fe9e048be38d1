"""The Python API of `two-dot build`."""

from pathlib import Path

from dataset_builder.coco.generated import generate_split
from dataset_builder.common.paths import DATASET_NAME, expand_user_path, get_cache_section, lock_path
from dataset_builder.common.progress import log_message
from dataset_builder.storage.directory import check_destination, write_dataset
from dataset_builder.study.published_files import (
    IMAGE_DIRECTORIES,
    OFFLINE_HELP,
    ImageFiles,
    find_annotations,
    find_images,
    find_table,
    is_published_table,
)
from dataset_builder.study.raw_log import Correctness, read_correctness
from dataset_builder.study.splits import (
    MAX_DROPPED_FRACTION,
    DroppedRowCounter,
    HeldOutImageIndex,
    create_test_split,
    create_training_split,
)
from dataset_builder.study.tables import TrialTable, read_table

from .errors import DatasetError

MAX_PLACEMENT_COUNT = 100


def build(
    out: str | Path = DATASET_NAME,
    *,
    tables: str | Path | None = None,
    coco: str | Path | None = None,
    raw_log: str | Path | None = None,
    train: bool = True,
    train_from: tuple[str | Path, str | Path] | None = None,
    placements: int = 4,
    seed: int = 0,
    crowds_as_objects: bool = False,
    allow_partial: bool = False,
) -> Path:
    """Build the dataset directory from the study's trial tables and COCO, downloading files to the cache as needed.

    If the build fails or is killed, a previous dataset in `out` stays intact.

    Args:
        out: The output directory: a new path, an empty directory, or a dataset from an earlier build, which is
            replaced. Edits to its card are kept, and a training split is never deleted.
        tables: A directory with `test_data_grouping_with_all_beh.xls` and, for the study's training split,
            `train_data_grouping.xls`. Copies saved as .xlsx, .ods, .csv or .tsv are accepted. The default is to
            download the tables.
        coco: A directory with any of `annotations/instances_val2017.json`, `val2017/` and `train2017/`. Files that
            are missing from it are downloaded. The directory is not modified.
        raw_log: The study's raw log, from which the participants' errors are read. The default is
            `human_grouping_data.xls` in `tables`, or else its download. If that default is unavailable or disagrees
            with the test table, the dataset is built without errors.
        train: Whether to build a training split. It is the study's, unless `train_from` is set.
        train_from: A COCO-format annotation file and its image directory, from which to generate the training split.
        placements: With `train_from`, the maximum number of sets of four trials per image, from 1 to 100.
        seed: With `train_from`, the random seed of the dot placement, at least 0.
        crowds_as_objects: With `train_from`, treat masks that are marked `iscrowd` as objects.
        allow_partial: Omit missing images and mark the split as partial. With `coco`, no images are downloaded.

    Returns:
        The path `out`, with `~` expanded. `datasets.load_dataset` can load it.

    Raises:
        DatasetError: An argument is invalid, `out` cannot be replaced, an input file is missing, invalid or cannot be
            downloaded, more than 1% of the study's training rows are unusable, or a split cannot be written.
    """
    out = expand_user_path(out)
    table_directory = _validate_directory(tables, "--tables (tables=)")
    coco_directory = _validate_directory(coco, "--coco (coco=)")
    if train_from and not train:
        raise DatasetError("--no-train (train=False) and --train-from (train_from=) are mutually exclusive.")
    if not 1 <= placements <= MAX_PLACEMENT_COUNT or seed < 0:
        raise DatasetError(
            f"--placements (placements=) must be from 1 to {MAX_PLACEMENT_COUNT} and --seed (seed=) at least 0, "
            f"got placements={placements} and seed={seed}."
        )
    check_destination(out, has_train=train)

    with lock_path(get_cache_section("downloads")):
        test_table = read_table(find_table("test", table_directory), has_responses=True)
        if test_table.row_errors:
            raise DatasetError(
                f"{len(test_table.row_errors):,} test rows are invalid. First error: {test_table.row_errors[0]}."
            )
        if train and not train_from:
            training_table_path = find_table("train", table_directory)
            training_table = read_table(training_table_path, has_responses=False)
            DroppedRowCounter(training_table)  # raises for too many invalid rows, before any image is downloaded
        annotation_path = find_annotations(coco_directory)
        test_image_paths = _require_images("test", test_table, coco_directory, allow_partial).paths
        correctness = _read_errors(test_table, raw_log, table_directory)
        sources = {"test": create_test_split(test_table, test_image_paths, annotation_path, correctness)}
        held_out_index = HeldOutImageIndex(test_table, test_image_paths)
        if train_from:
            training_annotation_path, image_directory = map(expand_user_path, train_from)
            sources["train"] = generate_split(
                training_annotation_path,
                image_directory,
                held_out_index.contains_image,
                placement_count=placements,
                seed=seed,
                allow_partial=allow_partial,
                crowds_as_objects=crowds_as_objects,
            )
        elif train:
            image_files = _require_images("train", training_table, coco_directory, allow_partial)
            sources["train"] = create_training_split(
                training_table,
                image_files,
                held_out_index,
                is_published=is_published_table(training_table_path, "train"),
            )
        split_infos = write_dataset(out, sources)

    for split_name, info in split_infos.items():
        dropped_summary = "".join(f"; dropped {count:,} {reason}" for reason, count in info.dropped_counts.items())
        log_message(f"{split_name}: {info.format_summary()}{dropped_summary}")
    return out


def count_training_images() -> int:
    """Count the images in the published training table. Only the table is downloaded."""
    with lock_path(get_cache_section("downloads")):
        return len(read_table(find_table("train", None), has_responses=False).group_by_image())


def _read_errors(table: TrialTable, raw_log: str | Path | None, table_directory: Path | None) -> Correctness:
    try:
        return read_correctness(expand_user_path(raw_log) if raw_log else find_table("log", table_directory), table)
    except DatasetError as error:
        if raw_log:
            raise
        log_message(f"Building without the participants' errors. {str(error).replace(OFFLINE_HELP, '').strip()}")
        return {}


def _require_images(split_name: str, table: TrialTable, coco_directory: Path | None, allow_partial: bool) -> ImageFiles:
    """Find or download the images of `table`, and raise if too many are missing.

    The test split needs all of its images, and the training split tolerates `MAX_DROPPED_FRACTION` of failed
    downloads. With `allow_partial`, one image is sufficient.
    """
    file_names = {image_id: rows[0].file_name for image_id, rows in table.group_by_image().items()}
    image_files = find_images(
        split_name, file_names, coco_directory, should_download=coco_directory is None or not allow_partial
    )
    image_count, errors = len(file_names), image_files.transient_errors
    if split_name == "test" or allow_partial:
        errors = image_files.permanent_errors | errors
    if not allow_partial and len(errors) > (MAX_DROPPED_FRACTION * image_count if split_name == "train" else 0):
        raise DatasetError(
            f"{len(errors):,} of the {image_count:,} images are missing. First error: {next(iter(errors.values()))}. "
            "Run the command again to resume, or use --allow-partial (allow_partial=True) to build without them."
        )
    if not image_files.paths and allow_partial:
        hint = (
            " Use --no-train (train=False), or omit --allow-partial (allow_partial=) to download them."
            if split_name == "train"
            else ""
        )
        raise DatasetError(f"None of the {split_name} images ({IMAGE_DIRECTORIES[split_name]}/) was found.{hint}")
    if errors:
        log_message(f"Continuing without {len(errors):,} images. First error: {next(iter(errors.values()))}.")
    return ImageFiles(image_files.paths, {}, errors) if allow_partial else image_files


def _validate_directory(path: str | Path | None, option: str) -> Path | None:
    if path is not None and not expand_user_path(path).is_dir():
        raise DatasetError(f"{option} must be an existing directory, got {path}.")
    return None if path is None else expand_user_path(path)
