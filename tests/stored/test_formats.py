"""Files that released versions stored must keep opening. The directories beside this file are never rewritten.

Version 0.1.0 wrote v1, and version 0.2.0 wrote v2. Their images are synthetic and their reaction times are simulated.
"""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest

import harness
from harness.results.directory import load_layer_curves, save_layer_curves, write_result
from harness.scores.catalog import get_score
from tests.support.models import PatchEmbedder

V1, V2 = Path(__file__).parent / "v1", Path(__file__).parent / "v2"


def test_format_1_loads_completely_and_ranks_with_a_new_result(tmp_path):
    assert datasets.load_dataset(str(V1 / "dataset"), cache_dir=str(tmp_path)).num_rows == {"test": 16}
    [stored_result] = harness.load_results(V1 / "results")
    [curves] = load_layer_curves(V1 / "results")
    assert stored_result.scores.keys() == {"object_centricity", "grouping_accuracy_cv"}
    assert stored_result.scores["object_centricity"].value == curves.layers[-1].value and len(curves.heads) == 2
    assert len(stored_result.trials["same_probability_cv"]) == 16
    assert stored_result.records["object_centricity"].affinity_maps.unpack_maps()[3].shape == (21, 28)

    new_result = harness.evaluate(PatchEmbedder(), dataset=V1 / "dataset", scores=list(stored_result.scores), folds=2)
    [ranking] = harness.compare([stored_result, new_result], score="grouping_accuracy_cv").rankings
    assert [configuration.scores.keys() for configuration in ranking.ranked] == [stored_result.scores.keys()] * 2
    assert "tiny" in harness.report(V1 / "results", dataset=V1 / "dataset", out="report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("old_value", "new_value"), [("0.8594468", "0.9594468"), ("0.5852898", "0.5852998"), ("0.5625", "0.5635")]
)
def test_a_changed_digit_in_format_1_is_detected_from_the_other_files(old_value, new_value):
    [path] = Path(shutil.copytree(V1 / "results", "results")).rglob("result.json")
    path.write_text(path.read_text().replace(old_value, new_value, 1))
    with pytest.raises(harness.HarnessError, match="is inconsistent with the other stored values"):
        harness.load_results("results")


def test_the_format_1_label_baseline_ranks_under_other_rt_scores(dataset):
    [baseline] = harness.load_results(V1 / "baseline")
    assert np.array_equal(baseline.trials["predicted_rt_ms"], 1 - baseline.trials["label"])
    new_result = harness.evaluate(
        PatchEmbedder(), dataset=dataset, scores="rt_alignment_trialwise", folds=2, ensemble=1
    )
    [ranking] = harness.compare(
        [new_result, replace(baseline, dataset=new_result.dataset)], score="rt_alignment_trialwise"
    ).rankings
    assert len(ranking.ranked) == 2


def test_format_2_results_are_written_back_with_equal_content():
    results, [curves] = harness.load_results(V2 / "results"), load_layer_curves(V2 / "results")
    assert [len(result.scores) for result in results] == [3, 7]
    for result in results:
        write_result(result, Path("results", result.id))
    save_layer_curves(curves, "results")

    stored_paths = sorted(path.relative_to(V2) for path in V2.glob("results/*/*"))
    assert sorted(Path().glob("results/*/*")) == stored_paths
    for path in stored_paths:
        if path.suffix == ".json":
            # The deviations are derived, and now include the earlier definition of the reaction-time scores.
            written, stored = (json.loads(file.read_bytes()) | {"checksum": ""} for file in (path, V2 / path))
            assert all(text.startswith("Mean") for text in written.pop("assumptions"))
            assert set(written.pop("departures")) >= set(stored.pop("departures")) and written == stored
        elif path.suffix == ".npz":
            np.testing.assert_equal(dict(np.load(path)), dict(np.load(V2 / path)))
        else:
            pd.testing.assert_frame_equal(pd.read_parquet(path), pd.read_parquet(V2 / path))


def test_stored_scores_rank_with_new_ones_only_if_their_values_have_the_same_definition():
    shutil.copytree(V2, "v2")
    stored_result = harness.load_results("v2/results")[1]
    options = {"folds": stored_result.settings.folds, "ensemble": stored_result.settings.ensemble}
    harness.evaluate(PatchEmbedder(), dataset="v2/dataset", out="v2/results", **options)
    for name in stored_result.scores:
        rankings = harness.compare("v2/results", score=name).rankings
        [ranking] = (ranking for ranking in rankings if any(row.model.step == 5 for row in ranking.ranked))
        has_new_result = any(row.model.name == "live PatchEmbedder" for row in ranking.ranked)
        assert has_new_result == (get_score(name).version == 1), name
        assert ("score definition of version 1" in stored_result.departures(name)) != has_new_result
    assert "grouping_accuracy_cv is from an earlier version" in " ".join(str(harness.compare("v2/results")).split())
    assert harness.load_result(stored_result.directory).scores == stored_result.scores


def test_a_format_2_dataset_opens_and_its_result_is_resumed(tmp_path):
    shutil.copytree(V2, "v2")
    rows = datasets.load_dataset("v2/dataset", cache_dir=str(tmp_path))["test"]
    assert rows.num_rows == 20 and rows[0]["answers"][0].keys() == {"participant", "rt_ms", "correct"}
    trials = pd.read_csv(harness.export("v2/dataset", out="stimuli") / "trials.csv")
    predictions = trials.assign(time=trials.peripheral_x, same=trials.center_x % 2)[["trial_id", "time", "same"]]
    result = harness.score(predictions, name="distance", unit="px", dataset="v2/dataset", out="v2/results")
    stored_scores = harness.load_result(V2 / "results" / result.id.removesuffix("+1")).scores
    assert result.id.endswith("+1") and result.scores["grouping_accuracy"] == stored_scores["grouping_accuracy"]
    assert result.scores["rt_alignment_trialwise"].value == pytest.approx(stored_scores["rt_alignment"].value)
    assert "tiny (step 5" in harness.report("v2/results").read_text("utf-8")


def test_importing_over_a_format_2_experiment_keeps_the_edits_to_its_card():
    harness.export(shutil.copytree(V2 / "dataset", Path("dataset")), out="stimuli")
    card_path = Path("dataset/README.md")
    card_path.write_text(card_path.read_text("utf-8") + "Run in our lab.\n", "utf-8")
    harness.import_experiment("stimuli/trials.csv", "stimuli/responses.csv", out="dataset")
    text = card_path.read_text("utf-8")
    assert text.count("Run in our lab.") == text.count("The format version is") == text.count("version is 3") == 1
