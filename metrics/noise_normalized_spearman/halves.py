"""Spearman correlations with random halves of the participants, and their first-order sensitivity to the data."""

from dataclasses import dataclass
from functools import reduce

import numpy as np
from numpy.typing import NDArray

from .inputs import Floats

MIN_TRIALS = 3
MIN_PARTICIPANTS = 4
SPLIT_COUNT = 20
# The first seed whose 20 splits of the two-dot data give a ceiling within 0.002 of the mean over 2,000 splits.
DEFAULT_SEED = 6


@dataclass(frozen=True)
class Correlation:
    """A mean correlation over splits. An influence is the contribution of one trial or one response to it."""

    value: float
    trial_influences: Floats  # (trials,)
    response_influences: Floats  # (trials, participants)


class _Ranks:
    """The ranks of each row of `values`, among the trials whose entry in `weights` is 1. Ties are averaged."""

    def __init__(self, values: Floats, weights: Floats) -> None:
        self._order = np.argsort(values, axis=1)
        sorted_rows = np.take_along_axis(values, self._order, axis=1)
        self._tie_bounds = [
            np.array([np.searchsorted(*rows, side) for rows in zip(sorted_rows, values, strict=True)])
            for side in ("left", "right")
        ]
        centered_ranks = self._sum_lower_minus_higher(weights) * weights
        norms = np.linalg.norm(centered_ranks, axis=1, keepdims=True)
        self.is_constant = not norms.all()
        self._norms = np.where(norms > 0, norms, np.inf)
        self.unit = centered_ranks / self._norms  # the dot product of two such rows is their correlation

    def compute_influences(self, residuals: Floats) -> Floats:
        """Return the derivative of `residuals @ self.unit` by each trial's weight, through the other trials' ranks."""
        return -self._sum_lower_minus_higher(residuals) / self._norms

    def _sum_lower_minus_higher(self, terms: Floats) -> Floats:
        """Return, for each trial, half the difference between the sums of `terms` over lower and over higher values."""
        sums = np.pad(np.take_along_axis(terms, self._order, axis=1).cumsum(axis=1), ((0, 0), (1, 0)))
        start_sums, stop_sums = (np.take_along_axis(sums, bounds, axis=1) for bounds in self._tie_bounds)
        return (start_sums + stop_sums - sums[:, -1:]) / 2


class SplitHalves:
    """The trial means of both halves in each random split of the participants.

    A split uses only the trials that have a response in both halves and are selected by `trial_mask`.
    """

    def __init__(
        self,
        references: Floats,
        split_count: int = SPLIT_COUNT,
        seed: int = DEFAULT_SEED,
        trial_mask: NDArray[np.bool_] | bool = True,
    ) -> None:
        references = references[:, ~np.isnan(references).all(axis=0)]
        self.participant_count = participant_count = references.shape[1]
        if participant_count < MIN_PARTICIPANTS:
            raise ValueError(
                f"Too few participants: {participant_count} have responses, and the split-half noise ceiling requires "
                f"at least {MIN_PARTICIPANTS}."
            )
        if split_count < 1:
            raise ValueError(f"splits must be at least 1, got {split_count}.")
        rng = np.random.RandomState(seed)  # NumPy guarantees this stream across versions
        orders = np.array([rng.permutation(participant_count) for _ in range(split_count)])
        is_in_first_half = np.argsort(orders, axis=1) < participant_count // 2
        self._memberships = np.array([is_in_first_half, ~is_in_first_half], np.float64)  # (2, splits, participants)
        self._trial_mask = np.broadcast_to(trial_mask, len(references))
        references = references[self._trial_mask] - np.nanmean(references)
        self._has_response, self._responses = ~np.isnan(references), np.nan_to_num(references)
        self._counts = self._memberships @ self._has_response.T  # (2, splits, trials)
        self._means = self._memberships @ self._responses.T / np.maximum(self._counts, 1)
        # The summation order depends on the column, so round to 12 significant digits to preserve ties.
        scale = np.abs(self._means).max(initial=0) or 1
        self._means = scale * (self._means / scale).round(12)
        self._weights: Floats = np.where(self._counts.all(axis=0), 1.0, 0.0)
        self._ranks = [_Ranks(half_means, self._weights) for half_means in self._means]
        if self._weights.sum(axis=1).min() < MIN_TRIALS or any(ranks.is_constant for ranks in self._ranks):
            raise ValueError(
                f"The noise ceiling is undefined: in some split of the participants, fewer than {MIN_TRIALS} trials "
                "have a response in both halves, or one half's trial means are constant."
            )
        self.is_trial_used: NDArray[np.bool_] = self._expand_trials(self._weights.sum(axis=0)) > 0
        self.ceiling = average_correlations([self._correlate_half(self._ranks[1 - half], half, 2) for half in (0, 1)])

    def are_constant(self, predictions: Floats) -> bool:
        """Return whether `predictions` are constant over the trials of some split."""
        return _Ranks(predictions[None, self._trial_mask], self._weights).is_constant

    def correlate(self, predictions: Floats) -> Correlation:
        """Return the mean correlation of `predictions` with each half. That of constant predictions is 0."""
        ranks = _Ranks(predictions[None, self._trial_mask], self._weights)
        return average_correlations([self._correlate_half(ranks, half) for half in (0, 1)])

    def _expand_trials(self, values: Floats) -> Floats:
        """Insert a row of zeros for each trial that `trial_mask` excludes."""
        expanded = np.zeros((len(self._trial_mask), *values.shape[1:]))
        expanded[self._trial_mask] = values
        return expanded

    def _correlate_half(self, other_ranks: _Ranks, half: int, response_factor: float = 1) -> Correlation:
        """Correlate with one half. Only its responses get an influence, which is multiplied by `response_factor`."""
        ranks = self._ranks[half]
        values = (ranks.unit * other_ranks.unit).sum(axis=1, keepdims=True)
        residuals, other_residuals = other_ranks.unit - values * ranks.unit, ranks.unit - values * other_ranks.unit
        trial_influences = (
            (residuals * ranks.unit + other_residuals * other_ranks.unit) / 2
            + ranks.compute_influences(residuals)
            + other_ranks.compute_influences(other_residuals)
        )
        return Correlation(
            float(values.mean()),
            self._expand_trials((trial_influences * self._weights).mean(axis=0)),
            self._expand_trials(response_factor * self._compute_response_influences(half, residuals, values)),
        )

    def _compute_response_influences(self, half: int, residuals: Floats, correlations: Floats) -> Floats:
        """Return how much the mean correlation falls if one response of this half is removed, minus the trial's mean.

        Removal lowers the trial's mean by (response - mean) / (count - 1), and its unit rank by a proportional `shift`.
        To second order, a split's correlation then falls by `residual * shift + correlation * shift**2 / 2`.
        """
        means, counts, weights = self._means[half], self._counts[half], self._weights
        centered_means = (means - np.average(means, axis=1, weights=weights, keepdims=True)) * weights
        slopes = (self._ranks[half].unit * centered_means).sum(axis=1) / (centered_means**2).sum(axis=1)
        steps = weights * slopes[:, None] / np.where(counts > 1, counts - 1, np.inf)
        linear, quadratic = residuals * steps, correlations * steps**2 / 2
        # A polynomial in the response, whose coefficients are averaged over the splits.
        coefficients = np.array([means * (quadratic * means - linear), linear - 2 * quadratic * means, quadratic])
        constants, factors, square_factors = coefficients.swapaxes(1, 2) @ self._memberships[half] / len(weights)
        influences = (constants + self._responses * (factors + self._responses * square_factors)) * self._has_response
        response_counts = self._has_response.sum(axis=1, keepdims=True).clip(min=1)
        return (influences - influences.sum(axis=1, keepdims=True) / response_counts) * self._has_response


def average_correlations(correlations: list[Correlation]) -> Correlation:
    weight = 1 / len(correlations)
    return Correlation(
        weight * sum(correlation.value for correlation in correlations),
        weight * reduce(np.add, (correlation.trial_influences for correlation in correlations)),
        weight * reduce(np.add, (correlation.response_influences for correlation in correlations)),
    )


def convert_to_percentiles(references: Floats) -> Floats:
    """Replace each response by its percentile, from 0 to 1, among that participant's responses. NaN stays NaN."""
    percentiles = np.full(references.shape, np.nan)
    for column, output_column in zip(references.T, percentiles.T, strict=True):
        responses = column[has_response := ~np.isnan(column)]
        lower_counts, upper_counts = (np.sort(responses).searchsorted(responses, side) for side in ("left", "right"))
        output_column[has_response] = (lower_counts + upper_counts) / (2 * len(responses))
    return percentiles
