"""File names, hashes and atomic writes, for the cache and for results."""

import errno
import hashlib
import json
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import metadata
from pathlib import Path

from dataset_builder.common.paths import expand_user_path
from harness.errors import HarnessError


def hash_values(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def to_slug(name: str) -> str:
    """Convert a model name to a single safe path component."""
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", name.replace("/", "--"))[-80:].strip(".-") or "model"


@cache
def get_library_versions() -> dict[str, str]:
    names = ("two-dot-grouping", "torch", "transformers", "timm", "numpy", "pillow", "pyarrow")
    return {name: metadata.version(name) for name in names}


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path and then rename it to `path`, so that readers never see a partial file."""
    temporary_path = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary_path
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise HarnessError(
                f"The disk that contains {path.parent} is full. Free some space (see `two-dot cache`) and run the "
                "command again: completed work is saved."
            ) from error
        raise HarnessError(f"Cannot write {path}: {error.strerror or error}.") from error


def write_json(path: Path, content: object) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(content, indent=1, allow_nan=False) + "\n", encoding="utf-8")


def check_writable(directory: str | Path | None) -> None:
    """Raise `HarnessError` if `directory` is not writable, so that a run fails before its feature extraction."""
    if directory is not None:
        path = expand_user_path(directory) / f".{uuid.uuid4().hex}"
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(b"0")
        path.unlink()
