"""Error consistency: Cohen's kappa on whether each trial was answered correctly."""

import numpy as np
from numpy.typing import NDArray

from harness.scores.bootstrap import Estimate
from noise_normalized_spearman.bootstrap import draw_image_counts
from noise_normalized_spearman.resampling import sum_by_image

Floats = NDArray[np.float64]

MIN_SHARED_TRIAL_COUNT = 20
MAX_PAIR_COUNT = 1000  # a fixed sample of the pairs of participants keeps the time linear in their number


def estimate_mean_kappa(first: Floats, second: Floats, image_indices: NDArray[np.intp]) -> Estimate | None:
    """Average kappa over the column pairs of `first` and `second`, which are (trials, pairs) and NaN without an answer.

    Return None if no pair has enough shared trials and a defined kappa.
    """
    is_shared = ~np.isnan(first + second)
    is_used = is_shared.sum(axis=0) >= MIN_SHARED_TRIAL_COUNT
    counts = draw_image_counts(int(image_indices.max()) + 1)
    total, first_sum, second_sum, both_sum = (
        sum_by_image(np.where(is_shared, values, 0.0)[:, is_used], image_indices).T @ counts
        for values in (1, first, second, first * second)
    )
    with np.errstate(invalid="ignore", divide="ignore"):
        expected_both = first_sum * second_sum / total
        kappas = 2 * (both_sum - expected_both) / (first_sum + second_sum - 2 * expected_both)
        means = np.nan_to_num(kappas).sum(axis=0) / np.isfinite(kappas).sum(axis=0)
    return Estimate.from_replicates(means, image_indices=image_indices) if np.isfinite(means[0]) else None


def estimate_participant_kappa(correct: Floats, image_indices: NDArray[np.intp]) -> Estimate | None:
    """Average kappa over the pairs of participants who answered the same trials."""
    has_answer = (~np.isnan(correct)).astype(np.float32)
    pairs = np.argwhere(np.triu(has_answer.T @ has_answer >= MIN_SHARED_TRIAL_COUNT, 1))
    first, second = np.random.default_rng(0).permutation(pairs)[:MAX_PAIR_COUNT].T
    return estimate_mean_kappa(correct[:, first], correct[:, second], image_indices)
