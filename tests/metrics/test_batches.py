"""The metrics as `evaluate` modules: combined, in batches, after an error, and in two processes."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import evaluate
import numpy as np
import pandas as pd
import pytest
import torch
from huggingface_hub import SpaceCard

import noise_normalized_spearman as spearman
import object_centricity_auc as auc

RNG = np.random.RandomState(0)
TRIAL_MEANS = RNG.normal(800, 90, 60)
TIMES = np.where(RNG.rand(60, 16) < 0.2, np.nan, TRIAL_MEANS[:, None] + RNG.normal(0, 120, (60, 16)))
PREDICTIONS = TRIAL_MEANS + RNG.normal(0, 60, 60)
INSIDE = RNG.rand(60, 6, 7) > 0.6
INPUTS = {spearman: (PREDICTIONS, TIMES), auc: (0.5 * INSIDE + RNG.rand(60, 6, 7), INSIDE)}
IMAGES = np.arange(60) // 4
MASKS = np.zeros((6, 64, 96), int)
MASKS[:, :32, :48], MASKS[:, 32:, 48:] = 1, 2
FEATURES = np.eye(3)[MASKS[:, ::16, ::16]] + RNG.normal(0, 0.5, (6, 4, 6, 3))
ANCHORS = [[(20, 10), (70, 40)]] * 6


def load_metric(module, **options):
    return evaluate.load(module.__path__[0], **options)


@pytest.mark.parametrize("module", INPUTS)
def test_combine_accepts_batches_single_entries_and_empty_batches(module):
    predictions, references = INPUTS[module]
    combined = evaluate.combine([load_metric(module)])
    combined.add_batch(predictions[:30], references[:30])
    combined.add_batch([], [])
    for prediction, reference in zip(predictions[30:], references[30:], strict=True):
        combined.add(prediction, reference)
    assert combined.compute(images=IMAGES) == module.compute(
        predictions=predictions, references=references, images=IMAGES
    )
    with pytest.raises(ValueError, match="no trials to score"):
        combined.compute()


def test_output_keys_do_not_collide():
    times, inside = TIMES.copy(), INSIDE.copy()
    times[0], inside[0] = np.nan, False
    spearman_scores = spearman.compute(predictions=PREDICTIONS, references=times, images=IMAGES)
    auc_scores = auc.compute(predictions=INPUTS[auc][0], references=inside, images=IMAGES)
    assert spearman_scores.keys().isdisjoint(auc_scores)
    assert {"auc_low", "noise_normalized_spearman_low"} < {*spearman_scores, *auc_scores}


@pytest.mark.parametrize("retry", ["with the batch", "without it", "with other data"])
def test_batches_survive_a_failed_compute(retry):
    metric, times = load_metric(spearman), np.nan_to_num(TIMES, nan=-1)
    metric.add_batch(predictions=PREDICTIONS[:40], references=times[:40])
    final_batch = {"predictions": PREDICTIONS[40:], "references": times[40:]}
    with pytest.raises(ValueError, match="missing=-1"):
        metric.compute(**final_batch)
    if retry == "with other data":
        with pytest.raises(ValueError, match="60 entries were discarded"):
            metric.compute(predictions=PREDICTIONS, references=TIMES)
        scores = metric.compute(predictions=PREDICTIONS, references=TIMES)
    else:
        scores = metric.compute(**final_batch if retry == "with the batch" else {}, missing=-1)
    assert scores == spearman.compute(predictions=PREDICTIONS, references=TIMES)


@pytest.mark.parametrize("second_count", [30, 0])
def test_two_processes_match_participants_by_label(second_count, tmp_path):
    table, split_index = pd.DataFrame(TIMES).add_prefix("p"), 60 - second_count
    batches = [
        {"predictions": PREDICTIONS[:split_index], "references": table.iloc[:split_index]},
        {"predictions": PREDICTIONS[split_index:], "references": table.iloc[split_index:, ::-1]},
    ]
    metrics = [load_metric(spearman, num_process=2, process_id=rank, cache_dir=str(tmp_path)) for rank in (0, 1)]
    with ThreadPoolExecutor(2) as pool:  # the ranks communicate through files, so threads behave as processes do
        scores = list(pool.map(lambda metric, batch: metric.compute(**batch), metrics, batches))
    assert scores == [spearman.compute(predictions=PREDICTIONS, references=TIMES), None]


@pytest.mark.parametrize("variant", ["pooled", "study", "matched"])
def test_feature_maps_accumulate_as_from_features_takes_them(variant):
    metric, expected = load_metric(auc), auc.from_features(FEATURES, MASKS, ANCHORS, stride=16, variant=variant)
    metric.add_batch(features=torch.tensor(FEATURES[:3]), masks=MASKS[:3], anchors=ANCHORS[:3], stride=16)
    metric.add(features=FEATURES[3], masks=MASKS[3], anchors=ANCHORS[3], stride=16)
    assert (
        metric.compute(features=FEATURES[4:], masks=MASKS[4:], anchors=ANCHORS[4:], stride=16, variant=variant)
        == expected
    )

    combined = evaluate.combine([metric])
    combined.add_batch(torch.tensor(FEATURES[:3]), torch.tensor(MASKS[:3]))
    combined.add_batch(FEATURES[3:], MASKS[3:])
    with pytest.raises(ValueError, match="pass stride="):
        combined.compute()
    assert combined.compute(stride=16, variant=variant) == auc.from_features(
        FEATURES, MASKS, stride=16, variant=variant
    )


def test_anchor_cell_in_affinity_maps_raises_unless_it_is_declared():
    features = RNG.normal(size=(60, 42, 8)).astype(np.float32)
    features /= np.linalg.norm(features, axis=2, keepdims=True)
    affinities, inside = (
        np.einsum("tcd,td->tc", features, features[:, 0]),
        INSIDE.reshape(60, 42) | (np.arange(42) == 0),
    )
    with pytest.raises(ValueError, match="anchor_cell='drop'"):
        auc.compute(predictions=affinities, references=inside)
    expected = auc.compute(predictions=affinities[:, 1:], references=inside[:, 1:])
    assert auc.compute(predictions=affinities, references=inside, anchor_cell="drop") == expected
    assert auc.compute(predictions=affinities, references=inside, anchor_cell="keep")["auc"] > expected["auc"]


def test_ceiling_of_noise_raises():
    error_count = 0
    for seed in range(100):
        rng = np.random.RandomState(seed)
        try:
            spearman.compute(predictions=rng.rand(96), references=rng.normal(800, 100, (96, 8)))
        except ValueError as error:
            error_count += "noise ceiling" in str(error)
    assert error_count >= 90


@pytest.mark.parametrize(
    ("modify_table", "message"),
    [
        (lambda table: pd.concat([table, table.add_prefix("copy")], axis=1), "duplicates"),
        (lambda table: table.assign(copy=table[3].round()), "duplicates"),
        (lambda table: table.T.fillna(table.mean(axis=1)).T, "trial's mean"),
        (lambda table: table.T.fillna(table.mean(axis=1)).T.round(), "trial's mean"),
        (lambda table: table.T.fillna(table.median(axis=1)).T, "trial's median"),
        (lambda table: table.fillna(table.mean()), "participant's mean"),
    ],
)
def test_duplicated_or_imputed_responses_raise(modify_table, message):
    with pytest.raises(ValueError, match=message):
        spearman.compute(predictions=PREDICTIONS, references=modify_table(pd.DataFrame(TIMES)))


@pytest.mark.parametrize("step", [0.001, 1, 16.7, 50])
@pytest.mark.parametrize("participant_count", [4, 5, 9, 72])
def test_quantized_responses_are_not_taken_for_imputed_ones(step, participant_count):
    times = TRIAL_MEANS.repeat(4)[:, None] + np.random.RandomState(1).lognormal(4.5, 0.5, (240, participant_count))
    assert (
        spearman.compute(predictions=TRIAL_MEANS.repeat(4), references=(times / step).round() * step)["spearman"] > 0.7
    )


@pytest.mark.parametrize("module", INPUTS)
def test_directory_has_the_files_of_a_space(module):
    directory = Path(module.__path__[0])
    card = SpaceCard.load(directory / "README.md").data
    assert card.sdk == "gradio" and (directory / card.app_file).is_file()
    assert "evaluate" in (directory / "requirements.txt").read_text()
    assert evaluate.load(str(directory / f"{card.title}.py")).name == module.__name__
