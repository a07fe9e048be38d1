"""The overwrite guard, which every command calls before it writes to a user-provided path."""

from pathlib import Path


def is_empty_directory(path: Path) -> bool:
    return path.is_dir() and not any(path.iterdir())


def has_marker(path: Path, marker: str, within_bytes: int | None = None) -> bool:
    """Return whether `path` is a file that contains `marker`, optionally in its first `within_bytes`."""
    return path.is_file() and marker.encode() in path.read_bytes()[:within_bytes]


def check_overwrite(
    path: Path,
    error_type: type[Exception],
    *,
    is_replaceable: bool = False,
    accepted: str = "",
    option: str = "--out (out=)",
) -> None:
    """Raise `error_type` if `path` exists and is not `is_replaceable`.

    For the message, `accepted` describes what may be replaced, and `option` names the parameter that gave the path.
    """
    if path.exists() and not is_replaceable:
        alternative = f", or {accepted}" if accepted else ""
        raise error_type(f"{path} already exists and was not modified. {option} must be a new path{alternative}.")
