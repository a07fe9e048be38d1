"""Upload a built dataset to the Hub."""

import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HTTPError
from huggingface_hub.utils import validate_repo_id

from dataset_builder.common.hub_rejection import find_hub_rejection
from dataset_builder.common.paths import expand_user_path
from dataset_builder.common.progress import log_message
from dataset_builder.errors import DatasetError

from .directory import apply_card_edits, create_stored_source, write_dataset
from .manifest import CARD_FILE, MANIFEST_FILE, SplitInfo, list_data_paths, read_manifest, verify_files
from .schema import COCO_FILE_PATTERN, Row


def publish_dataset(
    directory: str | Path, repo_id: str, *, public: bool = False, without_images: bool = False, dry_run: bool = False
) -> str:
    """Upload only the files that the build wrote to `directory`, and return a message with the URL or the file list.

    A new repository is private unless `public` is set, because this project cannot relicense the images and tables.
    """
    directory = expand_user_path(directory)
    for info in read_manifest(directory).values():
        verify_files(directory, info, include_trial_files=True)
    if not (directory / CARD_FILE).is_file():
        raise DatasetError(f"{directory} has no {CARD_FILE}, which lists its files. Build the dataset again.")
    try:
        validate_repo_id(repo_id)
    except ValueError as error:
        raise DatasetError(f"The Hub ID is invalid: {error}") from error
    with tempfile.TemporaryDirectory() as temporary_directory:
        if without_images:
            directory = _write_without_images(directory, Path(temporary_directory, "dataset"))
        split_infos = read_manifest(directory)
        content = "with images" if split_infos["test"].has_images else "without images"
        if dry_run:
            paths = [CARD_FILE, MANIFEST_FILE, *list_data_paths(split_infos)]
            lines = [f"{(directory / path).stat().st_size / 1e6:10,.2f} MB  {path}" for path in paths]
            heading = f"Would upload to {repo_id} ({'public' if public else 'private'}, {content}). Nothing was sent."
            return "\n".join([heading, *lines])
        try:
            return f"Uploaded {content} to {_upload_files(directory, repo_id, public)}"
        except (HTTPError, OSError, RuntimeError, ValueError) as error:
            if (rejection := find_hub_rejection(error)) is None:
                raise DatasetError(f"The upload to {repo_id} failed: {type(error).__name__}: {error}") from error
            message = f"The Hub rejected the upload to {repo_id} ({rejection})."
            if rejection.status_code in (401, 403):
                message += " Publishing requires a token with write access: run `hf auth login`, or set HF_TOKEN."
            raise DatasetError(message) from error


def _write_without_images(directory: Path, output_directory: Path) -> Path:
    def remove_images(rows: Iterator[Row]) -> Iterator[Row]:
        for row in rows:
            if not re.fullmatch(COCO_FILE_PATTERN, row["file_name"]):
                raise DatasetError(
                    f"--without-images (without_images=True) requires COCO's images, from which the harness completes "
                    f"the dataset, but {directory} has {row['file_name']!r}."
                )
            yield row | {"image": None}

    split_infos = read_manifest(directory)
    if "train" in split_infos and split_infos["train"].origin == "generated":
        log_message("The generated training split is omitted, because its images cannot be completed from COCO.")
        del split_infos["train"]
    sources = {name: create_stored_source(directory, info, remove_images) for name, info in split_infos.items()}
    write_dataset(output_directory, sources, card_directory=directory)
    return output_directory


def _upload_files(directory: Path, repo_id: str, public: bool) -> str:
    api = HfApi()
    url = api.create_repo(repo_id, repo_type="dataset", private=not public, exist_ok=True)
    # `private=` has no effect on an existing repository, so check its actual visibility.
    repo_info = api.dataset_info(url.repo_id)
    if not public and not repo_info.private:
        raise DatasetError(
            f"{url.repo_id} exists and is public. Nothing was uploaded. Pass --public (public=True) to upload publicly."
        )
    remote_paths = {file.rfilename for file in repo_info.siblings or ()} - {".gitattributes"}
    if remote_paths and MANIFEST_FILE not in remote_paths:
        raise DatasetError(
            f"{url.repo_id} has files but no {MANIFEST_FILE}, so it is not a two-dot dataset. It was not modified."
        )
    split_infos, card = read_manifest(directory), (directory / CARD_FILE).read_text("utf-8-sig")
    # The uploaded card is recorded, so that a later upload can find the edits that were made on the Hub.
    manifest = json.loads((directory / MANIFEST_FILE).read_bytes()) | {"published_card": card}
    paths, outdated_paths = list_data_paths(split_infos), set[str]()
    if remote_paths:
        for name in remote_paths & {MANIFEST_FILE, CARD_FILE}:
            remote_directory = Path(
                api.hf_hub_download(url.repo_id, name, repo_type="dataset", revision=repo_info.sha)
            ).parent
        _check_replacement(url.repo_id, remote_infos := read_manifest(remote_directory), split_infos)
        card = apply_card_edits(remote_directory, card, "published_card")
        outdated_paths = remote_paths.intersection(list_data_paths(remote_infos)).difference(paths)
    operations: list[CommitOperationAdd | CommitOperationDelete] = [
        CommitOperationAdd(CARD_FILE, card.encode()),
        CommitOperationAdd(MANIFEST_FILE, json.dumps(manifest, indent=2).encode()),
        *(CommitOperationAdd(path, directory / path) for path in paths),
        *map(CommitOperationDelete, outdated_paths),
    ]
    api.create_commit(
        url.repo_id, operations, commit_message="Upload the two-dot grouping dataset", repo_type="dataset"
    )
    return f"{url} ({'private' if repo_info.private else 'public'})"


def _check_replacement(repo_id: str, remote_infos: dict[str, SplitInfo], split_infos: dict[str, SplitInfo]) -> None:
    had_images, has_images = remote_infos["test"].has_images, split_infos["test"].has_images
    for is_rejected, reason in (
        (had_images and not has_images, "has images, which its history would still serve"),
        (has_images and not had_images, "was published with --without-images (without_images=True)"),
        (not remote_infos.keys() <= split_infos.keys(), "has a training split, which this upload would delete"),
    ):
        if is_rejected:
            raise DatasetError(f"{repo_id} {reason}. Nothing was uploaded. Pass a new Hub ID for this dataset.")
