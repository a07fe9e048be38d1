"""Open a dataset directory and stream its Parquet files. `datasets` would unpack each image once for each trial."""

import io
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from PIL import Image

from dataset_builder.storage.manifest import SplitInfo, read_manifest, verify_files
from dataset_builder.trials import derive_correctness
from noise_normalized_spearman.halves import convert_to_percentiles

SPLIT_CACHE_SIZE = 4
ANCHORS = ("center", "peripheral")
LABELS = ("same", "different")
CONDITIONS = ("same-close", "same-far", "different-close", "different-far")


def compute_condition_indices(labels: NDArray[np.int64], distances: NDArray[np.str_]) -> NDArray[np.int64]:
    """Return each trial's index in `CONDITIONS`."""
    return 2 * (1 - labels) + np.where(distances == "far", 1, 0)


@dataclass(frozen=True)
class ImageRecord:
    """An image and its trials, which are the rows `trial_start:trial_stop` of the split."""

    image_id: int
    sha256: str
    size: tuple[int, int]  # width, height
    trial_start: int
    trial_stop: int
    dots: NDArray[np.int64]  # the distinct dots, as x, y
    trial_dot_indices: NDArray[np.intp]  # (trials, 2): the indices in `dots` of the center and the peripheral dot


class Split:
    def __init__(self, name: str, directory: Path, info: SplitInfo) -> None:
        self.name, self.directory, self.info = name, directory, info

    @cached_property
    def _verified_paths(self) -> list[Path]:
        verify_files(self.directory, self.info)
        return [self.directory / name for name in self.info.file_checksums]

    def _read_columns(self, *names: str) -> pa.Table:
        return pa.concat_tables(pq.ParquetFile(path).read(names) for path in self._verified_paths)

    @property
    def column_names(self) -> list[str]:
        return pq.read_schema(self._verified_paths[0]).names

    def read_column(self, name: str) -> list[Any]:
        return self._read_columns(name)[name].to_pylist()

    @cached_property
    def labels(self) -> NDArray[np.int64]:
        return np.array(self.read_column("label"))

    @property
    def label_as_rt(self) -> NDArray[np.float64]:
        """The label as a predicted reaction time: 1 for "different", on which participants are slower, else 0."""
        return (1 - self.labels).astype(np.float64)

    @cached_property
    def condition_indices(self) -> NDArray[np.int64]:
        return compute_condition_indices(self.labels, np.array(self.read_column("distance")))

    @cached_property
    def condition_names(self) -> list[str]:
        """Each trial's name in `CONDITIONS`, or only "same" or "different" if the split has no distances."""
        pairs = zip(self.labels, self.read_column("distance"), strict=True)
        return ["-".join(filter(None, ["same" if label else "different", distance])) for label, distance in pairs]

    @cached_property
    def rt_ms(self) -> NDArray[np.float64] | None:
        """(trials, participants), with NaN for a missing response. None for a split without human data."""
        rows = self.read_column("rt_ms")
        return None if rows[0] is None else np.array(rows, dtype=np.float64)

    @cached_property
    def correct(self) -> NDArray[np.float64] | None:
        """(trials, participants): 1 for a correct answer, 0 for an error, or NaN. None if no errors are recorded."""
        if self.rt_ms is None or not {"correct", "answers"}.intersection(self.column_names):
            return None
        count = self.rt_ms.shape[1]
        rows = (
            self.read_column("correct")
            if "correct" in self.column_names
            else [derive_correctness(answers, count) for answers in self.read_column("answers")]  # format 2
        )
        values = np.array([row or [None] * count for row in rows], np.float64)
        return values if (values == 0).any() else None

    @cached_property
    def rt_percentiles(self) -> NDArray[np.float64]:
        """`rt_ms` as percentiles, from 0 to 1, among each participant's reaction times."""
        assert self.rt_ms is not None
        return convert_to_percentiles(self.rt_ms)

    @cached_property
    def rt_mean_ms(self) -> NDArray[np.float64]:
        return np.array(self.read_column("rt_mean_ms"), dtype=np.float64)

    @cached_property
    def images(self) -> list[ImageRecord]:
        columns = self._read_columns(
            "image_id", "image_sha256", "width", "height", "center_xy", "peripheral_xy"
        ).to_pydict()
        dots = np.stack([columns["center_xy"], columns["peripheral_xy"]], axis=1)
        images, start = [], 0
        for image_id, rows in itertools.groupby(columns["image_id"]):
            stop = start + len(list(rows))
            index_by_dot: dict[tuple[int, ...], int] = {}
            dot_indices = [
                index_by_dot.setdefault(tuple(dot), len(index_by_dot))
                for dot in dots[start:stop].reshape(-1, 2).tolist()
            ]
            sha256, size = columns["image_sha256"][start], (columns["width"][start], columns["height"][start])
            images.append(
                ImageRecord(
                    image_id, sha256, size, start, stop, np.array([*index_by_dot]), np.reshape(dot_indices, (-1, 2))
                )
            )
            start = stop
        return images

    @cached_property
    def image_indices(self) -> NDArray[np.intp]:
        """Each trial's index in `images`."""
        return np.repeat(np.arange(len(self.images)), [image.trial_stop - image.trial_start for image in self.images])

    def iter_image_bytes(self, images: Iterable[ImageRecord]) -> Iterator[bytes]:
        """Yield the encoded `images`, which must be in the split's order. Only their row groups are read."""
        remaining_images = iter(images)
        image, start = next(remaining_images, None), 0
        for path in self._verified_paths:
            file = pq.ParquetFile(path, read_dictionary=["image.bytes"])
            for row_group_index in range(file.num_row_groups):
                stop = start + file.metadata.row_group(row_group_index).num_rows
                if image and image.trial_start < stop:
                    column = file.read_row_group(row_group_index, ["image.bytes"])["image"]
                    while image and image.trial_start < stop:
                        yield column[image.trial_start - start]["bytes"].as_py()
                        image = next(remaining_images, None)
                start = stop

    @cached_property
    def masks(self) -> list[tuple[bytes | None, bytes | None]]:
        """Each trial's `center_mask` and `other_mask` as PNG bytes, with None for a missing mask."""
        center_masks, other_masks = (
            [mask and mask["bytes"] for mask in self.read_column(name)] for name in ("center_mask", "other_mask")
        )
        return list(zip(center_masks, other_masks, strict=True))

    def get_object_masks(self, trial_index: int, anchor: str) -> tuple[bytes | None, bytes | None]:
        """Return the PNG masks of the object under the trial's `anchor` dot, and of the trial's other object."""
        center_mask, other_mask = self.masks[trial_index]
        is_on_other = anchor == "peripheral" and not self.labels[trial_index]
        return (other_mask, center_mask) if is_on_other else (center_mask, other_mask)


def _open_split(name: str, directory: Path, info: SplitInfo) -> Split:
    """Return a split that is verified and parsed once per process, for as long as its files do not change."""
    stats = [path.stat() for file_name in info.file_checksums if (path := directory / file_name).exists()]
    file_states = tuple((stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats)
    return _get_cached_split(name, directory, info, file_states)


@lru_cache(maxsize=SPLIT_CACHE_SIZE)
def _get_cached_split(name: str, directory: Path, info: SplitInfo, _file_states: object) -> Split:
    return Split(name, directory, info)


def decode_mask(png: bytes) -> NDArray[np.bool_]:
    return np.asarray(Image.open(io.BytesIO(png))).view(np.uint8) > 0


@dataclass(frozen=True)
class RemoteSplit:
    """A training split that is not downloaded yet."""

    count_images: Callable[[], int]
    fetch_split: Callable[[], Split]


@dataclass(frozen=True)
class Dataset:
    location: str  # an absolute path, a Hub ID or "demo"
    test: Split
    train: Split | None
    remote_train: RemoteSplit | None = None  # if set, `train` is None

    @classmethod
    def from_directory(cls, directory: Path, location: str | None = None) -> "Dataset":
        splits = {name: _open_split(name, directory.resolve(), info) for name, info in read_manifest(directory).items()}
        return cls(location or str(directory.resolve()), splits["test"], splits.get("train"))

    @property
    def has_training_split(self) -> bool:
        return bool(self.train or self.remote_train)

    def fetch_training_split(self) -> Split | None:
        return self.remote_train.fetch_split() if self.remote_train else self.train
