"""Reaction-time alignment of a readout of the dots' neighborhoods and of the geometry of their segments."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from harness.readouts.folds import create_outer_folds
from harness.readouts.hyperparameters import ContextHyperparameters
from harness.readouts.ridge import standardize_columns
from harness.sources.reducers import FeatureMap, FeatureReducer
from harness.stored_strings import RandomStream

from . import rt_alignment
from .bootstrap import Estimate, check_fold_count
from .score import ScoreInputs, TrialPredictions

if TYPE_CHECKING:
    from torch import Tensor

COLUMN = "predicted_rt_ms_context"


def _reduce_to_neighborhood_features(feature_map: FeatureMap) -> "Tensor":
    from harness.readouts.context import compute_neighborhood_features

    return compute_neighborhood_features(feature_map.coarsened)


def _reduce_to_trial_features(feature_map: FeatureMap) -> "Tensor":
    from harness.readouts.context import compute_trial_features

    return compute_trial_features(feature_map.coarsened)


def _reduce_to_segment_features(feature_map: FeatureMap) -> "Tensor":
    from harness.readouts.segments import compute_segment_features

    return compute_segment_features(feature_map.coarsened)


NEIGHBORHOOD_FEATURES = FeatureReducer("surroundings", _reduce_to_neighborhood_features)
TRIAL_FEATURES = FeatureReducer("measures", _reduce_to_trial_features)
SEGMENT_FEATURES = FeatureReducer("segment geometry", _reduce_to_segment_features)


def predict_trials(inputs: ScoreInputs) -> TrialPredictions:
    scalar_features = (
        np.concatenate(inputs.test.get_reduced(reducer)) for reducer in (TRIAL_FEATURES, SEGMENT_FEATURES)
    )
    return predict_from_features(inputs, inputs.test.get_dot_pairs(NEIGHBORHOOD_FEATURES), *scalar_features)


def predict_from_features(
    inputs: ScoreInputs,
    neighborhood_features: NDArray[np.float32],
    trial_features: NDArray[np.float32],
    segment_features: NDArray[np.float32],
) -> TrialPredictions:
    """Add the predictions of two ridge readouts: one of the neighborhoods, and one of the segments' geometry."""
    from harness.readouts.context import gate_segment_features

    split, fold_count, hyperparameters = inputs.split, inputs.settings.folds, SCORE.hyperparameters
    check_fold_count(split, fold_count)
    held_out_masks = create_outer_folds(split.image_indices, fold_count, 1, inputs.create_rng(RandomStream.CONTEXT))
    geometry = gate_segment_features(trial_features, segment_features, split.labels, held_out_masks, hyperparameters)
    return rt_alignment.predict_with_ridge(
        split,
        (standardize_columns(neighborhood_features), hyperparameters.neighborhood_penalty),
        (geometry, hyperparameters.geometry_penalty),
    )


def compute_score(inputs: ScoreInputs) -> Estimate:
    return rt_alignment.estimate_overall_and_within(inputs.split, inputs.get_predictions(COLUMN, predict_trials))


SCORE = replace(
    rt_alignment.SCORE,
    name="rt_alignment_context",
    title="RT, context",
    description="how well the dots' surroundings and the shapes of their segments predict times, on held-out images",
    compute=compute_score,
    reducers=(NEIGHBORHOOD_FEATURES, TRIAL_FEATURES, SEGMENT_FEATURES),
    column=COLUMN,
    settings=("folds",),
    supplied_as="rt_alignment",
    hyperparameters=ContextHyperparameters(),
    chance=None,  # the readout receives the dots' distance and direction, whatever the features
    is_headline=False,
    caution=(
        'Caution: the readout of "RT, context" was selected on half of the study\'s test images, which inflates that '
        "score and its leads there. On the other half, the models that we measured were about level with the label."
    ),
)
