"""Table inputs with pandas labels, nullable dtypes, missing-value codes or non-participant columns."""

import evaluate
import numpy as np
import pandas as pd
import pytest

import noise_normalized_spearman
import object_centricity_auc
from noise_normalized_spearman import compute

RNG = np.random.default_rng(0)
PREDICTIONS = RNG.normal(size=60)
COMPLETE_RT_MS = np.exp(6.7 + 0.2 * PREDICTIONS[:, None] + 0.2 * RNG.normal(size=(60, 12))).round()
RT_MS = np.where(RNG.random(COMPLETE_RT_MS.shape) < 0.2, np.nan, COMPLETE_RT_MS)
Z_SCORES = (RT_MS - np.nanmean(RT_MS)) / np.nanstd(RT_MS)
RATINGS = np.clip((Z_SCORES * 1.5).round() + 4, 1, 7)
TABLE = pd.DataFrame(RT_MS, index=[f"t{index}" for index in range(60)], columns=[f"p{index}" for index in range(12)])
PREDICTION_SERIES = pd.Series(PREDICTIONS, TABLE.index)
EXPECTED_SCORES = compute(predictions=PREDICTIONS, references=RT_MS)
LONG_TABLE = pd.DataFrame(
    [(trial, participant, COMPLETE_RT_MS[trial, participant], 1) for trial, participant in np.ndindex(60, 12)],
    columns=["t", "participant", "rt", "ok"],
)


def shuffle_rows(table):
    return table.sample(frac=1, random_state=0)


def test_pandas_inputs_are_aligned_by_label():
    assert compute(predictions=shuffle_rows(PREDICTION_SERIES), references=TABLE) == EXPECTED_SCORES
    assert compute(predictions=shuffle_rows(pd.Series(PREDICTIONS)), references=pd.DataFrame(RT_MS)) == EXPECTED_SCORES
    assert compute(predictions=pd.Series(PREDICTIONS), references=TABLE) == EXPECTED_SCORES
    with pytest.raises(ValueError, match=r"different labels.*'t0'"):
        compute(predictions=PREDICTION_SERIES.rename({"t0": "x"}), references=TABLE)
    with pytest.raises(ValueError, match="order of images is ambiguous"):
        compute(predictions=shuffle_rows(PREDICTION_SERIES), references=TABLE, images=range(60))


def test_nullable_dtypes_and_series_of_rows_are_accepted():
    rows = [[None if np.isnan(value) else value for value in row] for row in RT_MS]
    masked_rows = [np.ma.array(np.nan_to_num(row), mask=np.isnan(row)) for row in RT_MS]
    for table in (TABLE.astype("Int64"), TABLE.astype("Float64"), pd.Series(list(RT_MS)), pd.Series(rows), masked_rows):
        assert compute(predictions=PREDICTION_SERIES.astype("Float64"), references=table) == EXPECTED_SCORES


@pytest.mark.parametrize(
    ("table", "code"),
    [(RT_MS / 1000, code) for code in (-1, -999, 0, 99)]
    + [
        (RT_MS, 0),
        (RT_MS, 99999),
        (Z_SCORES, -999),
        (Z_SCORES, 0),
        (RATINGS, -1),
        (RATINGS, 9),
        ((Z_SCORES > 0) + 0 * Z_SCORES, -9),
    ],
)
def test_missing_value_code_raises_unless_declared(table, code):
    coded_table = np.nan_to_num(table, nan=code)
    with pytest.raises(ValueError, match=f"missing={code}.*real={code}"):
        compute(predictions=PREDICTIONS, references=coded_table)
    assert compute(predictions=PREDICTIONS, references=coded_table, missing=code) == compute(
        predictions=PREDICTIONS, references=table
    )
    inputs = {"predictions": PREDICTIONS, "references": coded_table, "images": range(60)}  # codes lower the ceiling
    np.testing.assert_equal(compute(**inputs, real=code), compute(**inputs, real=True))


@pytest.mark.parametrize(
    "table",
    [
        Z_SCORES,
        np.log(RT_MS / 1000),
        RATINGS,
        RATINGS - 1,
        RATINGS - 4,
        Z_SCORES > 0,
        np.sign(Z_SCORES),
        COMPLETE_RT_MS.argsort(0).argsort(0) + 1,
    ],
)
def test_valid_response_scales_pass_validation(table):
    assert compute(predictions=PREDICTIONS, references=table) == compute(
        predictions=PREDICTIONS, references=table, real=True
    )


@pytest.mark.parametrize(
    ("predictions", "table", "message_pattern"),
    [
        (PREDICTIONS, TABLE.reset_index(names="trial_id"), "'trial_id' is not a participant"),
        (PREDICTIONS, np.c_[np.arange(60), RT_MS], "column 0 appears to contain trial IDs"),
        (PREDICTIONS, np.c_[RT_MS, RNG.integers(1e5, 6e5, 60)], "column 12 .* IDs or labels"),
        (PREDICTIONS, RT_MS / np.r_[1000, np.ones(11)], "another unit"),
        (PREDICTIONS, RT_MS.T, "transpose"),
        (PREDICTION_SERIES, LONG_TABLE, "long table"),
        (PREDICTIONS, LONG_TABLE.to_numpy(), "long table"),
        (PREDICTIONS.repeat(12), LONG_TABLE.to_numpy(), "long table"),
    ],
)
def test_invalid_table_layout_raises_specific_error(predictions, table, message_pattern):
    with pytest.raises(ValueError, match=message_pattern):
        compute(predictions=predictions, references=table)


def test_evaluate_metric_aligns_labels_within_and_across_batches():
    metric, images = evaluate.load(noise_normalized_spearman.__path__[0]), pd.Series(np.arange(60) // 4, TABLE.index)
    expected = compute(predictions=PREDICTIONS, references=RT_MS, images=images, splits=2)
    assert (
        metric.compute(predictions=shuffle_rows(PREDICTION_SERIES), references=TABLE, images=images, splits=2)
        == expected
    )
    metric.add_batch(predictions=shuffle_rows(PREDICTION_SERIES[:30]), references=TABLE[:30], images=images[:30])
    metric.add_batch(predictions=PREDICTION_SERIES[30:], references=TABLE.iloc[30:, ::-1], images=images[30:])
    assert metric.compute(splits=2) == expected


INSIDE_MASKS = np.c_[np.ones(8), np.zeros(8), RNG.random((8, 10)) < 0.4]
AFFINITIES = RNG.normal(INSIDE_MASKS)
compute_auc = object_centricity_auc.compute


def test_auc_aligns_data_frames_by_label():
    weights = pd.Series(np.arange(1, 9))
    affinities = shuffle_rows(pd.DataFrame(AFFINITIES)).iloc[:, ::-1]
    inside_masks = pd.DataFrame(INSIDE_MASKS).astype("boolean")
    expected = compute_auc(predictions=AFFINITIES, references=INSIDE_MASKS, sample_weight=weights)
    assert compute_auc(predictions=affinities, references=inside_masks, sample_weight=shuffle_rows(weights)) == expected
    assert (
        compute_auc(
            predictions=shuffle_rows(pd.Series(list(AFFINITIES))), references=inside_masks, sample_weight=weights
        )
        == expected
    )


def test_auc_counts_dropped_trials_and_ignored_cells_in_function_and_metric():
    metric, weights = evaluate.load(object_centricity_auc.__path__[0]), np.arange(1, 9)
    expected = compute_auc(predictions=AFFINITIES[:7, :-1], references=INSIDE_MASKS[:7, :-1], sample_weight=weights[:7])
    expected |= {"left_out": 1, "ignored_cells": 8}
    inside_masks, is_ignored = np.r_[INSIDE_MASKS[:7], np.zeros((1, 12))], np.broadcast_to(np.arange(12) == 11, (8, 12))
    for predictions, references in [
        (np.where(is_ignored, np.nan, AFFINITIES), inside_masks),
        (AFFINITIES, np.where(is_ignored, np.nan, inside_masks)),
        (np.ma.array(AFFINITIES, mask=is_ignored), inside_masks),
    ]:
        assert compute_auc(predictions=predictions, references=references, sample_weight=weights) == expected
        metric.add_batch(predictions=predictions[:3], references=references[:3], sample_weight=weights[:3])
        assert (
            metric.compute(predictions=predictions[3:], references=references[3:], sample_weight=weights[3:])
            == expected
        )
    metric.add_batch(predictions=predictions, references=references)
    assert metric.compute(sample_weight=weights) == expected
    metric.add(prediction=predictions[0], reference=references[0], sample_weight=2)
    with pytest.raises(ValueError, match="every batch"):
        metric.compute(predictions=predictions, references=references)
