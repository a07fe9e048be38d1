"""The object-centricity AUC by the study's definition, so that it can be compared with the published values."""

from dataclasses import replace

from harness.sources.reducers import ROUNDED_CELL_AFFINITY

from . import object_centricity
from .score import ScoreInputs, ScoreOutput


def compute_score(inputs: ScoreInputs) -> ScoreOutput:
    anchor = inputs.settings.anchor
    affinity_maps = inputs.test.iter_affinity_maps(anchor, from_rounded_cell=True)
    estimate, _ = object_centricity.estimate_auc(inputs.split, affinity_maps, anchor, "study")
    reason = "has no mask or covers the whole image"
    return ScoreOutput(estimate, object_centricity.describe_dropped_trials(SCORE.name, inputs.split, estimate, reason))


SCORE = replace(
    object_centricity.SCORE,
    name="object_centricity_study",
    title="study's AUC",
    description="the AUC as the study computes it: each map scaled to 0..1, from the dot's rounded cell, over pixels",
    compute=compute_score,
    digits=3,
    revisions=(),
    reducers=(ROUNDED_CELL_AFFINITY,),
)
