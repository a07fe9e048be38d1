"""Reaction-time alignment of the authors' spreading-attention model. It is not fitted to human data."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from harness.readouts.hyperparameters import SpreadHyperparameters, serialize_hyperparameters
from harness.sources.reducers import FeatureMap, FeatureReducer

from . import rt_alignment
from .bootstrap import Estimate, UndefinedScoreError
from .score import ScoreInputs

if TYPE_CHECKING:
    from torch import Tensor

COLUMN = "spread_steps"
MAX_SATURATED_FRACTION = 0.85  # of the trials. The spread may rightly never arrive on the half that is "different"


def _reduce_to_step_counts(feature_map: FeatureMap) -> "Tensor":
    import torch

    from harness.readouts.spread import count_spread_steps

    feature_map = feature_map.coarsened
    cell_pairs = feature_map.grid.locate_cells(feature_map.image.dots)[feature_map.image.trial_dot_indices]
    return torch.from_numpy(count_spread_steps(feature_map.precise_unit_features, cell_pairs, SCORE.hyperparameters))


# A cache key. It contains the hyperparameters, so that changing one invalidates the cached step counts.
_CACHE_KEY = "steps of SpreadRecipe(threshold={threshold}, fall={fall}, steps={steps}, never={never})"
SPREAD_STEP_COUNTS = FeatureReducer(
    _CACHE_KEY.format_map(serialize_hyperparameters(SpreadHyperparameters())), _reduce_to_step_counts, version=2
)


def compute_score(inputs: ScoreInputs) -> Estimate:
    step_counts = inputs.get_predictions(
        COLUMN, lambda inputs: np.concatenate(inputs.test.get_reduced(SPREAD_STEP_COUNTS)).astype(np.int64)
    )
    is_unreached = step_counts == SCORE.hyperparameters.unreached_value
    for is_saturated, outcome in ((is_unreached, "never arrives"), (step_counts == 0, "arrives before its first step")):
        if is_saturated.mean() > MAX_SATURATED_FRACTION:
            raise UndefinedScoreError(
                f"the spread is saturated: it {outcome} on {is_saturated.sum():,} of {len(step_counts):,} trials"
            )
    estimate = rt_alignment.estimate_overall_and_within(inputs.split, step_counts.astype(np.float64))
    return replace(estimate, details=estimate.details | {"unreached": float(is_unreached.mean())})


SCORE = replace(
    rt_alignment.SCORE,
    name="rt_alignment_spread",
    title="RT, spread",
    description="how well the steps of attention spreading from dot to dot predict reaction times, with nothing fitted",
    compute=compute_score,
    reducers=(SPREAD_STEP_COUNTS,),
    column=COLUMN,
    unit="steps",
    supplied_as="rt_alignment",
    hyperparameters=SpreadHyperparameters(),
    is_headline=False,
)
