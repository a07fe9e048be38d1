"""Download files from the Hugging Face Hub, and convert its errors to one-line messages."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from dataset_builder.common.hub_rejection import find_hub_rejection, iter_causes
from harness.errors import BackboneError, DatasetError, HarnessError, get_first_line

OFFLINE_ERROR_NAMES = "LocalEntryNotFoundError OfflineModeIsEnabled TransportError"


def is_hub_id(name: object) -> bool:
    return isinstance(name, str) and bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name))


def download_hub_file(repo_id: str, file_names: Sequence[str], revision: str | None) -> Path | None:
    """Download the first of a model repository's `file_names` that exists. Return its path, or None if none exists.

    Other libraries do not record that a file is missing, so a request can fail although a later name is cached.
    """
    errors = []
    for file_name in file_names:
        try:
            if path := _download_file(repo_id, file_name, revision):
                return path
        except Exception as error:
            if not _get_class_names(error).intersection(OFFLINE_ERROR_NAMES.split()):
                raise
            errors.append(error)
    if errors:
        raise errors[0]
    return None


def _get_class_names(error: Exception) -> set[str]:
    """Errors are matched by class name, because the package that defines TransportError varies between releases."""
    return {base.__name__ for cause in iter_causes(error) for base in type(cause).__mro__}


def _download_file(repo_id: str, file_name: str, revision: str | None) -> Path | None:
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError, RemoteEntryNotFoundError

    cache_entry = try_to_load_from_cache(repo_id, file_name, revision=revision)
    try:
        if not cache_entry:
            # Without a network this fails immediately, whereas the download would retry for half a minute.
            get_hf_file_metadata(hf_hub_url(repo_id, file_name, revision=revision))
        return Path(hf_hub_download(repo_id, file_name, revision=revision))
    except RemoteEntryNotFoundError:
        with suppress(EntryNotFoundError):  # makes the cache record that the file is missing, for offline runs
            hf_hub_download(repo_id, file_name, revision=revision)
        return None
    except LocalEntryNotFoundError:
        if cache_entry and not isinstance(cache_entry, str):  # the cache's sentinel for a missing file
            return None
        raise


@contextmanager
def wrap_hub_errors(repo_id: str, repo_type: Literal["model", "dataset"]) -> Iterator[None]:
    error_class = BackboneError if repo_type == "model" else HarnessError
    url = f"https://huggingface.co/{'datasets/' if repo_type == 'dataset' else ''}{repo_id}"
    login_hint = "log in with `hf auth login` (or set HF_TOKEN)"
    try:
        yield
    except DatasetError:  # its message already names the cause
        raise
    except Exception as error:
        rejection = find_hub_rejection(error)
        response_text = f" The Hub's response: {rejection}." if rejection and rejection.reason else ""
        access_hint = (
            f" Check that your account and token have read access to {url}, and {login_hint}."
            if rejection and rejection.status_code in (401, 403)
            else ""
        )
        messages = {
            "GatedRepoError": f"{repo_id} is gated. Accept its license at {url}, then {login_hint}.{response_text}",
            "RevisionNotFoundError": f"{repo_id} has no such revision. See {url}.",
            "RepositoryNotFoundError HFValidationError": (
                f"{repo_id} is neither a directory nor a {repo_type} on the Hub. Check the spelling; if it is private, "
                f"{login_hint}."
            ),
            "RemoteEntryNotFoundError": f"{repo_id} is missing a required file: {get_first_line(error)}",
            "HfHubHTTPError": f"The Hub rejected the request for {repo_id} ({rejection}).{access_hint}",
            OFFLINE_ERROR_NAMES: (
                f"{repo_id} is not downloaded, and the Hub cannot be reached. Check the network, or pass a local "
                "directory."
            ),
        }
        for class_names, message in messages.items():
            if _get_class_names(error).intersection(class_names.split()):
                raise error_class(message) from error
        raise
