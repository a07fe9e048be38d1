"""The rank correlation, across models, between the object-centricity AUC and a reaction-time score."""

from dataclasses import dataclass

import numpy as np

from .selection import ComparableGroup, Configuration

AUC = "object_centricity"
MIN_MODEL_COUNT = 3
PERMUTATION_COUNT = 400_000  # more than 9!, so the p-value is exact for up to nine models
SELECTION_RULE = (
    "A model counts once, and so does a training run, by its last step. It counts by its reading that is nearest to "
    "the defaults, and then by its deepest layer. Its seeds are averaged, and reference rows stay out."
)


@dataclass(frozen=True)
class ScoreCorrelation:
    group: ComparableGroup
    configurations: list[Configuration]  # one for each model or training run
    excluded: list[Configuration]  # the group's other scored configurations, except baselines
    spearman_r: float
    p_value: float


def compute_score_correlation(group: ComparableGroup) -> ScoreCorrelation | None:
    """Correlate AUC with the group's score. Return None for fewer than three models, or if either score is constant."""
    candidates = [candidate for candidate in group.scored_configurations if not candidate.model.is_baseline]
    selected: list[Configuration] = []
    seen_identifiers: set[object] = set()  # model identities, run names and run IDs
    for candidate in sorted(
        (candidate for candidate in candidates if AUC in candidate.results_by_score), key=_get_preference_key
    ):
        identifiers = {
            candidate.key.model_identity,
            *filter(None, [candidate.key.training_run, candidate.model.training_run_id]),
        }
        if seen_identifiers.isdisjoint(identifiers):
            selected.append(candidate)
        seen_identifiers |= identifiers
    configurations = sorted(selected, key=lambda configuration: configuration.label)
    correlation = compute_rank_correlation(
        *([configuration.scores[name].value for configuration in configurations] for name in (AUC, group.score_name))
    )
    if correlation is None:
        return None
    excluded = sorted(set(candidates) - set(configurations), key=lambda configuration: configuration.label)
    return ScoreCorrelation(group, configurations, excluded, *correlation)


def compute_rank_correlation(x_values: list[float], y_values: list[float]) -> tuple[float, float] | None:
    """Return Spearman's r and its two-sided permutation p, or None for fewer than three pairs or constant values."""
    from scipy import stats

    x, y = stats.rankdata(x_values), stats.rankdata(y_values)
    if len(x) < MIN_MODEL_COUNT or not (np.ptp(x) and np.ptp(y)):
        return None
    # Centered ranks are multiples of 0.5, so their dot product is exact and orders the permutations as r does.
    x, y = x - x.mean(), y - y.mean()
    test_result = stats.permutation_test(
        (y,), lambda y, axis: y @ x, permutation_type="pairings", n_resamples=PERMUTATION_COUNT, batch=5000, rng=0
    )
    return float(test_result.statistic / np.sqrt((x @ x) * (y @ y))), float(test_result.pvalue)


def _get_preference_key(configuration: Configuration) -> tuple[object, ...]:
    """Return a sort key that prefers the last step, the fewest deviations, the deepest layer, then the tokens tap."""
    settings = configuration.first_result.settings
    depth = np.inf if settings.layer is None else settings.layer
    return (
        -(configuration.model.step or 0),
        len(configuration.list_deviations([AUC])),
        -depth,
        settings.tap != "tokens",
        configuration.label,
    )
