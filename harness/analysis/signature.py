"""The human signature: reaction times are shorter on "same" trials, and increase with dot distance only on those."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.data.split import CONDITIONS, compute_condition_indices
from harness.scores.bootstrap import Estimate, compute_replicate_means, draw_trial_counts
from noise_normalized_spearman.bootstrap import REPLICATE_COUNT, Stream

from .selection import ComparableGroup

SAME_OBJECT_ADVANTAGE = "same-object advantage"
# Each effect's weights on the condition means, in the order of CONDITIONS.
EFFECT_WEIGHTS = {
    SAME_OBJECT_ADVANTAGE: (-0.5, -0.5, 0.5, 0.5),
    "far minus close, same": (-1, 1, 0, 0),
    "far minus close, different": (0, 0, -1, 1),
    "their difference": (-1, 1, 1, -1),
}


@dataclass(frozen=True)
class TimeScale:
    """The mean and SD of measured or predicted reaction times over all trials, for unit-independent z-scores."""

    mean: float
    sd: float

    @classmethod
    def from_times(cls, reaction_times: NDArray[np.float64]) -> "TimeScale":
        is_constant = np.nanmin(reaction_times) == np.nanmax(reaction_times)  # rounding can make its SD nonzero
        return cls(float(np.nanmean(reaction_times)), 0.0 if is_constant else float(np.nanstd(reaction_times)))

    def to_z_scores(self, reaction_times: NDArray[np.float64]) -> NDArray[np.float64]:
        return (reaction_times - self.mean) / (self.sd or np.inf)

    def format_time(self, reaction_time: float) -> str:
        """Format `reaction_time` with enough decimals to resolve two significant digits of `sd`."""
        decimal_count = max(0, 1 - math.floor(math.log10(self.sd))) if self.sd else 2
        return f"{reaction_time:z,.{decimal_count}f}"


@dataclass(frozen=True)
class Signature:
    """The condition means and effects of the participants' reaction times, or of one configuration's predictions."""

    name: str
    means: dict[str, Estimate]  # by condition; a condition with too few trials is omitted
    effects: dict[str, Estimate]  # by name; an effect that needs such a condition is omitted
    unit: str
    scale: TimeScale
    # Each of a configuration's effects minus the participants', once its predictions are scaled to ms.
    differences: dict[str, Estimate] = field(default_factory=dict)

    @classmethod
    def from_times(
        cls,
        name: str,
        trials: dict[str, NDArray[Any]],
        reaction_times: NDArray[np.float64],
        unit: str = "ms",
        condition_covariance: list[list[float]] | None = None,
    ) -> "Signature":
        """`condition_covariance` is the variance that resampling participants adds to the condition means."""
        trial_counts = _draw_counts(trials)
        condition_indices = compute_condition_indices(trials["label"], trials["distance"])
        means = np.array(
            [
                compute_replicate_means(
                    reaction_times[condition_indices == index], trial_counts[condition_indices == index]
                )
                for index in range(len(CONDITIONS))
            ]
        )
        if condition_covariance:
            rng = np.random.RandomState(Stream.PARTICIPANTS)
            means[:, 1:] += rng.multivariate_normal(
                np.zeros(len(means)), condition_covariance, REPLICATE_COUNT, "ignore"
            ).T
        has_trials = ~np.isnan(means[:, 0])
        weights_by_effect = {effect: np.array(weights) for effect, weights in EFFECT_WEIGHTS.items()}
        # The same-object advantage is averaged over the distances that have trials with both labels.
        if (has_both_labels := has_trials[:2] & has_trials[2:]).any():
            weights_by_effect[SAME_OBJECT_ADVANTAGE] = (
                np.r_[-1.0 * has_both_labels, has_both_labels] / has_both_labels.sum()
            )
        effects = {effect: weights[weights != 0] @ means[weights != 0] for effect, weights in weights_by_effect.items()}
        # `compute_condition_indices` assigns a trial without a distance to the "close" condition.
        condition_names = CONDITIONS if any(trials["distance"]) else ("same", "", "different", "")
        return cls(
            name,
            _create_estimates(dict(zip(condition_names, means, strict=True))),
            _create_estimates(effects),
            unit,
            TimeScale.from_times(reaction_times),
        )


def compute_signatures(group: ComparableGroup) -> list[Signature]:
    """Return the participants' signature, then that of each configuration's seed-averaged predictions."""
    if not (configurations := group.rt_configurations):
        return []
    results = [
        result for configuration in configurations for result in configuration.results_by_score[group.score_name]
    ]
    trials, score_name = results[0].trials, group.score_name
    covariance = next(filter(None, (result.dataset.condition_covariance for result in results)), None)
    signatures = [Signature.from_times("people", trials, trials["rt_mean_ms"], condition_covariance=covariance)]
    for configuration in configurations:
        if (predictions := configuration.compute_mean_predictions(score_name)) is not None:
            unit = configuration.get_time_unit(score_name)
            signature = Signature.from_times(configuration.label, trials, predictions, unit)
            slopes = _resample_slope(trials, predictions)
            differences = {
                name: slopes * _stack_replicates(effect) - _stack_replicates(signatures[0].effects[name])
                for name, effect in signature.effects.items()
                if name in signatures[0].effects
            }
            signatures.append(replace(signature, differences=_create_estimates(differences)))
    return signatures


def _resample_slope(trials: dict[str, NDArray[Any]], predictions: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return each sample's least-squares slope of the participants' mean times on `predictions`, but at least 0."""
    is_valid = ~np.isnan(predictions + trials["rt_mean_ms"])
    x, y = predictions[is_valid] - predictions[is_valid].mean(), trials["rt_mean_ms"][is_valid]
    x_mean, y_mean, xx_mean, xy_mean = (
        compute_replicate_means(values, _draw_counts(trials)[is_valid]) for values in (x, y, x * x, x * y)
    )
    variances = xx_mean - x_mean**2
    return np.maximum(0, (xy_mean - x_mean * y_mean) / np.where(variances > 0, variances, np.inf))


def _draw_counts(trials: dict[str, NDArray[Any]]) -> NDArray[np.float64]:
    image_ids = trials["image_id"]
    counts = draw_trial_counts(np.r_[0, np.cumsum(image_ids[1:] != image_ids[:-1])])
    return counts if (image_ids != image_ids[0]).any() else counts * np.nan  # one image cannot be resampled


def _stack_replicates(estimate: Estimate) -> NDArray[np.float64]:
    return np.r_[estimate.value, estimate.replicates]


def _create_estimates(replicates_by_name: dict[str, NDArray[np.float64]]) -> dict[str, Estimate]:
    """Return the estimates that are defined and have an interval."""
    estimates = {
        name: Estimate.from_replicates(values) for name, values in replicates_by_name.items() if np.isfinite(values[0])
    }
    return {name: estimate for name, estimate in estimates.items() if estimate.has_interval}
