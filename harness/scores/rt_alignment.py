"""Reaction-time alignment: its estimate from any predictions, and the score of the ridge readout of the two dots."""

from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from harness.data.split import CONDITIONS, LABELS, Split
from harness.readouts.folds import create_third_masks, stack_readout_predictions
from harness.readouts.hyperparameters import RidgeHyperparameters
from harness.readouts.ridge import predict_percentiles, standardize_columns
from harness.sources.reducers import DOT_FEATURES
from noise_normalized_spearman.core import summarize_correlation
from noise_normalized_spearman.halves import SplitHalves, average_correlations
from noise_normalized_spearman.resampling import resample_score

from . import requirements
from .bootstrap import Estimate, UndefinedScoreError, resample_readout
from .score import DetailBaseline, Score, ScoreInputs, TrialPredictions

COLUMN = "predicted_rt_ms"
MIN_IMAGE_COUNT = 3  # one for each third of the training data
# Uninformative features must give tied predictions. Their rounding errors correlate with the held-out times.
PERCENTILE_DECIMALS = 6
# A selection is a tuple of trial groups whose correlations are averaged. A group is a tuple of indices in CONDITIONS.
Selection = tuple[tuple[int, ...], ...]
ALL_TRIALS: Selection = ((0, 1, 2, 3),)
EACH_CONDITION: Selection = ((0,), (1,), (2,), (3,))
LABEL_CONDITIONS = dict(zip(LABELS, ((0, 1), (2, 3)), strict=True))


def estimate_alignment(
    split: Split,
    predictions: TrialPredictions,
    *,
    within_conditions: bool = False,
    is_raw: bool = False,
    variance_factor: float = 1,
) -> Estimate:
    """Estimate the alignment on the trials whose prediction is not NaN, with that of each label and each condition.

    `within_conditions` divides the mean correlation inside the conditions by their mean noise ceiling. `is_raw` uses
    the reaction times themselves, and not each participant's percentiles. `variance_factor` scales the variance that
    training the readout adds, relative to a linear readout.
    """
    predictions = np.atleast_2d(predictions)
    indices = tuple(np.unique(split.condition_indices[~np.isnan(predictions[0])]).tolist())

    def estimate_conditions(condition_indices: tuple[int, ...], values: TrialPredictions = predictions) -> Estimate:
        selection = tuple((index,) for index in condition_indices) if within_conditions else (condition_indices,)
        return estimate_selection(
            split, np.nan_to_num(values), selection, is_raw=is_raw, variance_factor=variance_factor
        )

    estimate, parts = estimate_conditions(indices), {}
    used_values = predictions[0, _get_halves(split, indices, is_raw).is_trial_used]
    if not np.ptp(used_values):
        raise UndefinedScoreError("the predictions are constant over the trials that have enough responses")
    details = dict(estimate.details)
    for label, label_indices in LABEL_CONDITIONS.items():
        if set(indices) - set(label_indices) and set(indices) & set(label_indices):
            with suppress(UndefinedScoreError):
                parts[label] = estimate_conditions(label_indices)
                details |= parts[label].to_details(label)
    for index in indices if split.condition_names[0] in CONDITIONS else ():
        with suppress(UndefinedScoreError):
            details |= estimate_conditions((index,)).to_details(CONDITIONS[index])
    if len(parts) == len(LABELS) and not within_conditions:
        details["label_baseline"] = estimate_conditions(indices, split.label_as_rt[None]).value
    if within_conditions:
        with suppress(UndefinedScoreError):
            details["position_baseline"] = estimate_conditions(indices, predict_from_positions(split)[:1]).value
    return replace(estimate, details=details, parts=parts)


def predict_from_positions(split: Split) -> TrialPredictions:
    """Apply the ridge readout to the dots' horizontal and vertical distances from the image's center."""
    offsets = [image.dots[image.trial_dot_indices] - np.array(image.size) / 2 for image in split.images]
    features = standardize_columns(np.abs(np.concatenate(offsets)))
    return predict_with_ridge(split, (features, SCORE.hyperparameters.penalty))


def estimate_overall_and_within(split: Split, predictions: TrialPredictions) -> Estimate:
    """Estimate the overall alignment. Add the within-condition estimate to its `details`, if that is defined."""
    overall = estimate_alignment(split, predictions)
    with suppress(UndefinedScoreError):
        within = estimate_selection(split, np.atleast_2d(predictions), EACH_CONDITION)
        return replace(overall, details=overall.details | within.to_details("within"))
    return overall


def estimate_selection(
    split: Split,
    predictions: TrialPredictions,
    selection: Selection,
    *,
    is_raw: bool = False,
    variance_factor: float = 1,
) -> Estimate:
    """Estimate the mean correlation of the groups in `selection` over their mean ceiling, omitting unusable groups."""
    group_halves, reason = [], "there are no such trials"
    for condition_indices in selection:
        try:
            group_halves.append(_get_halves(split, condition_indices, is_raw))
        except ValueError as error:
            reason = str(error)
    if not group_halves:
        raise UndefinedScoreError(reason)
    ceiling = average_correlations([halves.ceiling for halves in group_halves])
    correlation, *third_correlations = (
        average_correlations([halves.correlate(row) for halves in group_halves]) for row in predictions
    )
    if ceiling.value <= 0:
        raise UndefinedScoreError(f"the participants do not agree: the noise ceiling is {ceiling.value:.3f}")
    replicates = resample_score(correlation, ceiling, split.image_indices)
    trial_masks = np.array([halves.is_trial_used for halves in group_halves])
    if third_correlations:
        influences = np.array([third.trial_influences for third in third_correlations]) / ceiling.value
        replicates += resample_readout(predictions[1:], influences, split.image_indices, trial_masks, variance_factor)
    details = summarize_correlation(correlation.value, ceiling.value)
    details |= {"trials": int(trial_masks.sum()), "participants": group_halves[0].participant_count}
    image_indices = split.image_indices[trial_masks.any(axis=0)]
    estimate = Estimate.from_replicates(np.r_[correlation.value / ceiling.value, replicates], details, image_indices)
    if not estimate.has_interval and np.ptp(image_indices):
        raise UndefinedScoreError(
            f"the noise ceiling, {ceiling.value:.3f}, is not significantly above zero with {details['participants']} "
            f"participants and {details['trials']:,} trials"
        )
    return estimate


@lru_cache(maxsize=16)  # all models on a split share these
def _get_halves(split: Split, condition_indices: tuple[int, ...], is_raw: bool) -> SplitHalves:
    assert split.rt_ms is not None
    responses = split.rt_ms if is_raw else split.rt_percentiles
    return SplitHalves(responses, trial_mask=np.isin(split.condition_indices, condition_indices))


def predict_with_ridge(split: Split, *readouts: tuple[NDArray[np.float32], float]) -> TrialPredictions:
    """Add up the mean percentiles that each (features, penalty) predicts, and convert them to ms by a linear map."""
    if len(split.images) < MIN_IMAGE_COUNT:
        raise UndefinedScoreError(
            f"its readout needs {MIN_IMAGE_COUNT} images, and the dataset has {len(split.images)}"
        )
    third_masks = create_third_masks(split.image_indices)
    deviations = sum(
        stack_readout_predictions(
            *predict_percentiles(features, split.rt_percentiles, split.image_indices, third_masks, penalty), third_masks
        )
        for features, penalty in readouts
    )
    return np.nanmean(split.rt_mean_ms) + _compute_ms_per_percentile(split) * np.round(deviations, PERCENTILE_DECIMALS)


def _compute_ms_per_percentile(split: Split) -> float:
    """Return the least-squares slope of reaction times on their percentiles, within participants."""
    assert split.rt_ms is not None
    centered_percentiles = split.rt_percentiles - 0.5
    return float(np.nansum(centered_percentiles * split.rt_ms) / (np.nansum(centered_percentiles**2) or 1))


def predict_trials(inputs: ScoreInputs) -> TrialPredictions:
    features = standardize_columns(inputs.test.get_dot_pairs())
    return predict_with_ridge(inputs.split, (features, SCORE.hyperparameters.penalty))


def compute_score(inputs: ScoreInputs) -> Estimate:
    return estimate_alignment(inputs.split, inputs.get_predictions(COLUMN, predict_trials))


SCORE = Score(
    "rt_alignment",
    "RT alignment",
    "how well a linear readout of the two dots' features predicts people's reaction times, on held-out images",
    compute_score,
    digits=2,
    requirements=(requirements.describe_missing_reaction_times,),
    reducers=(DOT_FEATURES,),
    column=COLUMN,
    unit="ms",
    hyperparameters=RidgeHyperparameters(),
    version=2,
    chance=0,
    baseline=DetailBaseline("label_baseline", "knowing only whether the dots are on the same object"),
    ceiling_text="At 1, a model predicts one half of the participants as well as the other half do.",
)
