"""The study's grouping accuracy: an MLP, trained on the training split, classifies trials as same or different."""

from harness.readouts.hyperparameters import AccuracyHyperparameters
from harness.sources.reducers import DOT_FEATURES
from harness.stored_strings import RandomStream

from .bootstrap import Estimate, UndefinedScoreError, estimate_accuracy
from .score import ACCURACY_CEILING_TEXT, Score, ScoreInputs, TrialPredictions, compute_majority_baseline

COLUMN = "same_probability"


def predict_trials(inputs: ScoreInputs) -> TrialPredictions:
    import torch

    from harness.readouts.accuracy import predict_same

    assert inputs.train is not None
    split, rng, device = inputs.train.split, inputs.create_rng(RandomStream.ACCURACY), torch.device(inputs.device)
    if len(split.images) < 2:
        raise UndefinedScoreError("one training image is too few")
    return predict_same(
        inputs.train.get_dot_pairs(),
        split.labels,
        split.image_indices,
        inputs.test.get_dot_pairs(),
        rng,
        device,
        SCORE.hyperparameters,
    )


def compute_score(inputs: ScoreInputs) -> Estimate:
    return estimate_accuracy(inputs.split, inputs.get_predictions(COLUMN, predict_trials))


SCORE = Score(
    "grouping_accuracy",
    "grouping accuracy",
    'how often the study\'s readout, trained on the training split, tells "same" from "different"',
    compute_score,
    digits=1,
    percent=True,
    needs_training_split=True,
    reducers=(DOT_FEATURES,),
    column=COLUMN,
    hyperparameters=AccuracyHyperparameters(),
    chance=0.5,
    baseline=compute_majority_baseline,
    ceiling_text=ACCURACY_CEILING_TEXT,
)
