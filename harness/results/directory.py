"""Write, find and read the directories of results and of layer curves."""

import json
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dataset_builder.common.paths import expand_user_path
from dataset_builder.common.progress import log_message
from harness.errors import HarnessError
from harness.runtime.storage import hash_values, write_atomically, write_json

from . import format1, format2
from .records import LayerCurveRecord, PackedAffinityMaps
from .result import Result

MARKER_FILES = (format2.REPLICATES_FILE, format2.TRIALS_FILE)
MARKER_KEYS = (b'"format_version"', b'"departures"')
NO_RESULTS_MESSAGE = "There are no results in {directory}. Create one with `two-dot evaluate MODEL --out {directory}`."


def write_result(result: Result, directory: Path) -> Result:
    """Write the result's files. result.json is written last, so that it never refers to a missing file."""
    with write_atomically(directory / format2.TRIALS_FILE) as temporary_path:
        pq.write_table(pa.table(result.trials), temporary_path, write_page_checksum=True)
    with write_atomically(directory / format2.REPLICATES_FILE) as temporary_path:
        np.savez(temporary_path, **format2.serialize_replicates(result.scores))
    for name, record in result.records.items():
        if affinity_maps := record.affinity_maps:
            with write_atomically(directory / format2.get_affinity_file_name(name)) as temporary_path:
                np.savez(temporary_path, **format2.serialize_affinity_maps(affinity_maps))
    content = result.to_dict() | format2.serialize_details(result.records, result.general_notes)
    write_checksummed_json(directory / format2.RESULT_FILE, content)
    return replace(result, directory=directory)


def load_result(folder: str | Path) -> Result:
    """Load one stored result, including its affinity maps.

    Args:
        folder: The directory that contains the result's `result.json`.

    Returns:
        The result.

    Raises:
        HarnessError: A file is missing, corrupt or edited, or has a newer format version.
    """
    result = _read_result(expand_user_path(folder))
    # Replace each loader with the maps that it reads, so that the result no longer depends on its files.
    records = {
        name: replace(record, affinity_maps_or_loader=record.affinity_maps) for name, record in result.records.items()
    }
    return replace(result, records=records)


def load_results(folder: str | Path) -> list[Result]:
    """Load every stored result in a directory tree. Affinity maps are read on first use.

    Args:
        folder: The directory to search. Symbolic links are followed, and other tools' files are skipped.

    Returns:
        The results, ordered by path.

    Raises:
        HarnessError: There is no result, or one is corrupt or has a newer format version.
    """
    if not (results := find_results(folder)):
        raise HarnessError(NO_RESULTS_MESSAGE.format(directory=folder))
    return results


def find_results(directory: str | Path) -> list[Result]:
    return [_read_result(path.parent) for path in find_files(expand_user_path(directory), format2.RESULT_FILE)]


def save_layer_curves(curves: LayerCurveRecord, output_directory: str | Path | None) -> None:
    if output_directory is not None:
        path = expand_user_path(output_directory) / curves.id / format2.LAYERS_FILE
        write_checksummed_json(path, format2.serialize_layer_curves(curves))


def load_layer_curves(directory: str | Path) -> list[LayerCurveRecord]:
    curves = []
    for path in find_files(expand_user_path(directory), format2.LAYERS_FILE):
        with _wrap_read_errors(path.parent):
            curves.append(format2.parse_layer_curves(format1.upgrade_content(read_checksummed_json(path))))
    return curves


def _read_result(directory: Path) -> Result:
    with _wrap_read_errors(directory):
        content = format1.upgrade_content(read_checksummed_json(directory / format2.RESULT_FILE))
        trials_file = pq.ParquetFile(directory / format2.TRIALS_FILE, page_checksum_verification=True)
        trials = {name: np.array(values) for name, values in trials_file.read(use_threads=False).to_pydict().items()}
        trials |= format1.get_missing_columns(content, trials)
        load_maps = partial(_read_affinity_maps, directory.absolute())
        with np.load(directory / format2.REPLICATES_FILE) as replicates:
            records = {
                name: format2.parse_score_record(name, content, trials, replicates, load_maps)
                for name in content["definitions"]
            }
        format1.check_consistency(content, records, trials)
        score_columns = {column for record in records.values() for column in record.trial_columns}
        base_columns = {name: values for name, values in trials.items() if name not in score_columns}
        general_notes = format2.parse_general_notes(content)
        return Result(*format2.parse_metadata(content), base_columns, records, general_notes, directory)


def _read_affinity_maps(directory: Path, score_name: str) -> PackedAffinityMaps:
    with _wrap_read_errors(directory), np.load(directory / format2.get_affinity_file_name(score_name)) as arrays:
        return format2.parse_affinity_maps(arrays)


@contextmanager
def _wrap_read_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError, EOFError, ZeroDivisionError, zipfile.BadZipFile) as error:
        raise CorruptResultError(f"{directory} is an incomplete or corrupt result directory: {error!r}") from error


class CorruptResultError(HarnessError):
    """A result directory cannot be read."""


def write_checksummed_json(path: Path, content: dict[str, Any]) -> None:
    write_json(path, content | {"checksum": hash_values(content)})


def read_checksummed_json(path: Path) -> dict[str, Any]:
    """Return the file's content after validating its format version and checksum.

    The checksum covers the parsed values, so indentation and line endings do not affect it. Format 1 has no checksum.
    """
    content = json.loads(path.read_bytes())
    if content["format_version"] > format2.FORMAT_VERSION:
        raise HarnessError(
            f"{path} has format_version {content['format_version']}, but the maximum supported is "
            f"{format2.FORMAT_VERSION}. Upgrade two-dot-grouping."
        )
    checksum = content.pop("checksum", None)
    if (checksum or content["format_version"] > 1) and checksum != hash_values(content):
        raise ValueError(f"{path.name} does not match its checksum: it has changed since it was written")
    return content


def find_files(directory: Path, file_name: str) -> Iterator[Path]:
    """Yield two-dot's files named `file_name` in a directory tree. Follow symlinks, visiting each directory once."""
    visited_paths = set()
    for parent, subdirectory_names, file_names in os.walk(directory, followlinks=True):
        if (real_path := os.path.realpath(parent)) in visited_paths:
            subdirectory_names.clear()
            continue
        visited_paths.add(real_path)
        subdirectory_names.sort()
        if file_name in file_names:
            if _is_two_dot_file(path := Path(parent, file_name), file_names):
                yield path
            else:
                log_message(f"Skipped {path}: two-dot did not write it.")


def _is_two_dot_file(path: Path, sibling_names: list[str]) -> bool:
    """Return whether two-dot wrote `path`. The file is not parsed, so that a corrupt one is still recognized."""
    if all(name in sibling_names for name in MARKER_FILES) or path.parent.name.endswith(format2.LAYERS_SUFFIX):
        return True
    with suppress(OSError), path.open("rb") as file:
        header = file.read(1 << 16)  # at most 64 KiB, because another tool's file may be large
        return all(key in header for key in MARKER_KEYS)
    return False
