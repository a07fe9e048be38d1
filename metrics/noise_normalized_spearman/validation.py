"""Heuristics that detect a `references` table that is not trials × participants, or that has missing-value codes."""

import itertools
import re
from typing import Any

import numpy as np

from .inputs import Floats

LONG_TABLE_MESSAGE = (
    "references appears to be a long table, with one row per response. Pivot it to trials × participants, for example "
    "with table.pivot(index='trial_id', columns='participant', values='rt')."
)
SKIP_CHECKS_MESSAGE = "If the table is correct, pass real=True."
PARTICIPANT_ID_COLUMN_PATTERN = re.compile(r"(participant|subject|subj|observer|worker)[ _.]?(id)?", re.IGNORECASE)
METADATA_COLUMN_PATTERN = re.compile(
    r"(trial|image|img|item|stimulus)[ _.]?(id|index|number|name)?|id|index|unnamed: \d+|label|condition|distance"
    r"|(rt_)?(mean|median)(_rt)?(_ms)?",
    re.IGNORECASE,
)
MAX_CODE_COUNT = 3  # distinct non-positive missing-value codes in one table
MAX_RATING_LEVEL_COUNT = 101  # a rating scale from 0 to 100
# With fewer distinct values, a table may be a short rating scale. With fewer rows, a pattern may occur by chance.
MIN_VALUE_COUNT = 20
# A column is a summary of the others if it differs from one by less than SUMMARY_TOLERANCE standard errors of the row
# mean, in SUMMARY_ROW_FRACTION of the sampled rows that have enough other responses.
SUMMARY_TOLERANCE = 0.25
SUMMARY_ROW_FRACTION = 0.75
MIN_SUMMARY_ROWS = 10
SUMMARY_SAMPLE_SIZE = 200  # rows
MAX_EDGE_SUMMARY_COUNT = 7  # statistics such as the SD, the minimum and the count, at one side of the table
MIN_OTHER_RESPONSES = 2
DUPLICATE_CORRELATION = 0.9999  # allows for rounding
IMPUTED_RATIO = 8  # of the count of values at a row's center to the count that chance gives


def check_column_names(references: Any) -> None:
    """Raise ValueError if `references` is a DataFrame with a column name that does not denote one participant."""
    names = [name for name in getattr(references, "columns", ()) if isinstance(name, str)]
    if any(PARTICIPANT_ID_COLUMN_PATTERN.fullmatch(name) for name in names):
        raise ValueError(LONG_TABLE_MESSAGE)
    for name in names:
        if METADATA_COLUMN_PATTERN.fullmatch(name):
            raise ValueError(
                f"references column {name!r} is not a participant. Drop it or make it the index. If it does contain a "
                "participant's responses, rename it."
            )


def is_long_format(table: Floats) -> bool:
    """Return whether two integer columns resemble trial and participant IDs: each repeats, but every pair is unique."""
    if len(table) < MIN_VALUE_COUNT or table.shape[1] > 12:
        return False
    factors = [np.unique(column, return_inverse=True) for column in table.T if _is_integer_valued(column)]
    for (levels_a, indices_a), (levels_b, indices_b) in itertools.combinations(factors, 2):
        has_repeats = 3 * max(len(levels_a), len(levels_b)) <= len(table)
        is_dense = 10 * len(table) >= len(levels_a) * len(levels_b)
        if has_repeats and is_dense and len(np.unique(indices_a * len(levels_b) + indices_b)) == len(table):
            return True
    return False


def check_table(table: Floats, valid_values: Floats) -> None:
    """Raise ValueError if `table` is likely to give a plausible but wrong score.

    `valid_values` are never reported as missing-value codes.
    """
    if is_long_format(table):
        raise ValueError(f"{LONG_TABLE_MESSAGE} {SKIP_CHECKS_MESSAGE}")
    id_column_indices = [index for index, column in enumerate(table.T) if _is_id_column(column)]
    if 0 < len(id_column_indices) < table.shape[1] / 2:  # if the responses are ranks, every column resembles IDs
        raise ValueError(
            f"references column {id_column_indices[0]} appears to contain trial IDs. Drop it. {SKIP_CHECKS_MESSAGE}"
        )
    values, counts = np.unique(table[~np.isnan(table)], return_counts=True)
    for code in _find_missing_value_codes(values, counts):
        if code not in valid_values:
            raise ValueError(
                f"references appears to use {code:g} for a missing response ({counts[values == code][0]} of "
                f"{counts.sum()} values). If so, pass missing={code:g}. If it is a valid response, pass real={code:g}. "
                "Both also accept a list."
            )
    if len(values) >= MIN_VALUE_COUNT and values[0] >= 0:
        _check_column_scales(table)
    _check_summary_columns(table)
    _check_duplicate_columns(table)
    if len(values) >= MIN_VALUE_COUNT:
        undeclared_table = np.where(np.isin(table, valid_values), np.nan, table)
        _check_imputed_responses(undeclared_table, "trial")
        _check_imputed_responses(undeclared_table.T, "participant")


def _check_duplicate_columns(table: Floats) -> None:
    """Raise if a participant occurs twice, which puts equal responses in both halves and raises the ceiling."""
    column_indices = np.flatnonzero((~np.isnan(table)).sum(axis=0) >= MIN_SUMMARY_ROWS)
    if len(column_indices) < 3:
        return
    columns = table[:, column_indices]
    units = np.nan_to_num(columns - np.nanmean(columns, axis=0))
    units /= np.linalg.norm(units, axis=0).clip(min=1e-300)
    is_equal = (units.T @ units > DUPLICATE_CORRELATION) & ~np.eye(len(column_indices), dtype=bool)
    has_duplicate = is_equal.any(axis=1)
    # Columns with few distinct values may be equal by chance, but not all of them. If all are equal, there is no noise.
    is_systematic = has_duplicate.all() and len(table) >= MIN_VALUE_COUNT
    for index in np.flatnonzero(has_duplicate & (is_equal.sum(axis=1) < len(column_indices) - 1)):
        if is_systematic or len(set(columns[:, index][~np.isnan(columns[:, index])])) >= MIN_SUMMARY_ROWS:
            raise ValueError(
                f"references columns {column_indices[index]} and {column_indices[is_equal[index].argmax()]} appear to "
                f"be duplicates. Keep one column for each participant. {SKIP_CHECKS_MESSAGE}"
            )


def _check_imputed_responses(table: Floats, row_name: str) -> None:
    """Raise if far more values equal their row's mean or median than chance explains."""
    rows = table[(~np.isnan(table)).sum(axis=1) > MIN_OTHER_RESPONSES + 1]
    rows = np.sort(rows[:: 1 + len(rows) // SUMMARY_SAMPLE_SIZE], axis=1)
    rows = rows[np.nanstd(rows, axis=1) > 1e-9 * np.abs(np.nanmean(rows, axis=1))] if len(rows) else rows
    if not len(rows):
        return
    distances = np.abs(rows - np.nanmean(rows, axis=1, keepdims=True)) / np.nanstd(rows, axis=1, keepdims=True)
    density = ((distances > 0.01) & (distances < 0.51)).sum() / 0.5  # values per standard deviation, near the mean
    tolerances = (
        (0.01, 0.001) if 2 * len(np.unique(rows)) > (~np.isnan(rows)).sum() else (0.01,)
    )  # quantized values tie
    counts = (~np.isnan(rows)).sum(axis=1, keepdims=True)
    lower_ties, median_ties, upper_ties = (
        (rows == np.take_along_axis(rows, counts * quartile // 4, axis=1)).sum() - len(rows) for quartile in (1, 2, 3)
    )
    excesses = {
        "mean": max((distances < tolerance).sum() - IMPUTED_RATIO * density * tolerance for tolerance in tolerances),
        "median": median_ties - IMPUTED_RATIO * (lower_ties + upper_ties) / 2 - counts.sum() / 100,
    }
    for name, excess in excesses.items():
        if excess >= MIN_SUMMARY_ROWS:
            raise ValueError(
                f"Many values in references equal their {row_name}'s {name}, so missing responses appear to have been "
                f"filled in. Leave them as NaN. {SKIP_CHECKS_MESSAGE}"
            )


def _check_summary_columns(table: Floats) -> None:
    """Raise if a column is the mean, median or sum of the others, or of those between some other statistics."""
    rows = table[(~np.isnan(table)).sum(axis=1) > MIN_OTHER_RESPONSES]
    rows = rows[:: 1 + len(rows) // SUMMARY_SAMPLE_SIZE]
    column_indices = np.flatnonzero((~np.isnan(rows)).sum(axis=0) >= MIN_SUMMARY_ROWS)
    if not len(column_indices):
        return
    distances = np.nanmedian(np.abs(rows - np.nanmedian(rows, axis=1, keepdims=True))[:, column_indices], axis=0)
    candidates = column_indices[np.argsort(distances)].tolist()
    is_continuous = len(np.unique(rows[~np.isnan(rows)])) >= MIN_VALUE_COUNT  # a rating often equals the median
    edge_counts = range(1, MAX_EDGE_SUMMARY_COUNT + 1)
    blocks = [slice(None), *(block for count in edge_counts for block in (slice(count, None), slice(None, -count)))]
    for index in dict.fromkeys(candidates[-1:] + candidates[:4]):  # a sum is far from the median, and a mean is near
        responses = rows[~np.isnan(rows[:, index])]
        values, others = responses[:, index], np.delete(responses, index, axis=1)
        for block in blocks:
            if name := _find_matching_summary(values, others[:, block], is_continuous and block == blocks[0]):
                raise ValueError(
                    f"references column {index} appears to be the {name} of other columns, not a participant. Drop it, "
                    f"with any other summary column. {SKIP_CHECKS_MESSAGE}"
                )


def _find_matching_summary(values: Floats, others: Floats, include_median: bool) -> str | None:
    """Return the name of the statistic of each row of `others` that `values` equal up to rounding, if there is one."""
    counts, sums = (~np.isnan(others)).sum(axis=1), np.nansum(others, axis=1)
    means = sums / np.maximum(counts, 1)
    # A participant without any noise would still differ from the others' mean by its standard error.
    standard_errors = np.sqrt(np.nansum((others - means[:, None]) ** 2, axis=1)) / np.maximum(counts, 1)
    if (is_varied := standard_errors > 1e-9 * np.abs(means)).sum() < MIN_SUMMARY_ROWS:
        return None
    summaries = {"mean": means[is_varied]}
    if values.max() > np.nanmax(others):  # a binary response often equals the sum of a few others
        summaries["sum"] = sums[is_varied]
    if include_median:
        summaries["median"] = np.nanmedian(others[is_varied], axis=1)
    for name, summary in summaries.items():
        is_equal = np.abs(values[is_varied] - summary) < SUMMARY_TOLERANCE * standard_errors[is_varied]
        if is_equal.mean() >= SUMMARY_ROW_FRACTION:
            return name
    return None


def _check_column_scales(table: Floats) -> None:
    column_indices = np.flatnonzero((table > 0).any(axis=0))
    means = np.nanmean(table[:, column_indices], axis=0)
    for column_index, ratio in zip(column_indices, means / np.median(means), strict=True):
        if not 1 / 50 < ratio < 50:
            raise ValueError(
                f"The mean of references column {column_index} is {ratio:.2g} times the median column mean: it appears "
                f"to contain IDs or labels, or to be in another unit. {SKIP_CHECKS_MESSAGE}"
            )


def _is_id_column(column: Floats) -> bool:
    return (
        len(column) >= 10
        and _is_integer_valued(column)
        and bool((np.diff(column) > 0).all() or (np.diff(np.sort(column)) == 1).all())
    )


def _find_missing_value_codes(values: Floats, counts: Any) -> list[float]:
    """Return the likely missing-value codes, given the sorted unique `values` of a table and their `counts`."""
    if len(values) < 3:
        return []
    codes = []
    # An integer outlier at either end, such as -999 among z-scores or 9 among ratings of 1 to 7.
    for end_index, remaining_values in ((0, values[1:]), (-1, values[:-1])):
        gap = np.abs(remaining_values - values[end_index]).min()
        is_all_nines = re.fullmatch(r"-?9+", f"{values[end_index]:.0f}") is not None
        is_outlier = gap > np.ptp(remaining_values) and (is_all_nines or counts[end_index] > 1)
        is_off_scale = is_all_nines and counts[end_index] > 1 and gap >= 2 * np.diff(remaining_values).max()
        if _is_integer_valued(values[end_index]) and (is_outlier or is_off_scale):
            codes.append(values[end_index])
    # A few non-positive integers, when all other values are positive.
    nonpositive = values[values <= 0]
    if 0 < len(nonpositive) <= MAX_CODE_COUNT and len(nonpositive) < len(values) and _is_integer_valued(nonpositive):
        steps = np.diff(values[len(nonpositive) - 1 :])
        is_zero_based = (
            nonpositive[-1] == 0 and len(steps) < MAX_RATING_LEVEL_COUNT and steps[0] <= 1.01 * np.median(steps)
        )
        if values[0] != -values[-1]:  # a scale that is symmetric around zero has valid negative responses
            codes += (nonpositive[:-1] if is_zero_based else nonpositive).tolist()
    # A spike in the histogram of continuous values, such as z-scores whose missing values were filled with 0.
    second_mode_index, mode_index = np.argsort(counts)[-2:]
    if len(values) >= MIN_VALUE_COUNT and counts[mode_index] >= max(10 * counts[second_mode_index], counts.sum() / 20):
        codes.append(values[mode_index])
    return codes


def _is_integer_valued(values: Any) -> bool:
    return bool(np.all(values == np.round(values)))
