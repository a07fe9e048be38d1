"""Find a dataset on this machine by its content hash. Results record no path, because they are meant to be shared."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from dataset_builder.common.paths import DATASET_NAME, get_cache_section
from dataset_builder.storage.manifest import MANIFEST_FILE
from harness.errors import DatasetError, HarnessError
from harness.runtime.storage import write_atomically

from .split import Dataset


def record_location(dataset: Dataset) -> None:
    """Write the dataset's absolute path to the cache."""
    for key in filter(None, (dataset.test.info.content_hash, dataset.test.info.row_hash)):
        with suppress(HarnessError), write_atomically(_get_location_file(key)) as temporary_path:
            temporary_path.write_bytes(os.fsencode(dataset.test.directory))


def read_location(content_hash: str) -> Path | None:
    location_file = _get_location_file(content_hash)
    return Path(os.fsdecode(location_file.read_bytes())) if location_file.is_file() else None


def find_known_dataset(content_hash: str, result_directories: Iterable[Path | None] = ()) -> Dataset | None:
    """Search the recorded path, the cache, the working directory and the directories next to the results.

    `content_hash` may also be a row hash, which covers the trial IDs too.
    """
    parents = [parent for path in result_directories if path for parent in path.absolute().parents[:3]]
    manifest_paths = (
        path for parent in dict.fromkeys([Path(), *parents]) for path in parent.glob(f"*/{MANIFEST_FILE}")
    )
    for directory in (
        *filter(None, [read_location(content_hash)]),
        get_cache_section("datasets") / DATASET_NAME,
        *(path.parent for path in manifest_paths),
    ):
        with suppress(DatasetError):
            info = (dataset := Dataset.from_directory(directory)).test.info
            # Reading `images` verifies the checksums.
            if content_hash in (info.content_hash, info.row_hash) and info.has_images and dataset.test.images:
                return dataset
    return None


def _get_location_file(content_hash: str) -> Path:
    return get_cache_section("places") / content_hash[:32]
