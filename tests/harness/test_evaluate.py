import json
import shutil
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score

import harness
import noise_normalized_spearman
from dataset_builder.build import build
from harness.scores.bootstrap import draw_image_counts
from harness.scores.catalog import SCORE_NAMES
from tests.support.models import PatchEmbedder

FAST_OPTIONS = {"folds": 3, "ensemble": 1}


@pytest.fixture(scope="module")
def result(dataset, tiny_vit, tmp_path_factory):
    return harness.evaluate(tiny_vit, dataset=dataset, out=tmp_path_factory.mktemp("results"), **FAST_OPTIONS)


@pytest.fixture(scope="module")
def rows(dataset, tmp_path_factory):
    return list(datasets.load_dataset(str(dataset), cache_dir=str(tmp_path_factory.mktemp("rows")))["test"])


def compute_weighted_cells(backbone, row, anchor):
    """Return one trial's cell labels, affinities and weights, from `backbone.features` and a `datasets` row."""
    features = backbone.features(row["image"])
    x, y = row[f"{anchor}_xy"]
    mask = np.asarray(row["other_mask" if anchor == "peripheral" and not row["label"] else "center_mask"])
    is_inside = mask.reshape(21, 16, 28, 16).mean(axis=(1, 3)) >= 0.5
    affinity = torch.cosine_similarity(features, features[y // 16, x // 16], dim=2).numpy()
    is_other_cell = np.ones_like(is_inside)
    is_other_cell[y // 16, x // 16] = False
    is_inside = is_inside[is_other_cell]
    return is_inside, affinity[is_other_cell], np.where(is_inside, 1 / is_inside.sum(), 1 / (~is_inside).sum())


@pytest.mark.parametrize("anchor", ["center", "peripheral"])
def test_auc_and_its_replicates_match_scikit_learn(dataset, tiny_vit, rows, anchor):
    estimate = harness.evaluate(tiny_vit, dataset=dataset, quick=True, anchor=anchor, **FAST_OPTIONS).scores[
        "object_centricity"
    ]
    backbone = harness.load_backbone(tiny_vit)
    is_inside, affinity, weights = zip(*(compute_weighted_cells(backbone, row, anchor) for row in rows), strict=True)
    for sample_index, actual, tolerance in ((0, estimate.value, 1e-5), (5, estimate.replicates[4], 1e-4)):
        trial_counts = draw_image_counts(24)[:, sample_index].repeat(4)
        sample_weights = np.concatenate([count * weight for count, weight in zip(trial_counts, weights, strict=True)])
        expected = roc_auc_score(np.concatenate(is_inside), np.concatenate(affinity), sample_weight=sample_weights)
        assert actual == pytest.approx(expected, abs=tolerance)


def test_scores_can_be_recomputed_from_the_stored_predictions(result, rows):
    assert result.scores.keys() == set(SCORE_NAMES)
    assert all(estimate.low <= estimate.value <= estimate.high for estimate in result.scores.values())
    rts_ms, labels = [row["rt_ms"] for row in rows], np.array([row["label"] for row in rows])
    for name, column in (("rt_alignment", "predicted_rt_ms"), ("rt_alignment_trialwise", "predicted_rt_ms_trialwise")):
        expected = noise_normalized_spearman.compute(
            predictions=result.trials[column], references=rts_ms, within_participant=name == "rt_alignment"
        )
        assert result.scores[name].value == pytest.approx(expected["noise_normalized_spearman"])
        assert result.scores[name].details["noise_ceiling"] == expected["noise_ceiling"]
    for name, column in (("grouping_accuracy", "same_probability"), ("grouping_accuracy_cv", "same_probability_cv")):
        assert result.scores[name].value == pytest.approx(((result.trials[column] > 0.5) == labels).mean())
    percentiles = pd.DataFrame(rts_ms).rank().pipe(lambda ranks: (ranks - 0.5) / ranks.count()).to_numpy()
    condition_metrics = [
        noise_normalized_spearman.compute(
            predictions=result.trials["predicted_rt_ms"][condition_index::4],
            references=percentiles[condition_index::4],
            real=True,
        )
        for condition_index in range(4)
    ]
    expected_ratio = sum(metrics["spearman"] for metrics in condition_metrics) / sum(
        metrics["noise_ceiling"] for metrics in condition_metrics
    )
    assert result.scores["rt_alignment_within"].value == pytest.approx(expected_ratio)


def test_the_result_directory_round_trips_the_result(result):
    content = json.loads((result.directory / "result.json").read_text())
    assert content["format_version"] == 2 and content["model"]["revision"].startswith("files:")
    assert all(len(split["content_hash"]) == 64 for split in content["dataset"]["splits"].values())
    assert content["run"]["versions"]["torch"] and content["settings"]["folds"] == 3
    loaded_result = harness.load_result(result.directory)
    assert loaded_result.to_dict() == result.to_dict() and np.array_equal(
        loaded_result.records["object_centricity"].affinity_maps.values,
        result.records["object_centricity"].affinity_maps.values,
    )
    assert all(np.array_equal(loaded_result.trials[name], column) for name, column in result.trials.items())
    for text in (repr(loaded_result), loaded_result._repr_html_()):
        assert all(
            phrase in text for phrase in ("label alone", "ceiling", "trained on 208 trials", "not the benchmark")
        )


def test_scores_depend_on_the_seed_and_not_on_global_torch_state(result, dataset, tiny_vit):
    torch.manual_seed(5)
    rng_state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):  # as in a validation loop
        repeated_result = harness.evaluate(tiny_vit, dataset=dataset, **FAST_OPTIONS)
    assert repeated_result.scores == result.scores and torch.equal(torch.get_rng_state(), rng_state)
    other_seed_result = harness.evaluate(tiny_vit, dataset=dataset, seed=1, quick=True, **FAST_OPTIONS)
    assert (
        other_seed_result.scores["rt_alignment_trialwise"] != result.scores["rt_alignment_trialwise"]
        and other_seed_result.directory != repeated_result.directory
    )
    assert other_seed_result.scores["object_centricity"] == result.scores["object_centricity"]


def test_test_scores_are_saved_and_logged_before_the_training_split(dataset, capsys):
    class InterruptingEmbedder(PatchEmbedder):
        def forward(self, pixels):
            if len(self.input_shapes) == 25:
                raise KeyboardInterrupt
            return super().forward(pixels)

    with pytest.raises(KeyboardInterrupt):
        harness.evaluate(InterruptingEmbedder(), dataset=dataset, **FAST_OPTIONS)
    [saved_result] = harness.load_results("results")
    assert saved_result.scores.keys() == set(SCORE_NAMES) - {"grouping_accuracy"}
    stderr = capsys.readouterr().err
    assert "rt_alignment" in stderr and "13 images, about 0:00:" in stderr


def test_a_quick_run_does_not_erase_a_full_result(result, dataset, tiny_vit):
    quick_result = harness.evaluate(tiny_vit, dataset=dataset, quick=True, out=result.directory.parent, **FAST_OPTIONS)
    assert "grouping_accuracy" not in quick_result.scores
    assert "grouping_accuracy" in harness.load_result(result.directory).scores


def test_custom_options_are_recorded_in_a_separate_directory(small_demo, tiny_vit):
    default_result = harness.evaluate(tiny_vit, dataset=small_demo)
    assert (
        harness.evaluate(tiny_vit, dataset=small_demo, layer=2).directory == default_result.directory
    )  # the last layer
    custom_result = harness.evaluate(tiny_vit, dataset=small_demo, layer=-2, tap="key", size=96, anchor="peripheral")
    assert custom_result.departures() == ["demo", "layer 1", "tap key", "size 96x96", "anchor peripheral"]
    assert len(harness.load_results("results")) == 2


def test_every_output_flags_a_partial_dataset(study, tmp_path):
    study_copy = study.copy_to(tmp_path / "study")
    study_copy.get_image_path(1000).unlink()
    partial_dataset = build(tables=study_copy.tables, coco=study_copy.coco, train=False, allow_partial=True)
    result = harness.evaluate(PatchEmbedder(), dataset=partial_dataset, **FAST_OPTIONS)
    texts = [repr(result), json.dumps(result.to_dict()), result.directory.name, harness.model_index(result)]
    for analysis in (harness.compare([result]), harness.signatures([result])):
        texts += [analysis.render(output_format) for output_format in ("text", "markdown", "csv", "latex")]
    assert all("partial" in text for text in texts)


def test_the_demo_has_both_splits_and_no_rt_scores():
    result = harness.evaluate(PatchEmbedder(), dataset="demo")
    assert result.scores.keys() == {
        "object_centricity_study",
        "object_centricity_matched",
        "object_centricity",
        "grouping_accuracy_cv",
        "grouping_accuracy",
    }
    assert result.departures() == ["demo"] and "no human data" in repr(result)


def test_a_hub_dataset_is_fetched_without_its_training_split_when_quick(dataset, monkeypatch):
    def download_snapshot(repo, repo_type, revision, allow_patterns):
        assert (repo, repo_type) == ("lab/dots", "dataset")
        Path("snapshot/data").mkdir(parents=True, exist_ok=True)
        for path in (path for pattern in allow_patterns for path in dataset.glob(pattern)):
            shutil.copy(path, "snapshot" / path.relative_to(dataset))
        return "snapshot"

    monkeypatch.setattr("huggingface_hub.snapshot_download", download_snapshot)
    assert (
        harness.evaluate(PatchEmbedder(), dataset="lab/dots", quick=True, **FAST_OPTIONS).dataset.location == "lab/dots"
    )
    assert not list(Path("snapshot").rglob("train*"))
    assert "grouping_accuracy" in harness.evaluate(PatchEmbedder(), dataset="lab/dots", **FAST_OPTIONS).scores


def test_non_finite_features_on_a_dataset_image_raise(small_demo):
    model = PatchEmbedder()
    with pytest.raises(harness.BackboneError, match="not finite for image 0"):
        harness.evaluate(lambda pixels: model(pixels) / (pixels.shape[3] < 400), dataset=small_demo)


def test_a_model_name_cannot_escape_the_results_directory(small_demo):
    result = harness.evaluate(PatchEmbedder(), dataset=small_demo, name="../../etc/<b>")
    assert result.directory.parent == Path("results") and "<b>" not in result._repr_html_()
