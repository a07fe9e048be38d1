"""Inputs that gave a plausible but wrong score, interval or verdict."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import harness
import noise_normalized_spearman
import object_centricity_auc
from dataset_builder.demo import generate_scenes
from dataset_builder.images import decode_image
from dataset_builder.storage.directory import write_dataset
from dataset_builder.trials import SplitSource
from harness.data.split import Dataset, decode_mask
from harness.scores import rt_alignment_spread
from tests.support.models import PatchEmbedder

MATCHED, WITHIN, TRIALWISE = "object_centricity_matched", "rt_alignment_within", "rt_alignment_trialwise"
CONTROLLED = [MATCHED, "grouping_accuracy_cv", WITHIN]


@pytest.fixture(scope="module")
def scenes():
    return list(generate_scenes(range(24), 1))


@pytest.fixture
def write_experiment(scenes):
    def write(rt_ms):
        rows = iter(np.where(np.isnan(rt_ms), None, rt_ms).tolist())
        timed_scenes = [
            replace(scene, trials=[replace(trial, rt_ms=tuple(next(rows))) for trial in scene.trials])
            for scene in scenes
        ]
        write_dataset(Path("data"), {"test": SplitSource("demo", "simulated", lambda: iter(timed_scenes))})
        return Dataset.from_directory(Path("data"))

    return write


def simulate_times(participant_count=24, noise_sd=60, seed=0):
    """Return each trial's true mean, and responses of participants who differ widely in their mean time."""
    rng = np.random.default_rng(seed)
    true_means = rng.normal(900, 60, 96)
    noise = rng.normal(0, noise_sd, (96, participant_count)) + rng.uniform(0, 500, participant_count)
    return true_means, true_means[:, None] + noise


def score_times(dataset, times, **options):
    table = pd.DataFrame({"trial_id": dataset.test.read_column("trial_id"), "time": times})
    return harness.score(table, dataset=dataset, **options)


def test_knowing_who_responded_wins_only_the_studys_score(write_experiment):
    _, rt_ms = simulate_times()
    has_response = np.random.default_rng(0).random(rt_ms.shape) < 0.3
    dataset = write_experiment(np.where(has_response, rt_ms, np.nan))
    scores = score_times(dataset, has_response @ rt_ms.mean(axis=0) / has_response.sum(axis=1)).scores
    assert scores[TRIALWISE].low > 0 and not scores["rt_alignment"].excludes_zero and not scores[WITHIN].excludes_zero


def test_scores_equal_the_metric_with_and_without_percentiles(write_experiment):
    true_means, rt_ms = simulate_times()
    scores = score_times(write_experiment(rt_ms), true_means).scores
    for name, within_participant in (("rt_alignment", True), (TRIALWISE, False)):
        expected = noise_normalized_spearman.compute(
            predictions=true_means, references=rt_ms, images=np.arange(96) // 4, within_participant=within_participant
        )
        assert scores[name].to_list() == pytest.approx(
            [expected[f"noise_normalized_spearman{suffix}"] for suffix in ("", "_low", "_high")]
        )


def test_controlled_set_has_three_scores_and_the_matched_auc_equals_the_metric(dataset):
    result = harness.evaluate(PatchEmbedder(), dataset=dataset, scores="controlled")
    split, backbone = Dataset.from_directory(dataset).test, harness.load_backbone(PatchEmbedder())
    expected = object_centricity_auc.from_features(
        (backbone.features(decode_image(image_bytes)) for image_bytes in split.iter_image_bytes(split.images)),
        [decode_mask(split.masks[image.trial_start][0]) for image in split.images],
        [image.dots[0] for image in split.images],
        stride=16,
        variant="matched",
    )
    estimate = result.scores[MATCHED]
    assert list(result.scores) == CONTROLLED and "against the second object" in str(result)
    assert estimate.to_list() == pytest.approx([expected[key] for key in ("auc", "auc_low", "auc_high")], abs=1e-3)
    assert estimate.details["second_object_low"] < estimate.details["second_object"] != estimate.value


def test_studys_score_shows_what_the_image_alone_gives(write_experiment):
    _, rt_ms = simulate_times()
    dataset = write_experiment(rt_ms + np.random.default_rng(0).normal(0, 200, 24).repeat(4)[:, None])
    result = harness.evaluate(PatchEmbedder(), dataset=dataset, scores=TRIALWISE, folds=3, ensemble=1)
    assert result.scores[TRIALWISE].details["image_baseline"] > 0.8 and "image alone" in str(result)
    page = harness.report("results").read_text("utf-8")
    assert "knowing only which image" in page and "Chance is 0" not in page


def test_opposite_alignments_on_the_two_labels_can_be_read(write_experiment):
    true_means, rt_ms = simulate_times()
    dataset = write_experiment(rt_ms)
    result = score_times(dataset, np.where(dataset.test.labels, true_means, -true_means))
    details = harness.load_result(result.directory).scores[WITHIN].details
    assert abs(result.scores[WITHIN].value) < 0.1 and "different-far -" in str(result)
    assert min(details[name] for name in ("same", "same-close", "same-far")) > 0.9
    assert max(details[name] for name in ("different", "different-close", "different-far")) < -0.9


def test_model_of_one_label_is_scored_and_paired_on_its_trials(write_experiment):
    true_means, rt_ms = simulate_times()
    dataset, name = write_experiment(rt_ms), "rt_alignment"
    is_same = dataset.test.labels == 1
    score_times(dataset, true_means, name="both labels")
    harness.evaluate(PatchEmbedder(), dataset=dataset, scores=["AUC", name], name="backbone")
    result = score_times(dataset, np.where(is_same, true_means, np.nan), name="one label")
    table = pd.DataFrame({"trial_id": np.flatnonzero(is_same), "time": true_means[is_same]})
    assert harness.score(table, dataset=dataset, out=None).scores == result.scores
    assert "only same-object trials" in result.departures() and "on 48 trials" in str(result)

    full_ranking, label_ranking = harness.compare("results", score=name).rankings
    assert [configuration.model.name for configuration in full_ranking.ranked] == ["both labels", "backbone"]
    first, second, last = label_ranking.ranked
    assert label_ranking.compute_difference(first, second).to_list() == pytest.approx([0, 0, 0], abs=1e-9)
    assert last.model.name == "backbone" and label_ranking.compute_difference(first, last).excludes_zero
    assert "only same-object trials" in harness.report("results").read_text("utf-8")
    with pytest.raises(harness.HarnessError, match="missing for 1 trial"):
        harness.score(table[1:], dataset=dataset)


def test_models_of_different_labels_are_ranked_apart(write_experiment):
    true_means, rt_ms = simulate_times()
    dataset = write_experiment(rt_ms)
    score_times(dataset, true_means, name="both")
    for label, name in enumerate(["different", "same"]):
        result = score_times(dataset, np.where(dataset.test.labels == label, true_means, np.nan), name=name)
    assert "different" not in result.scores["rt_alignment"].details
    comparison = harness.compare("results", score="rt_alignment")
    ranked_names = [sorted(row.model.name for row in ranking.ranked) for ranking in comparison.rankings]
    assert sorted(ranked_names) == [["both"], ["both", "different"], ["both", "same"]]
    assert "uses 48 of the trials" in comparison.render("markdown") and "as few as" not in comparison.render("markdown")


def test_within_conditions_shows_what_position_alone_gives(write_experiment, scenes):
    true_means, rt_ms = simulate_times()
    write_dataset(Path("layout"), {"test": SplitSource("demo", "positions", lambda: iter(scenes))})
    images = Dataset.from_directory(Path("layout")).test.images
    heights = np.concatenate(
        [abs(image.dots[image.trial_dot_indices[:, 1], 1] - image.size[1] / 2) for image in images]
    )
    result = score_times(write_experiment(rt_ms + 300 * heights[:, None] / heights.std()), true_means)
    assert result.scores[WITHIN].details["position_baseline"] > 0.8 and "position alone" in str(result)


def test_other_sample_size_shows_the_figure_that_compares(write_experiment):
    true_means, rt_ms = simulate_times(16)
    result = score_times(write_experiment(rt_ms), true_means)
    [table] = harness.compare(result, score=WITHIN).create_tables()
    expected = result.scores[WITHIN].details["spearman_over_sqrt_ceiling"]
    assert table.rows[0][table.header.index("Spearman / sqrt(ceiling)")].value == expected
    assert f"Spearman/sqrt(ceiling) {expected:.2f}" in str(result) and "these have 16" in table.to_format()


def test_one_image_gives_values_without_intervals(scenes):
    write_dataset(Path("data"), {"test": SplitSource("demo", "one image", lambda: iter(scenes[:1]))})
    results = [harness.evaluate(PatchEmbedder(seed), dataset="data", name=str(seed)) for seed in range(2)]
    for result in (results[0], harness.load_result(results[0].directory)):
        assert len(result.scores) == 3 and not any(estimate.has_interval for estimate in result.scores.values())
    assert json.loads(json.dumps(results[0].to_dict(), allow_nan=False))["scores"][MATCHED]["low"] is None
    comparison = harness.compare("results", pairs=True)
    assert not comparison.rankings[0].significance_matrix.any()
    assert "nan" not in f"{results[0]}{comparison}{comparison.render('csv')}{harness.model_index(results[0])}"
    assert "not tested" in comparison.render("markdown") and harness.report("results").exists()


def test_one_image_gives_no_signature(scenes):
    rt_ms = simulate_times()[1][:4] + 300 * np.arange(4)[:, None]
    trials = [replace(trial, rt_ms=tuple(row)) for trial, row in zip(scenes[0].trials, rt_ms, strict=True)]
    source = SplitSource("demo", "one image", lambda: iter([replace(scenes[0], trials=trials)]))
    write_dataset(Path("data"), {"test": source})
    result = score_times(Dataset.from_directory(Path("data")), np.arange(4.0))
    [(_, signatures)] = harness.signatures(result).groups
    assert not any(signature.effects for signature in signatures)
    assert "image alone" not in str(result) and harness.report("results").exists()


def test_each_score_gives_its_trial_count_and_survives_an_undefined_baseline(write_experiment, scenes):
    true_means, rt_ms = simulate_times()
    is_different = [not trial.is_same for scene in scenes for trial in scene.trials]
    rt_ms[is_different, 1:] = np.nan
    result = score_times(write_experiment(rt_ms), true_means)
    assert [estimate.details["trials"] for estimate in result.scores.values()] == [48] * 3
    assert "label_baseline" not in result.scores["rt_alignment"].details and "on 48 trials" in str(result)
    assert "uses 48 of the trials" in " ".join(str(harness.compare(result)).split())


def test_ceiling_that_may_be_zero_is_named_as_the_cause(write_experiment):
    true_means, rt_ms = simulate_times(8, noise_sd=260)
    dataset = write_experiment(np.abs(rt_ms))
    with pytest.raises(harness.HarnessError, match=r"noise ceiling, 0\.\d+, is not significantly above zero with 8"):
        score_times(dataset, true_means)


@pytest.mark.parametrize("offset", [1_000, 10_000])
def test_a_large_common_offset_changes_no_score(dataset, offset):
    def evaluate_offset(value):
        def compute_features(pixels):
            return torch.nn.functional.avg_pool2d(pixels, 16) + value

        scores = ["AUC", "object_centricity_study", MATCHED, "rt_alignment_spread"]
        return harness.evaluate(compute_features, dataset=dataset, scores=scores, check_grid=False, out=None)

    result, expected = evaluate_offset(offset), evaluate_offset(100)
    assert result.metrics() == pytest.approx(expected.metrics(), abs=0.02) and result.scores[MATCHED].value > 0.6
    assert stats.spearmanr(result.trials["spread_steps"], expected.trials["spread_steps"]).statistic > 0.95


def test_saturated_spread_is_reported_and_not_ranked(dataset, monkeypatch):
    options = {"dataset": dataset, "scores": ["AUC", "rt_alignment_spread"]}
    result = harness.evaluate(PatchEmbedder(), **options)
    unreached_fraction = (result.trials["spread_steps"] == 21).mean()
    assert f"never arrives on {unreached_fraction:.0%}" in str(result)

    monkeypatch.setattr(rt_alignment_spread, "MAX_SATURATED_FRACTION", unreached_fraction / 2)
    saturated = harness.evaluate(PatchEmbedder(), name="saturated", **options)
    assert f"never arrives on {96 * unreached_fraction:.0f} of 96 trials" in str(saturated)
    assert np.array_equal(
        harness.load_result(saturated.directory).trials["spread_steps"], result.trials["spread_steps"]
    )
    assert "rt_alignment_spread" not in saturated.scores


def test_signature_compares_each_effect_with_the_participants(dataset):
    dataset = Dataset.from_directory(dataset)
    results = [
        score_times(dataset, np.array([800, 801, 1500, 900])[dataset.test.condition_indices], name="wrong"),
        score_times(dataset, dataset.test.rt_mean_ms / 1000, name="equal"),
    ]
    signatures = harness.signatures(results)
    [(_, (_, equal, wrong))] = signatures.groups
    assert [difference.value for difference in equal.differences.values()] == pytest.approx([0] * 4, abs=1e-6)
    assert (
        wrong.differences["far minus close, same"].high < 0 and wrong.differences["far minus close, different"].high < 0
    )
    assert "shown" not in str(signatures) and "minus people's" in str(signatures)
