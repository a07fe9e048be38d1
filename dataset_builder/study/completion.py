"""Complete a split that was published without images, from COCO."""

import hashlib
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import pyarrow.parquet as pq

from dataset_builder.common.paths import get_cache_section, lock_path
from dataset_builder.errors import DatasetError
from dataset_builder.images import strip_exif_rotation, wrap_image_errors
from dataset_builder.storage.directory import create_stored_source
from dataset_builder.storage.manifest import SplitInfo
from dataset_builder.storage.schema import COCO_FILE_PATTERN, Row
from dataset_builder.trials import SplitSource

from .published_files import find_images


def create_completed_source(directory: Path, split_name: str, info: SplitInfo) -> SplitSource:
    """Return the source of a stored split with all of its images. Each must have the hash that its rows record."""

    def add_images(rows: Iterator[Row]) -> Iterator[Row]:
        table = pq.ParquetFile(directory / next(iter(info.trial_file_checksums))).read(["image_id", "file_name"])
        if not all(re.fullmatch(COCO_FILE_PATTERN, name) for name in table["file_name"].to_pylist()):
            raise DatasetError(f"{directory} has no images, and its file names are not COCO's.")
        with lock_path(get_cache_section("downloads")):
            files = find_images(
                split_name, dict(zip(*table.to_pydict().values(), strict=True)), None, should_download=True
            )
        if errors := files.permanent_errors | files.transient_errors:
            raise DatasetError(
                f"The dataset has no images, and {len(errors):,} could not be downloaded from COCO. First error: "
                f"{next(iter(errors.values()))}. Run the command again to resume."
            )
        for image_id, group in itertools.groupby(rows, lambda row: row["image_id"]):
            image_rows = list(group)
            with wrap_image_errors(path := files.paths[image_id]):
                image_bytes = strip_exif_rotation(path.read_bytes(), (image_rows[0]["width"], image_rows[0]["height"]))
                if hashlib.sha256(image_bytes).hexdigest() != image_rows[0]["image_sha256"]:
                    raise ValueError("COCO's file is not the image that the dataset was built with")
            yield from (row | {"image": {"bytes": image_bytes, "path": None}} for row in image_rows)

    return create_stored_source(directory, info, iter if info.has_images else add_images)
