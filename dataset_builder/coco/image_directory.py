"""Resolve an annotation file's `file_name` values. A path outside the image directory is never returned."""

import os
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath

from dataset_builder.errors import DatasetError


class ImageDirectory:
    def __init__(self, directory: Path, annotation_file: Path) -> None:
        if not directory.is_dir():
            raise DatasetError(f"The image directory {directory} of --train-from (train_from=) does not exist.")
        self.path = directory
        self._roots = [_normalize_path(directory.absolute()), directory.resolve()]  # symlinks unresolved, and resolved
        self._base_directories = [
            self._roots[0],
            annotation_file.absolute().parent,
            *self._roots[0].parents,
            *self._roots[1].parents,
        ]
        self._original_root: Path | None = None  # the directory's location according to absolute file names

    def find_file(self, file_names: list[str]) -> Path | None:
        """Return the first of `file_names` that exists in the image directory, as a path relative to it."""
        relative_paths = (path for file_name in file_names for path in self._iter_relative_paths(file_name))
        return next((path for path in relative_paths if (self.path / path).is_file()), None)

    def _iter_relative_paths(self, file_name: str) -> Iterator[Path]:
        """Yield the candidate paths of `file_name` that are inside the image directory, relative to it.

        There is no fallback to the base name, because that may match a different image.
        """
        annotated_path, has_candidate = Path(file_name.replace("\\", "/")), False
        for path in self._iter_absolute_paths(annotated_path):
            for root in self._roots:
                if path.is_relative_to(root):
                    has_candidate = True
                    yield path.relative_to(root)
        if not has_candidate:
            raise DatasetError(
                f"The file_name {file_name!r} points outside the image directory. Make it relative to {self.path}."
            )

    def _iter_absolute_paths(self, annotated_path: Path) -> Iterator[Path]:
        if not PureWindowsPath(annotated_path.as_posix()).root:
            # The path may be relative to the image directory, to one of its ancestors, or to the annotation file.
            yield from (_normalize_path(directory / annotated_path) for directory in self._base_directories)
        elif annotated_path.exists():
            yield from (_normalize_path(annotated_path), annotated_path.parent.resolve() / annotated_path.name)
        else:
            yield from self._iter_relocated_paths(annotated_path)

    def _iter_relocated_paths(self, annotated_path: Path) -> Iterator[Path]:
        """Map an absolute path from another machine, or from before a move, into the image directory.

        The nearest ancestor that has the image directory's name is replaced with the image directory.
        """
        root_names = {root.name.casefold() for root in self._roots}
        if original_root := next((path for path in annotated_path.parents if path.name.casefold() in root_names), None):
            self._original_root = self._original_root or original_root
            if original_root != self._original_root:
                raise DatasetError(
                    f"The file_name values point into both {self._original_root} and {original_root}, but only one "
                    f"can be the image directory. Make them relative to {self.path}."
                )
            yield _normalize_path(self._roots[0] / annotated_path.relative_to(original_root))


def _normalize_path(path: Path) -> Path:
    return Path(os.path.normpath(path))
