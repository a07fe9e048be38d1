"""Record a result's dataset location without revealing the user's directories, and resolve it again."""

from contextlib import suppress
from pathlib import Path

from dataset_builder.common.paths import expand_user_path
from harness.errors import DatasetError, HarnessError
from harness.runtime.hub import is_hub_id
from harness.stored_strings import LOCAL_DATASET

from .known_datasets import find_known_dataset, read_location, record_location
from .locate import DEMO, open_dataset
from .split import Dataset, Split


def make_portable_location(dataset: Dataset) -> str:
    """Return the dataset's Hub ID, "demo" or "local". Its path is written to the cache, which is not shared."""
    record_location(dataset)
    return LOCAL_DATASET if Path(dataset.location).is_absolute() else dataset.location


def find_test_split(content_hash: str, hints: list[tuple[str, Path | None]], user_location: str | Path | None) -> Split:
    """Return the test split with `content_hash`. Each hint is a result's dataset `location` and its directory.

    The error messages are sentence fragments, which the HTML report shows.
    """
    if not user_location and (dataset := find_known_dataset(content_hash, (directory for _, directory in hints))):
        return dataset.test
    # Earlier versions recorded a path, relative to the result's directory.
    locations = [
        location if location == DEMO or is_hub_id(location) else (directory or Path()) / expand_user_path(location)
        for location, directory in hints
        if location != LOCAL_DATASET
    ]
    has_hash_mismatch = False
    for location in dict.fromkeys(filter(None, [user_location, read_location(content_hash), *locations])):
        with suppress(HarnessError, DatasetError):
            split = open_dataset(location).test
            if split.info.content_hash == content_hash and split.images:  # reading `images` verifies the checksums
                return split
            has_hash_mismatch = True
    if has_hash_mismatch:
        raise HarnessError("the dataset has been rebuilt or replaced since, and now holds other trials")
    raise HarnessError("the dataset was not found, or is damaged")
