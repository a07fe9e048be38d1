"""The study's reaction-time alignment: an MLP predicts raw mean reaction times, with folds drawn by trial."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from harness.data.split import Split
from harness.readouts.folds import add_validation_split, create_third_masks, stack_readout_predictions
from harness.readouts.hyperparameters import RtHyperparameters
from harness.stored_strings import RandomStream

from . import rt_alignment
from .bootstrap import Estimate, UndefinedScoreError, check_fold_count
from .score import NARROW_INTERVALS, DetailBaseline, ScoreInputs, TrialPredictions

COLUMN = "predicted_rt_ms_trialwise"
THIRD_ENSEMBLE_SIZE = 3  # the networks that are averaged for each third of the trials
# Training the MLPs adds this many times the variance that a linear readout adds, in simulations with a weak signal.
VARIANCE_FACTOR = 2


def predict_trials(inputs: ScoreInputs) -> TrialPredictions:
    import torch

    from harness.readouts.reaction_time import create_rt_folds, predict_rt

    split, settings, rng = inputs.split, inputs.settings, inputs.create_rng(RandomStream.RT_TRIAL_FOLDS)
    check_fold_count(split, settings.folds)
    dot_pairs, trial_indices = inputs.test.get_dot_pairs(), np.arange(len(split.labels))
    options = rng, torch.device(inputs.device), SCORE.hyperparameters
    folds = create_rt_folds(trial_indices, settings.folds, settings.ensemble, rng)
    predictions, third_predictions = predict_rt(dot_pairs, split.rt_mean_ms, folds, *options), []
    for mask in (third_masks := create_third_masks(trial_indices)):
        excluded = np.tile(~mask | np.isnan(split.rt_mean_ms), (THIRD_ENSEMBLE_SIZE, 1))
        folds = replace(add_validation_split(trial_indices, excluded, rng), held_out=np.ones_like(excluded))
        third_predictions.append(predict_rt(dot_pairs, split.rt_mean_ms, folds, *options))
    centered_predictions = np.nan_to_num(third_predictions - np.mean(third_predictions, axis=1, keepdims=True))
    return stack_readout_predictions(predictions, centered_predictions, third_masks)


def compute_score(inputs: ScoreInputs) -> Estimate:
    split, predictions = inputs.split, inputs.get_predictions(COLUMN, predict_trials)
    estimate = rt_alignment.estimate_alignment(split, predictions, is_raw=True, variance_factor=VARIANCE_FACTOR)
    if not np.isnan(predictions).any() and len(split.images) >= rt_alignment.MIN_IMAGE_COUNT:
        with suppress(UndefinedScoreError):
            baseline = rt_alignment.estimate_selection(
                split, _predict_from_image(split)[None], rt_alignment.ALL_TRIALS, is_raw=True
            )
            return replace(estimate, details=estimate.details | {"image_baseline": baseline.value})
    return estimate


def _predict_from_image(split: Split) -> NDArray[np.float64]:
    """Return the mean deviation of each trial's image from the overall mean time, without that trial. It may be 0."""
    has_response, deviations = (
        ~np.isnan(split.rt_mean_ms),
        np.nan_to_num(split.rt_mean_ms - np.nanmean(split.rt_mean_ms)),
    )
    sums, counts = (
        np.bincount(split.image_indices, values)[split.image_indices] - values for values in (deviations, has_response)
    )
    return sums / np.maximum(counts, 1)


SCORE = replace(
    rt_alignment.SCORE,
    name="rt_alignment_trialwise",
    title="RT, folds by trial",
    description="the study's RT alignment, whose folds are drawn by trial, so that an image's other trials raise it",
    compute=compute_score,
    column=COLUMN,
    supplied_as="rt_alignment",
    settings=("folds", "ensemble"),
    hyperparameters=RtHyperparameters(),
    version=1,
    revisions=(NARROW_INTERVALS,),
    chance=None,
    baseline=DetailBaseline("image_baseline", "knowing only which image a trial is on"),
)
