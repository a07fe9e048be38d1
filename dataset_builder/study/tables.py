"""Read the study's test and training trial tables."""

import hashlib
import re
from dataclasses import astuple, dataclass
from pathlib import Path

from dataset_builder.errors import DatasetError
from dataset_builder.spreadsheet import read_sheet
from dataset_builder.trials import LABEL_WORDS, Point, Trial

TABLE_SUFFIXES = (".xls", ".xlsx", ".ods", ".csv", ".tsv")
REQUIRED_COLUMNS = ("img_id", "same_diff", "close_far", "first_dot_xy", "second_dot_xy")
SHAPE_COLUMN = "img_shape"  # only in the test table
OBJECT_COLUMNS = ("same_object_anns_ind", "diff_object_anns_ind")
METADATA_COLUMNS = ("", "unnamed:_0", SHAPE_COLUMN, "image_id", "img_name", "distance", "subs_mean_rt")
NO_RESPONSE = -1
INTEGER_PATTERN, DECIMAL_PATTERN = r"\d+(\.0?)?", r"\d+(\.\d*)?"


@dataclass(frozen=True)
class TableRow:
    image_id: int
    size: tuple[int, int] | None  # width, height; None for training rows
    trial: Trial

    @property
    def file_name(self) -> str:
        return f"{self.image_id:012d}.jpg"


@dataclass(frozen=True)
class TrialTable:
    rows: list[TableRow]
    row_errors: list[str]  # a message for each row that could not be parsed
    participants: tuple[str, ...] = ()  # the headings of the reaction time columns

    def group_by_image(self) -> dict[int, list[TableRow]]:
        rows_by_image: dict[int, list[TableRow]] = {}
        for row in self.rows:
            rows_by_image.setdefault(row.image_id, []).append(row)
        return rows_by_image

    def compute_content_hash(self) -> str:
        """Hash the parsed trials and reaction times, so that the result is independent of the file format."""
        return hashlib.sha256(repr([astuple(row) for row in self.rows]).encode()).hexdigest()


def read_table(path: Path, *, has_responses: bool, suffix: str | None = None) -> TrialTable:
    """Read a trial table. With `has_responses`, also read its image sizes, object indices and reaction times."""
    sheet = read_sheet(path, key_headings="img_id", suffix=suffix)
    header = sheet.header
    required_columns = REQUIRED_COLUMNS + ((SHAPE_COLUMN, *OBJECT_COLUMNS) if has_responses else ())
    if missing_columns := [name for name in required_columns if name not in header]:
        raise DatasetError(f"{path} is missing the columns {', '.join(missing_columns)}.")
    if duplicate_columns := sorted({name for name in header if name and header.count(name) > 1}):
        raise DatasetError(f"{path} has more than one column named {', '.join(duplicate_columns)}.")
    rt_columns = _find_rt_columns(path, header, sheet.rows) if has_responses else []

    table = TrialTable([], [], tuple(rt_columns))
    for row_index, (line_number, row) in enumerate(zip(sheet.line_numbers, sheet.rows, strict=True)):
        try:
            table.rows.append(_parse_row(dict(zip(header, row, strict=True)), rt_columns, row_index))
        except ValueError as error:
            table.row_errors.append(f"{path.name}, row {line_number}: {error}")
    if not table.rows and not table.row_errors:
        raise DatasetError(f"{path} has no trials below its header.")
    return table


def _find_rt_columns(path: Path, header: list[str], rows: list[list[str]]) -> list[str]:
    """Return each participant's reaction time column, which must have a percentile column with the suffix `_p`."""
    numeric_columns = {
        name for row in rows for name, cell in zip(header, row, strict=False) if cell.lstrip("-")[:1].isdigit()
    }
    candidates = (name for name in header if name in numeric_columns or f"{name}_p" in header)  # skips free text
    rt_columns = [
        name
        for name in candidates
        if name not in REQUIRED_COLUMNS + OBJECT_COLUMNS + METADATA_COLUMNS and not name.endswith("_p")
    ]
    if not rt_columns:
        raise DatasetError(f"{path} has no participants' reaction times. Use test_data_grouping_with_all_beh.xls.")
    if unpaired_columns := [name for name in rt_columns if f"{name}_p" not in header]:
        raise DatasetError(
            f"{path}: cannot determine whether column {unpaired_columns[0]!r} is a participant, because the percentile "
            f"column {unpaired_columns[0]}_p is missing. Remove the column or add its percentile column."
        )
    return rt_columns


def _parse_row(cells: dict[str, str], rt_columns: list[str], row_index: int) -> TableRow:
    dots = [_parse_dot(cells, column, is_integer=bool(rt_columns)) for column in ("first_dot_xy", "second_dot_xy")]
    center_index, other_index = (
        _parse_integers(cells, column, (1,))[0] if rt_columns else None for column in OBJECT_COLUMNS
    )
    trial = Trial(
        center_xy=dots[0],
        peripheral_xy=dots[1],
        is_same=LABEL_WORDS[_parse_choice(cells, "same_diff", tuple(LABEL_WORDS))],
        distance=_parse_choice(cells, "close_far", ("close", "far")),
        center_object_index=center_index,
        other_object_index=other_index,
        table_row_index=row_index,
        rt_ms=tuple(_parse_rt_ms(cells, column) for column in rt_columns) or None,
    )
    size = None
    if rt_columns:
        height, width = _parse_integers(cells, SHAPE_COLUMN, (2, 3))[:2]
        if not trial.is_within(size := (width, height)):
            raise ValueError(f"one of the dots {dots} is outside the {width} × {height} image")
    row = TableRow(_parse_integers(cells, "img_id", (1,))[0], size, trial)
    if cells.get("img_name", "").lower() not in ("", row.file_name):
        raise ValueError(f"img_name {cells['img_name']!r} does not match img_id {row.image_id}")
    return row


def _parse_dot(cells: dict[str, str], column: str, *, is_integer: bool) -> Point:
    """Parse x and y. A training dot may have fractional coordinates, which are truncated as in the study's code."""
    x, y = _parse_integers(cells, column, (2,), INTEGER_PATTERN if is_integer else DECIMAL_PATTERN)
    return x, y


def _parse_integers(
    cells: dict[str, str], column: str, allowed_counts: tuple[int, ...], pattern: str = INTEGER_PATTERN
) -> list[int]:
    tokens = re.split(r"\s*[,;]\s*|\s+", cells[column].strip("[]() "))
    if len(tokens) not in allowed_counts or not all(re.fullmatch(pattern, token) for token in tokens):
        raise ValueError(f"{column} is {cells[column]!r}, expected {allowed_counts[-1]} non-negative integer(s)")
    return [int(float(token)) for token in tokens]


def _parse_choice(cells: dict[str, str], column: str, choices: tuple[str, ...]) -> str:
    if cells[column].lower() not in choices:
        raise ValueError(f"{column} is {cells[column]!r}, expected {' or '.join(choices)}")
    return cells[column].lower()


def _parse_rt_ms(cells: dict[str, str], column: str) -> float | None:
    if cells[column] in ("", f"{NO_RESPONSE}", f"{NO_RESPONSE}.0"):
        return None
    # Only integers are accepted, because "1.234" could be in seconds or have a thousands separator.
    if not re.fullmatch(r"[1-9]\d*(\.0)?", cells[column]):
        raise ValueError(
            f"{column} is {cells[column]!r}, expected a positive integer in milliseconds, or {NO_RESPONSE} for no "
            "response"
        )
    return float(cells[column])
