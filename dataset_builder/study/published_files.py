"""Find the study's tables and COCO's files in user-provided directories, or else download them to the cache."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from dataset_builder.common.paths import MEAN_IMAGE_MB, get_cache_section
from dataset_builder.common.progress import log_message
from dataset_builder.download.downloader import Download, download_files, extract_member, fetch_file, fetch_member
from dataset_builder.download.transfer import (
    InvalidContentError,
    RemoteFileNotFoundError,
    ServerUnreachableError,
    TransferError,
    TransferSession,
)
from dataset_builder.errors import DatasetError
from dataset_builder.images import IMAGE_READ_ERRORS
from dataset_builder.near_duplicates import decode_preview
from dataset_builder.spreadsheet import read_sheet

from .tables import TABLE_SUFFIXES, read_table

TABLES_URL = (
    "https://raw.githubusercontent.com/Hosseinadeli/affinity_attention/"
    "02c630a6914272d7a5ec94c15d8783c128e78636/datasets/dataset_grouping"
)
COCO_URL = "https://s3.amazonaws.com/images.cocodataset.org"  # the shorter host name fails TLS verification
TABLE_FILE_NAMES = {
    "test": "test_data_grouping_with_all_beh.xls",
    "train": "train_data_grouping.xls",
    "log": "human_grouping_data.xls",
}
BLOB_IDS = {
    "test": "a73daa665925abe4e278bfd8aecae35fa79b6ddc",
    "train": "52db98ecfd9ddec4f8f5d2f19a0c40b1ff2bfb51",
    "log": "e8fffbe5012b00295eb4a2986c1d590ffc01aed3",
}
IMAGE_DIRECTORIES = {"test": "val2017", "train": "train2017"}
ANNOTATIONS_FILE, ANNOTATIONS_MD5 = "annotations/instances_val2017.json", "b681580a54b900b3cb44022fd1102ad5"
ANNOTATIONS_ARCHIVE = "annotations/annotations_trainval2017.zip"
OFFLINE_HELP = (
    "To build without a network, use `two-dot build --tables DIR --coco DIR`, with --no-train to omit the "
    "training split and --allow-partial to omit missing images. `--dataset demo` needs no input files."
)


def is_published_table(path: Path, split_name: str) -> bool:
    """Return whether the file has the Git blob ID of the published table, and so the same bytes."""
    content = path.read_bytes()
    return (
        hashlib.sha1(b"blob %d\0" % len(content) + content, usedforsecurity=False).hexdigest() == BLOB_IDS[split_name]
    )


def is_published_annotations(path: Path) -> bool:
    with path.open("rb") as file:
        return hashlib.file_digest(file, partial(hashlib.md5, usedforsecurity=False)).hexdigest() == ANNOTATIONS_MD5


def find_table(split_name: str, directory: Path | None) -> Path:
    """Find the trial table of the split "test" or "train", or the raw "log"."""
    file_name = Path(TABLE_FILE_NAMES[split_name])
    if directory is not None:
        matching_paths = [
            path
            for path in directory.iterdir()
            if path.stem.lower() == file_name.stem and path.suffix.lower() in TABLE_SUFFIXES
        ]
        if len(matching_paths) > 1:
            raise DatasetError(
                f"{directory} has {' and '.join(sorted(path.name for path in matching_paths))}. Keep only one of them."
            )
        if not matching_paths:
            hint = (
                " Use --no-train (train=False) or --train-from (train_from=) to build without it."
                if split_name == "train"
                else ""
            )
            raise DatasetError(f"{file_name} is missing from the --tables (tables=) directory {directory}.{hint}")
        return matching_paths[0]

    base_url = os.environ.get("TWO_DOT_TABLES_URL", TABLES_URL).rstrip("/")

    def validate_table(path: Path) -> None:
        """Require the pinned table. A mirror may serve another version, whose split gets the origin "edited"."""
        if is_published_table(path, split_name):
            return
        if base_url == TABLES_URL:
            raise InvalidContentError("the content is not the pinned table")
        try:
            if split_name == "log":
                read_sheet(path, key_headings="img_id", suffix=file_name.suffix)
            else:
                read_table(path, has_responses=split_name == "test", suffix=file_name.suffix)
        except DatasetError as error:
            raise InvalidContentError(f"the content is not a valid trial table ({error})") from error

    download = Download(f"{base_url}/{file_name}", _get_download_directory(base_url) / file_name, validate_table)
    return _ensure_downloaded(download, fetch_file, f"the study's table {file_name}")


def find_annotations(coco_directory: Path | None) -> Path:
    if local_path := _find_local_file(coco_directory, ANNOTATIONS_FILE):
        return local_path
    if archive_path := _find_local_file(coco_directory, ANNOTATIONS_ARCHIVE):
        download = Download(
            "", _get_download_directory(str(archive_path.resolve())) / ANNOTATIONS_FILE, _validate_annotations
        )
        try:
            extract_member(archive_path, ANNOTATIONS_FILE, download)
        except InvalidContentError as error:
            raise DatasetError(f"{archive_path}: {error}.") from error
        return download.path
    download = Download(
        f"{_get_coco_url()}/{ANNOTATIONS_ARCHIVE}",
        _get_download_directory(_get_coco_url()) / ANNOTATIONS_FILE,
        _validate_annotations,
    )
    return _ensure_downloaded(
        download, partial(fetch_member, ANNOTATIONS_FILE), "COCO's annotations of the test images"
    )


@dataclass(frozen=True)
class ImageFiles:
    """The paths of a table's images, and the error messages of failed downloads, all by image ID."""

    paths: dict[int, Path]
    permanent_errors: dict[int, str]  # the file is missing or corrupt on the server
    transient_errors: dict[int, str]  # a later attempt may succeed


def find_images(
    split_name: str, file_names: dict[int, str], coco_directory: Path | None, *, should_download: bool
) -> ImageFiles:
    image_files, pending_downloads = ImageFiles({}, {}, {}), {}
    for image_id, file_name in file_names.items():
        relative_path = f"{IMAGE_DIRECTORIES[split_name]}/{file_name}"
        download = Download(
            f"{_get_coco_url()}/{relative_path}", get_cache_section("downloads") / relative_path, _validate_image
        )
        if local_path := _find_local_file(coco_directory, relative_path):
            image_files.paths[image_id] = local_path
        elif should_download and download.is_complete():
            image_files.paths[image_id] = download.path
        elif should_download:
            pending_downloads[download] = image_id
    if pending_downloads:
        _prepare_image_download(split_name, len(pending_downloads))
    try:
        errors = download_files(list(pending_downloads), "Downloading images")
    except ServerUnreachableError as error:
        missing_count = sum(not download.path.exists() for download in pending_downloads)
        image_count = len(pending_downloads) + len(image_files.paths)
        raise DatasetError(
            f"{missing_count:,} of the {image_count:,} images are missing. {error} Run the command again to resume. "
            f"{OFFLINE_HELP}"
        ) from error
    for download, image_id in pending_downloads.items():
        if (transfer_error := errors.get(download)) is None:
            image_files.paths[image_id] = download.path
        elif isinstance(transfer_error, RemoteFileNotFoundError | InvalidContentError):
            image_files.permanent_errors[image_id] = f"{download.url}: {transfer_error}"
        else:
            image_files.transient_errors[image_id] = f"{download.url}: {transfer_error}"
    return image_files


def _prepare_image_download(split_name: str, image_count: int) -> None:
    """Create the download directory, check its free disk space, and log the estimated size."""
    directory, required_mb = get_cache_section("downloads"), image_count * MEAN_IMAGE_MB
    directory.mkdir(parents=True, exist_ok=True)
    if (free_mb := shutil.disk_usage(directory).free / 1e6) < required_mb:
        raise DatasetError(
            f"{image_count:,} images need about {required_mb:,.0f} MB, but {directory} has {free_mb:,.0f} MB free. "
            "Free disk space, or set TWO_DOT_CACHE to another directory."
        )
    log_message(
        f"Downloading {image_count:,} images of {IMAGE_DIRECTORIES[split_name]}, about {required_mb:,.0f} MB, "
        f"to {directory}."
    )


def _find_local_file(directory: Path | None, relative_path: str) -> Path | None:
    candidate_paths = (
        [directory / relative_path, directory / "images" / relative_path, directory / Path(relative_path).name]
        if directory
        else []
    )
    return next((path for path in candidate_paths if path.is_file()), None)


def _get_coco_url() -> str:
    return os.environ.get("TWO_DOT_COCO_URL", COCO_URL).rstrip("/")


def _get_download_directory(source: str) -> Path:
    """Return a separate directory for each base URL or local archive, whose tables and annotations may differ."""
    if source in (TABLES_URL, COCO_URL):
        return get_cache_section("downloads")
    return get_cache_section("downloads") / f"source-{hashlib.sha256(os.fsencode(source)).hexdigest()[:12]}"


def _ensure_downloaded(
    download: Download, fetch: Callable[[Download, TransferSession], None], description: str
) -> Path:
    if not download.is_complete():
        log_message(f"Downloading {description} (a few MB).")
        try:
            fetch(download, TransferSession())
        except ServerUnreachableError as error:
            raise DatasetError(f"{error} {OFFLINE_HELP}") from error
        except TransferError as error:
            raise DatasetError(f"Could not download {download.url}: {error}. {OFFLINE_HELP}") from error
    return download.path


def _validate_image(path: Path) -> None:
    image_bytes = path.read_bytes()
    try:
        decode_preview(image_bytes)
    except IMAGE_READ_ERRORS as error:
        raise InvalidContentError("the content is not a complete image") from error


def _validate_annotations(path: Path) -> None:
    """Accept the published file or any valid JSON. For the latter, the dataset records a deviation."""
    if not is_published_annotations(path):
        try:
            json.loads(path.read_bytes(), object_hook=len)  # the hook discards each parsed object to save memory
        except ValueError as error:
            raise InvalidContentError("the content is not a complete annotation file") from error
