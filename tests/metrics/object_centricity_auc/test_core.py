import evaluate
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

import object_centricity_auc
from object_centricity_auc import compute


def create_example(seed, trial_count=6, max_cell_count=30, digit_count=1):
    """Return affinities with ties and inside masks, for trials of different lengths."""
    rng = np.random.default_rng(seed)
    inside_masks = [np.r_[True, False, rng.random(rng.integers(max_cell_count)) < 0.3] for _ in range(trial_count)]
    return [(rng.normal(rng.normal(), 1, len(mask)) + mask).round(digit_count) for mask in inside_masks], inside_masks


def compute_by_brute_force(affinities, inside_masks):
    curve = [(0, 0)]
    for threshold in np.unique(np.concatenate(affinities))[::-1]:
        rates = [
            ((values[~mask] >= threshold).mean(), (values[mask] >= threshold).mean())
            for values, mask in zip(affinities, inside_masks, strict=True)
        ]
        curve.append(np.mean(rates, axis=0))
    fpr, tpr = np.array(curve).T
    return np.trapezoid(tpr, fpr)


@given(st.integers(0, 10_000))
def test_auc_matches_brute_force(seed):
    affinities, inside_masks = create_example(seed)
    assert compute(predictions=affinities, references=inside_masks)["auc"] == pytest.approx(
        compute_by_brute_force(affinities, inside_masks)
    )


@pytest.mark.parametrize("digit_count", [0, 2, 12])
def test_auc_matches_scikit_learn_across_many_sort_buckets(digit_count):
    affinities, inside_masks = create_example(1, trial_count=200, max_cell_count=4000, digit_count=digit_count)
    weights = np.concatenate([np.where(mask, 1 / mask.sum(), 1 / (~mask).sum()) for mask in inside_masks])
    expected = roc_auc_score(np.concatenate(inside_masks), np.concatenate(affinities), sample_weight=weights)
    assert compute(predictions=affinities, references=inside_masks)["auc"] == pytest.approx(expected, abs=1e-9)


def test_sample_weight_equals_repeating_trials():
    affinities, inside_masks = create_example(2, trial_count=2)
    weighted_auc = compute(predictions=affinities, references=inside_masks, sample_weight=[3, 1])["auc"]
    assert weighted_auc == pytest.approx(
        compute_by_brute_force(affinities[:1] * 2 + affinities, inside_masks[:1] * 2 + inside_masks)
    )


@pytest.mark.parametrize(
    ("affinities", "inside_masks", "message_pattern"),
    [
        ([[1, 2]], [[0, 1], [0, 1]], "lengths differ"),
        ([[1, 2, 3]], [[0, 1]], "same shape"),
        ([np.eye(2, 3)], [np.eye(3, 2)], "same shape"),
        ([0.1, 0.9], [0, 1], "same shape"),
        ([[1, 2], [np.inf, 2]], [[0, 1], [0, 1]], "Trial 1 .* not finite"),
        ([[1, 1]], [[0, 1]], "constant"),
        ([[1, 2, 3]], [[0, 0.2, 1]], "other than 0 and 1"),
        ([[1, 2, 3]], [[0, 255, 1]], "other than 0 and 1"),
        ([[1, 2]], [[1, 1]], "one outside"),
        ([], [], "no trials"),
    ],
)
def test_invalid_input_raises_specific_error_in_function_and_metric(metric, affinities, inside_masks, message_pattern):
    for compute_scores in (compute, metric.compute):
        with pytest.raises(ValueError, match=message_pattern):
            compute_scores(predictions=affinities, references=inside_masks)


@pytest.fixture(scope="module")
def metric():
    return evaluate.load(object_centricity_auc.__path__[0])


def test_evaluate_metric_accepts_2d_tensors_in_float64(metric):
    affinities = 1 + 1e-10 * torch.rand(5, 4, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    inside_masks = torch.arange(24).reshape(4, 6).expand(5, -1, -1) < 9
    metric.add(prediction=affinities[0], reference=inside_masks[0])
    metric.add_batch(predictions=affinities[1:], references=inside_masks[1:])
    assert metric.compute()["auc"] == pytest.approx(
        compute_by_brute_force(affinities.flatten(1).numpy(), inside_masks.flatten(1).numpy())
    )
