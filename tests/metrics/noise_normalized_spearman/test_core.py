import evaluate
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import rankdata, spearmanr

import noise_normalized_spearman
from noise_normalized_spearman import compute
from noise_normalized_spearman.halves import DEFAULT_SEED, SplitHalves


def create_example(seed, trial_count=40, participant_count=9, missing_fraction=0.35):
    """Return predictions and references, rounded so that both have ties."""
    rng = np.random.default_rng(seed)
    true_means = rng.normal(size=trial_count)
    references = (10 + 2 * true_means[:, None] + rng.normal(size=(trial_count, participant_count))).round()
    references[rng.random(references.shape) < missing_fraction] = np.nan
    return (true_means + rng.normal(size=trial_count)).round(), references


def compute_by_brute_force(predictions, references):
    rng, correlations, ceilings = np.random.RandomState(DEFAULT_SEED), [], []
    for _ in range(20):
        order = rng.permutation(references.shape[1])
        rows = []
        for prediction, responses in zip(predictions, references, strict=True):
            halves = [
                [responses[index] for index in half if not np.isnan(responses[index])]
                for half in np.split(order, [len(order) // 2])
            ]
            if all(halves):
                rows.append((prediction, *map(np.mean, halves)))
        valid_predictions, first_means, second_means = np.array(rows).T
        ceilings.append(spearmanr(first_means, second_means).statistic)
        correlations += [
            spearmanr(valid_predictions, first_means).statistic,
            spearmanr(valid_predictions, second_means).statistic,
        ]
    return np.mean(correlations), np.mean(ceilings)


@pytest.mark.parametrize(
    ("seed", "participant_count", "missing_fraction"), [(0, 9, 0.35), (1, 4, 0), (2, 12, 0.7), (3, 5, 0.5)]
)
def test_scores_match_brute_force(seed, participant_count, missing_fraction):
    predictions, references = create_example(
        seed, participant_count=participant_count, missing_fraction=missing_fraction
    )
    spearman, ceiling = compute_by_brute_force(predictions, references)
    scores = compute(predictions=predictions, references=references)
    assert scores.pop("noise_normalized_spearman_left_out", 0) >= ((~np.isnan(references)).sum(axis=1) < 2).sum()
    assert scores == pytest.approx(
        {
            "noise_normalized_spearman": spearman / ceiling,
            "spearman": spearman,
            "noise_ceiling": ceiling,
            "spearman_over_sqrt_ceiling": spearman / ceiling**0.5,
        }
    )


def test_trial_influence_is_the_effect_of_repeating_that_trial():
    predictions, references = create_example(4, trial_count=12)
    halves, copy_count = SplitHalves(references), 100
    influences = np.array([halves.correlate(predictions).trial_influences, halves.ceiling.trial_influences]).T
    for trial_index in range(3):
        more, fewer = (
            np.array(compute_by_brute_force(predictions.repeat(counts), references.repeat(counts, axis=0)))
            for counts in (copy_count + sign * (np.arange(12) == trial_index) for sign in (1, -1))
        )
        assert (more - fewer) * copy_count / 2 == pytest.approx(influences[trial_index], abs=1e-4)


def test_within_participant_equals_scoring_scipy_percentiles():
    predictions, references = create_example(6)
    percentiles = (rankdata(references, axis=0, nan_policy="omit") - 0.5) / (~np.isnan(references)).sum(axis=0)
    scores = compute(predictions=predictions, references=references, within_participant=True)
    assert scores == pytest.approx(compute(predictions=predictions, references=percentiles))
    transformed = references ** np.linspace(0.8, 1.2, 9) + 5 * np.arange(9)
    assert compute(predictions=predictions, references=transformed, within_participant=True) == scores


@pytest.mark.parametrize(("name", "summarize"), [("mean", np.nanmean), ("median", np.nanmedian), ("sum", np.nansum)])
def test_summary_column_is_rejected_by_its_content(name, summarize):
    rng = np.random.default_rng(0)
    references = np.where(rng.random((40, 12)) < 0.3, np.nan, rng.normal(rng.normal(900, 80, (40, 1)), 100, (40, 12)))
    table = np.insert(references, 5, summarize(references, axis=1).round(), axis=1)
    assert compute(predictions=np.arange(40), references=references)
    with pytest.raises(ValueError, match=f"column 5 appears to be the {name}"):
        compute(predictions=np.arange(40), references=table)


@pytest.mark.parametrize("participant_count", [8, 72])
@pytest.mark.parametrize("names", [["mean", "std"], ["sem", "min", "mean", "max"], ["sum", "mean", "median", "sem"]])
@pytest.mark.parametrize("is_first", [False, True])
def test_mean_column_is_rejected_among_other_statistics(participant_count, names, is_first):
    rng = np.random.default_rng(0)
    references = rng.normal(rng.normal(900, 80, (96, 1)), 100, (96, participant_count))
    parts = [references, pd.DataFrame(references).agg(names, axis=1).to_numpy().round(1)]
    with pytest.raises(ValueError, match=r"appears to be the (mean|median|sum) of other|times the median column mean"):
        compute(predictions=np.arange(96), references=np.hstack(parts[::-1] if is_first else parts))


def test_an_outlier_or_a_central_participant_is_not_taken_for_a_summary():
    rng = np.random.default_rng(0)
    references = rng.normal(rng.normal(900, 80, (96, 1)), 40, (96, 7)) + np.arange(7) * 150
    references[5, 3] = 60_000.5
    assert compute(predictions=np.arange(96), references=references)


@given(st.integers(0, 10_000), st.integers(4, 40))
def test_ordinary_participants_are_not_taken_for_a_summary(seed, participant_count):
    predictions, references = create_example(seed, participant_count=participant_count, missing_fraction=0.1)
    assert np.isfinite(compute(predictions=predictions, references=references)["spearman"])


@given(st.integers(0, 10_000))
def test_scores_depend_on_prediction_ranks_and_not_on_trial_order(seed):
    predictions, references = create_example(seed)
    order = np.random.default_rng(seed).permutation(len(predictions))
    expected = compute(predictions=predictions, references=references)
    assert compute(predictions=np.exp(predictions[order]), references=references[order]) == pytest.approx(expected)
    assert compute(predictions=-predictions, references=references)["spearman"] == pytest.approx(-expected["spearman"])


def test_none_tensors_masked_arrays_and_empty_columns_give_equal_scores():
    predictions, references = create_example(5)
    expected = compute(predictions=predictions, references=references)
    rows_with_none = [[None, *(None if np.isnan(value) else value for value in row)] for row in references]
    masked_table = np.ma.array(np.nan_to_num(references), mask=np.isnan(references))
    for table in (rows_with_none, masked_table, torch.tensor(references)):
        assert compute(predictions=torch.tensor(predictions, requires_grad=True), references=table) == expected


PREDICTIONS, REFERENCES = create_example(0)
UNCORRELATED_REFERENCES = np.random.default_rng(0).normal(size=(40, 4))


@pytest.mark.parametrize(
    ("predictions", "references", "message_pattern"),
    [
        (PREDICTIONS[1:], REFERENCES, "lengths differ"),
        (np.r_[np.nan, PREDICTIONS[1:]], REFERENCES, "trial 0 is not finite"),
        (np.r_[PREDICTIONS[1:], np.inf], REFERENCES, "trial 39 is not finite"),
        (np.ones(40), REFERENCES, "constant"),
        (PREDICTIONS, REFERENCES[:, :3], "Too few participants"),
        (
            PREDICTIONS,
            UNCORRELATED_REFERENCES - UNCORRELATED_REFERENCES.mean(axis=1, keepdims=True),
            "noise ceiling is .* must be positive",
        ),
        (PREDICTIONS, np.ones((40, 6)), "ceiling is undefined"),
        (PREDICTIONS, np.nan_to_num(REFERENCES, nan=-1), "-1 for a missing response"),
        ([1, 2, 3], [[1, 2, 3, 4], [1, 2], [1, 2, 3, 4]], "equal length"),
        (PREDICTIONS, PREDICTIONS, "shape"),
    ],
)
def test_invalid_input_raises_specific_error(predictions, references, message_pattern):
    with pytest.raises(ValueError, match=message_pattern):
        compute(predictions=predictions, references=references)


def test_evaluate_metric_matches_compute_in_float64():
    metric = evaluate.load(noise_normalized_spearman.__path__[0])
    predictions = 1 + 1e-10 * PREDICTIONS  # constant in float32
    expected = compute(predictions=predictions, references=REFERENCES, splits=7)
    assert metric.compute(predictions=predictions, references=REFERENCES, splits=7) == expected
    metric.add(prediction=predictions[0], reference=REFERENCES[0])
    metric.add_batch(predictions=predictions[1:], references=REFERENCES[1:])
    assert metric.compute(splits=7) == expected
    with pytest.raises(ValueError, match="not finite"):
        metric.compute(predictions=[None, *predictions[1:]], references=REFERENCES)
