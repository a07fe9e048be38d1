"""User-provided predictions for the test trials, from a file or a DataFrame, as a source."""

from collections import Counter
from collections.abc import Iterable
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dataset_builder.common.paths import expand_user_path
from dataset_builder.common.progress import log_message
from dataset_builder.common.text import format_truncated_list
from dataset_builder.spreadsheet import Sheet, normalize_heading, normalize_id, read_sheet
from dataset_builder.trials import LABEL_WORDS
from harness.data.split import LABELS, Split
from harness.errors import HarnessError
from harness.runtime.storage import hash_values

from .source import ModelRecord, Provenance, Source

# The result's columns, by the column name in the user's table.
RESULT_COLUMNS = {"time": ("predicted_rt_ms", "predicted_rt_ms_trialwise"), "same": ("same_probability",)}
BOOLEAN_VALUES = {"true": 1.0, "false": 0.0}
TRIALS_PER_IMAGE = 4


def open_predictions(predictions: Any, split: Split, name: str, unit: str | None) -> Source:
    sheet = read_trial_table(predictions)
    row_ids = [normalize_id(cell) for cell in sheet.get_column("trial_id")]
    columns = {
        column: sheet.parse_numbers(column, BOOLEAN_VALUES | (LABEL_WORDS if column == "same" else {}))
        for column in RESULT_COLUMNS
        if column in sheet.header
    }
    if not columns:
        raise HarnessError(
            "The predictions need a column `time` (larger is slower) or `same` (0 to 1), or both. "
            f"Their columns are {format_truncated_list(sheet.header)}."
        )
    label = _find_single_label(row_ids, columns, split)
    is_expected = np.array([label in (None, LABELS[1 - is_same]) for is_same in split.labels])
    row_indices, notes = _match_rows_to_trials(row_ids, split, is_expected)
    dataset_columns = {"trial_id", "index", "", *split.column_names}
    if unused_names := [name for name in sheet.header if name not in columns and name not in dataset_columns]:
        notes.append(
            f"These columns were not scored: {format_truncated_list(unused_names)}. Times must be named `time`."
        )
        log_message(notes[-1])
    trial_ids = np.array(split.read_column("trial_id"))
    columns = {column: np.where(is_expected, values[row_indices], np.nan) for column, values in columns.items()}
    for column, values in columns.items():
        if (is_invalid := is_expected & ~np.isfinite(values)).any():
            raise HarnessError(f"`{column}` is empty or not finite for {_format_trials(trial_ids[is_invalid])}.")
    if "same" in columns and (is_invalid := (columns["same"] < 0) | (columns["same"] > 1)).any():
        raise HarnessError(
            f"`same` must be 0, 1 or a probability, but is out of range for {_format_trials(trial_ids[is_invalid])}."
        )
    key = hash_values({column: values.tolist() for column, values in columns.items()}, unit)
    record = ModelRecord(
        name,
        f"predictions:{key[:32]}",
        "supplied predictions",
        "not run here",
        is_supplied=True,
        time_unit=unit or "own units",
        trial_label=label,
        notes=notes,
    )
    result_columns = {name: values for column, values in columns.items() for name in RESULT_COLUMNS[column]}
    return Source(Provenance(record, key), result_columns)


def _find_single_label(row_ids: list[str], columns: dict[str, NDArray[np.float64]], split: Split) -> str | None:
    """Return the label of the trials that have a `time`, if the table has only times and only for one of two labels."""
    if columns.keys() != {"time"} or not np.ptp(split.labels):
        return None
    timed_ids = {row_id for row_id, time in zip(row_ids, columns["time"], strict=True) if not np.isnan(time)}
    pairs = zip(split.read_column("trial_id"), split.labels, strict=True)
    labels = {LABELS[1 - is_same] for trial_id, is_same in pairs if normalize_id(str(trial_id)) in timed_ids}
    return labels.pop() if len(labels) == 1 else None


def read_trial_table(predictions: Any) -> Sheet:
    """Read a file, or convert a DataFrame to a `Sheet` of strings. Floats round-trip through `str` exactly."""
    if isinstance(predictions, str | Path):
        return read_sheet(expand_user_path(predictions), key_headings="trial_id")
    if hasattr(predictions, "features") and hasattr(
        predictions, "select_columns"
    ):  # a `datasets.Dataset`, whose images need not be read
        scalar_names = [
            name
            for name, feature in predictions.features.items()
            if type(feature).__name__ in ("Value", "ClassLabel") or name in ("time", "same")
        ]
        predictions = predictions.select_columns(scalar_names).with_format(None).to_pandas()
    if not hasattr(predictions, "reset_index"):
        raise HarnessError(
            f"A table of trials must be a path, a DataFrame or a datasets.Dataset, not a {type(predictions).__name__}."
        )
    frame = predictions if "trial_id" in getattr(predictions, "columns", ()) else predictions.reset_index()
    rows = [
        [
            str(cell.item() if getattr(cell, "ndim", None) == 0 else cell).strip() for cell in row
        ]  # NumPy or torch scalars
        for row in frame.astype(object).to_numpy().tolist()
    ]
    header = [normalize_heading(str(name)) for name in frame.columns]
    return Sheet(Path("predictions"), header, rows, list(range(1, len(rows) + 1)))


def _match_rows_to_trials(
    row_ids: list[str], split: Split, is_required: NDArray[np.bool_]
) -> tuple[list[int], list[str]]:
    """Return the index in `row_ids` of each trial of `split`, and a note if any rows are dropped.

    A trial that is not required may have no row, and its index is then arbitrary.
    """
    expected_ids = [normalize_id(str(trial_id)) for trial_id in split.read_column("trial_id")]
    row_index_by_id = {trial_id: row_index for row_index, trial_id in enumerate(row_ids)}
    expected_id_set = set(expected_ids)
    unknown_ids = [trial_id for trial_id in row_index_by_id if trial_id not in expected_id_set]
    # The predictions may cover trials of the study that are missing from a partial dataset.
    complete_trial_count = len(expected_ids) + TRIALS_PER_IMAGE * split.info.missing_image_count
    can_drop_unknown = bool(split.info.parent_hash) or (
        split.info.is_partial
        and all(trial_id.isdecimal() and int(trial_id) < complete_trial_count for trial_id in unknown_ids)
    )
    ids_by_problem = {
        "are missing for": [
            trial_id for trial_id in compress(expected_ids, is_required) if trial_id not in row_index_by_id
        ],
        "are repeated for": [trial_id for trial_id, row_count in Counter(row_ids).items() if row_count > 1],
        "have a `trial_id` that is not in the dataset for": [] if can_drop_unknown else unknown_ids,
    }
    if any(ids_by_problem.values()):
        raise HarnessError(
            " ".join(
                f"The predictions {problem} {_format_trials(ids)}." for problem, ids in ids_by_problem.items() if ids
            )
            + " To score a subset, pass it as --dataset (dataset=)." * bool(ids_by_problem["are missing for"])
        )
    notes = (
        [f"Left out, because this partial dataset lacks them: {_format_trials(unknown_ids)}."] if unknown_ids else []
    )
    return [row_index_by_id.get(trial_id, 0) for trial_id in expected_ids], notes


def _format_trials(trial_ids: Iterable[str]) -> str:
    names = [str(trial_id) or "(an empty id)" for trial_id in trial_ids]
    return f"{len(names):,} trial{'' if len(names) == 1 else 's'}: {format_truncated_list(names)}"
