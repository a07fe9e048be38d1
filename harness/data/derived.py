"""Copies of datasets in the cache: in the current format, and with the images that a published one may lack."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path

from dataset_builder.common.paths import get_cache_section, lock_path
from dataset_builder.storage.manifest import MANIFEST_FILE, serialize_split_info
from harness.runtime.storage import hash_values

from .split import Dataset, RemoteSplit, Split


def build_once(
    directory: Path, build_dataset: Callable[[], object], is_built: Callable[[], bool] | None = None
) -> None:
    """Call `build_dataset` unless `is_built`. One process builds, and only those that need the build take the lock."""
    is_built = is_built or (directory / MANIFEST_FILE).exists
    if not is_built():
        with lock_path(directory / MANIFEST_FILE):
            if not is_built():
                build_dataset()


def upgrade_dataset(dataset: Dataset) -> Dataset:
    """Return a copy in the current format, with all images. The training split is copied on first use."""

    def copy_splits(splits: list[Split]) -> Dataset:
        from dataset_builder.storage.directory import write_dataset
        from dataset_builder.study.completion import create_completed_source

        def write_copy() -> None:
            sources = {split.name: create_completed_source(split.directory, split.name, split.info) for split in splits}
            write_dataset(directory, sources)

        key = hash_values([serialize_split_info(split.info) for split in splits])
        build_once(directory := get_cache_section("datasets") / f"copy-{key[:20]}", write_copy)
        return Dataset.from_directory(directory, dataset.location)

    @cache
    def fetch_split() -> Split:
        train_split = copy_splits([dataset.test, *filter(None, [dataset.fetch_training_split()])]).train
        assert train_split is not None
        return train_split

    def count_images() -> int:
        return dataset.remote_train.count_images() if dataset.remote_train else dataset.train.info.image_count  # type: ignore[union-attr]

    remote_train = RemoteSplit(count_images, fetch_split) if dataset.has_training_split else None
    return replace(copy_splits([dataset.test]), remote_train=remote_train)
