"""Pinned scores on fixed features. A change to one of these values must increment that score's version."""

import io

import numpy as np
import pytest
import torch
from PIL import Image

import harness
from dataset_builder.images import encode_mask
from dataset_builder.storage.directory import write_dataset
from dataset_builder.trials import Scene, SplitSource, Trial

# value, low, high
PINNED_SCORES = {
    "object_centricity_study": (0.841335, 0.77453, 0.9048),
    "rt_alignment_trialwise": (0.976635, 0.924915, 1.027855),
    "object_centricity_matched": (0.82559, 0.754064, 0.898604),
    "grouping_accuracy_cv": (0.7625, 0.685533, 0.841974),
    "rt_alignment_within": (1.049994, 1.002765, 1.097624),
    "object_centricity": (0.820543, 0.754093, 0.887445),
    "rt_alignment": (0.993057, 0.947114, 1.040878),
    "rt_alignment_spread": (0.141579, -0.060168, 0.344482),
    "rt_alignment_context": (0.655992, 0.463646, 0.839269),
    "grouping_accuracy": (0.71875, 0.64375, 0.79375),
}
# mean, SD, first trial
PINNED_PREDICTIONS = {
    "same_probability_cv": (0.5384, 0.3162, 0.9285),
    "predicted_rt_ms": (883.5418, 53.3475, 832.0641),
    "predicted_rt_ms_trialwise": (883.6376, 42.0153, 846.6118),
    "same_probability": (0.5608, 0.2821, 0.6822),
    "predicted_rt_ms_context": (883.7093, 43.303, 813.0755),
    "spread_steps": (7.7687, 8.5814, 0.0),
}


def create_scene(image_id, has_responses):
    """Create a PNG of two noisy objects on 9 × 12 cells. RandomState's stream is stable across NumPy versions."""
    rng = np.random.RandomState(image_id)
    cell_mask = np.arange(12) < rng.randint(5, 8) + np.zeros((9, 1))
    colors = np.where(cell_mask[..., None], *rng.uniform(60, 200, (2, 3))) + rng.normal(0, 25, (9, 12, 3))
    buffer, mask = io.BytesIO(), cell_mask.repeat(16, 0).repeat(16, 1)
    Image.fromarray(colors.clip(0, 255).astype(np.uint8).repeat(16, 0).repeat(16, 1)).save(buffer, "PNG")
    trials = []
    for label, distance, col, row in ((1, "close", 2, 4), (0, "close", 7, 4), (1, "far", 0, 0), (0, "far", 11, 8)):
        mean_rt_ms = 900 - 60 * label + (40 * label if distance == "far" else 0) + colors[row, col, 0] - colors[4, 4, 1]
        rts_ms = [None if rng.rand() < 0.2 else float(round(rng.normal(mean_rt_ms, 70))) for _ in range(16)]
        dots = (72, 72), (16 * col + 8, 16 * row + 8)
        trials.append(Trial(*dots, bool(label), distance, 0, 1, rt_ms=tuple(rts_ms) if has_responses else None))
    return Scene(image_id, "", buffer.getvalue(), (192, 144), trials, {0: encode_mask(mask), 1: encode_mask(~mask)})


def compute_features(pixels):
    weights = torch.from_numpy(np.random.RandomState(0).normal(size=(16, 3, 1, 1))).float()
    return torch.nn.functional.conv2d(torch.nn.functional.avg_pool2d(pixels, 16), weights).tanh()


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    directory = tmp_path_factory.mktemp("fixed") / "dataset"
    test = SplitSource("demo", "fixed", lambda: (create_scene(image_id, True) for image_id in range(40)))
    train = SplitSource("demo", "fixed", lambda: (create_scene(image_id, False) for image_id in range(100, 160)))
    write_dataset(directory, {"test": test, "train": train})
    return harness.evaluate(compute_features, dataset=directory, out=None)


@pytest.mark.parametrize("name", PINNED_SCORES)
def test_score_matches_pinned_estimate(result, name):
    estimate = result.scores[name]
    # Processors round differently, which may swap two ranks or move one trial across the threshold.
    tolerance = 1e-4 if name.startswith("object_centricity") else 0.007 if "accuracy" in name else 0.002
    assert (estimate.value, estimate.low, estimate.high) == pytest.approx(PINNED_SCORES[name], abs=tolerance)


@pytest.mark.parametrize("column", PINNED_PREDICTIONS)
def test_predictions_match_pinned_statistics(result, column):
    values = result.trials[column]
    assert (values.mean(), values.std(), values[0]) == pytest.approx(PINNED_PREDICTIONS[column], rel=2e-4, abs=5e-3)
