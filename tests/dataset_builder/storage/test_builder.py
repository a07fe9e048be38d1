"""Datasets are written through the `datasets` builder protocol."""

import errno
from functools import partial
from pathlib import Path

import datasets
import pytest

from dataset_builder.demo import build_demo, generate_scenes
from dataset_builder.errors import DatasetError
from dataset_builder.storage.directory import write_dataset
from dataset_builder.trials import SplitSource


def test_a_build_calls_download_and_prepare_and_its_info_describes_the_files(monkeypatch, tmp_path):
    builders, original_prepare = [], datasets.DatasetBuilder.download_and_prepare

    def record_builder(builder, **options):
        builders.append(builder)
        original_prepare(builder, **options)

    with monkeypatch.context() as patch:
        patch.setattr(datasets.DatasetBuilder, "download_and_prepare", record_builder)
        build_demo(Path("demo"), test_images=2, train_images=1)
    [builder], loaded_dataset = builders, datasets.load_dataset("demo", cache_dir=str(tmp_path))
    assert {name: split.num_examples for name, split in builder.info.splits.items()} == {"test": 8, "train": 16}
    assert (
        loaded_dataset.num_rows == {"test": 8, "train": 16} and loaded_dataset["test"].features == builder.info.features
    )


def test_a_full_disk_is_not_reported_as_a_missing_file(monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("pyarrow.parquet.ParquetWriter.write_table", raise_disk_full)
    with pytest.raises(DatasetError, match=r"^Cannot build the test split: .*No space left on device"):
        write_dataset(Path("demo"), {"test": SplitSource("demo", "synthetic", partial(generate_scenes, range(1), 1))})
    assert not list(Path().iterdir())


def test_an_output_path_with_an_fsspec_separator_modifies_no_other_directory():
    Path("study").mkdir()
    Path("study/notes.txt").write_text("notes")
    for _ in range(2):
        build_demo(Path("study::v2/demo"), test_images=1, train_images=0)
    assert sorted(path.as_posix() for path in Path().glob("*/*")) == ["study/notes.txt", "study::v2/demo"]
