import csv
from pathlib import Path

import openpyxl
import pytest

from dataset_builder.errors import DatasetError
from dataset_builder.study.tables import read_table
from tests.support.study import COLUMNS, TEST_TABLE, write_xls


def test_reads_ids_dots_sizes_and_missing_responses(study):
    table, first_cells = read_table(study.tables / TEST_TABLE, has_responses=True), study.test_rows[1]
    row = table.rows[0]
    assert (len(table.rows), table.row_errors) == (96, [])
    assert (row.image_id, row.size, str(list(row.trial.center_xy))) == (1000, (448, 336), first_cells[5])
    assert row.trial.rt_ms == tuple(None if rt_ms == -1 else rt_ms for rt_ms in first_cells[13::2])


@pytest.mark.parametrize("file_format", ["xls", "xlsx", ",", ";", "\t"])
def test_manually_edited_table_has_the_same_content_hash(study, file_format):
    header, *rows = study.test_rows
    uppercase_rows = [
        [cell.upper() + " " if isinstance(cell, str) else cell for cell in row] for row in (header, *rows)
    ]
    uppercase_rows = [[*row, "Remarks" if i == 0 else "seen twice"] for i, row in enumerate(uppercase_rows)]
    edited_rows = [
        ["Trials, second try; do not edit"],
        [],
        *uppercase_rows[:5],
        [],
        [""] * len(header),
        *uppercase_rows[5:],
        [],
    ]
    path = Path(f"table.{file_format if file_format.isalpha() else 'csv'}")
    if file_format == "xls":
        write_xls(path, edited_rows)
    elif file_format == "xlsx":
        workbook = openpyxl.Workbook()
        sheet = workbook.create_sheet("after an empty one")
        for row in edited_rows:
            sheet.append(row)
        workbook.save(path)
    else:
        with path.open("w", encoding="utf-8-sig", newline="") as file:
            csv.writer(file, delimiter=file_format).writerows(edited_rows)
    assert (
        read_table(path, has_responses=True).compute_content_hash()
        == read_table(study.tables / TEST_TABLE, has_responses=True).compute_content_hash()
    )


@pytest.mark.parametrize(
    ("column_index", "value", "expected_message"),
    [(3, "maybe", "same_diff"), (5, "[1]", "first_dot_xy"), (6, "[448, 3]", "outside"), (13, "1.234", "milliseconds")],
)
def test_invalid_cell_is_reported_with_its_row(study, column_index, value, expected_message):
    rows = [list(row) for row in study.test_rows]
    rows[2][column_index] = value
    write_xls("table.xls", rows)
    [message] = read_table(Path("table.xls"), has_responses=True).row_errors
    assert "row 3" in message and expected_message in message


def test_numeric_column_without_a_percentile_column_is_rejected(study):
    write_xls("table.xls", [[*study.test_rows[0], "rating"], [*study.test_rows[1], 4]])
    with pytest.raises(DatasetError, match="'rating' is a participant"):
        read_table(Path("table.xls"), has_responses=True)


@pytest.mark.parametrize(
    ("rows", "expected_message"),
    [([["a"]], "img_id"), ([COLUMNS[:4]], "is missing the columns"), ([COLUMNS], "reaction times")],
)
def test_table_without_the_required_columns_is_rejected(rows, expected_message):
    write_xls("table.xls", rows)
    with pytest.raises(DatasetError, match=expected_message):
        read_table(Path("table.xls"), has_responses=True)
