"""Default paths, user path expansion and file locks."""

import hashlib
import os
from pathlib import Path

import platformdirs
from filelock import FileLock

DATASET_NAME = "two-dot-grouping"
MEAN_IMAGE_MB = 0.16  # the mean file size of a COCO image
CACHE_SECTIONS = ("features", "datasets", "downloads")


def expand_user_path(path: str | os.PathLike[str]) -> Path:
    """Expand `~` in `path`. Call this for every user-provided path."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (`Path.expanduser` raises on a name such as ~$lock.xlsx)


def get_cache_directory() -> Path:
    return expand_user_path(os.environ.get("TWO_DOT_CACHE") or platformdirs.user_cache_dir(DATASET_NAME))


def get_cache_section(section: str) -> Path:
    """Return a cache subdirectory. Its prefix protects other files in `TWO_DOT_CACHE` when the cache is cleared."""
    return get_cache_directory() / f"two-dot-{section}"


def lock_path(path: Path) -> FileLock:
    """Return an interprocess lock for `path`. The lock file is in the cache, not in the user's directory."""
    return FileLock(get_cache_section("locks") / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:32])
