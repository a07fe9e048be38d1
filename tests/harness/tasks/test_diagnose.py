"""Trial properties, the participants' errors from the raw log, and `diagnose_results`."""

import itertools
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.ndimage import distance_transform_edt
from sklearn.metrics import cohen_kappa_score, roc_auc_score

import harness
from dataset_builder.build import build
from dataset_builder.errors import DatasetError
from harness.analysis import trial_properties
from harness.analysis.diagnosis import diagnose_split
from harness.cli import main
from harness.data.split import Dataset, decode_mask
from harness.scores.object_centricity import compute_trial_aucs
from tests.support.models import PatchEmbedder
from tests.support.study import LOGGED_COUNT, RAW_LOG, create_log_rows, write_xls

CV = "grouping_accuracy_cv"


def build_with_log(study, rows, directory):
    study = study.copy_to(directory / "study")
    write_xls(study.tables / RAW_LOG, rows)
    return build(directory / "dataset", tables=study.tables, coco=study.coco, train=False)


@pytest.fixture(scope="module")
def logged_dataset(study, tmp_path_factory):
    return build_with_log(study, create_log_rows(study), tmp_path_factory.mktemp("logged"))


@pytest.fixture(scope="module")
def split(logged_dataset):
    return Dataset.from_directory(logged_dataset).test


@pytest.fixture(scope="module")
def result(logged_dataset):
    scores = ["object_centricity", CV, "rt_alignment"]
    return harness.evaluate(PatchEmbedder(), name="model", dataset=logged_dataset, scores=scores, folds=3, out=None)


def test_the_build_reads_errors_and_keeps_the_content_hash(split, dataset):
    is_even_row = np.arange(96)[:, None] % 2 == 0
    expected = np.where(np.isnan(split.rt_ms), np.where(is_even_row, 0, np.nan), 1)
    expected[:, LOGGED_COUNT:] = np.nan
    np.testing.assert_array_equal(split.correct, expected)
    assert split.info.content_hash == Dataset.from_directory(dataset).test.info.content_hash


@pytest.mark.parametrize("defect", ["changed time", "missing answer", "missing column"])
def test_a_log_that_disagrees_is_not_used(study, defect, tmp_path, capsys):
    rows = create_log_rows(study)
    index = next(index for index, row in enumerate(rows) if index and row[6] not in (".", 700))
    if defect == "changed time":
        rows[index][6] += 1
    rows = [row[:-1] for row in rows] if defect == "missing column" else rows
    rows = rows[:index] + rows[index + 1 :] if defect == "missing answer" else rows
    assert Dataset.from_directory(build_with_log(study, rows, tmp_path)).test.correct is None
    assert "without the participants' errors" in capsys.readouterr().err
    with pytest.raises(DatasetError, match=r"disagrees|no column"):
        build(tables=study.tables, coco=study.coco, raw_log=tmp_path / "study/tables/human_grouping_data.xls")


def test_imported_errors_are_kept_in_both_formats(small_demo):
    harness.export(small_demo, out="stimuli")
    correct = np.random.default_rng(0).random((24, 4)) < 0.8
    rows = [
        (trial, f"p{person}", 500 + trial + person, int(value)) for (trial, person), value in np.ndenumerate(correct)
    ]
    pd.DataFrame(rows, columns=["trial_id", "participant", "rt", "correct"]).to_csv("responses.csv", index=False)
    harness.import_experiment("stimuli/trials.csv", "responses.csv", out="mine")
    assert harness.load_dataset(dataset="mine", split="test")["correct"][:] == correct.tolist()
    stored_directory = Path(__file__).parents[2] / "stored/v2/dataset"
    migrated = harness.load_dataset(dataset=stored_directory, split="test")
    for values, answers in zip(migrated["correct"], migrated["answers"], strict=True):
        assert all(values[answer["participant"]] == answer["correct"] for answer in answers) and answers


def test_edge_distances_equal_scipys_distance_transform(split):
    properties, dots = (
        trial_properties.compute_properties(split),
        [split.read_column(f"{dot}_xy") for dot in ("center", "peripheral")],
    )
    for index, (name, dot) in itertools.product(range(8), enumerate(("center", "peripheral"))):
        distances = distance_transform_edt(np.pad(decode_mask(split.get_object_masks(index, dot)[0]), 1))
        x, y = dots[name][index]
        assert properties[f"{dot}_edge_distance"][index] == pytest.approx(distances[y + 1, x + 1])
        assert (properties["narrowest_part"][index] or 0) <= distances[y + 1, x + 1] + 1e-9


def test_trial_aucs_equal_scikit_learns_and_are_stored(split, result, logged_dataset):
    rng = np.random.default_rng(0)
    affinities, is_inside = rng.integers(0, 5, 50).astype(float), rng.random(50) < 0.3
    aucs = compute_trial_aucs(split, [((affinities, is_inside), [1, 2]), (None, [3])])
    assert aucs[1:3] == pytest.approx(roc_auc_score(is_inside, affinities)) and np.isnan(aucs[3])
    stored = harness.evaluate(PatchEmbedder(), dataset=logged_dataset, scores="object_centricity")
    np.testing.assert_array_equal(harness.load_result(stored.directory).trials["auc"], result.trials["auc"])


def test_a_result_without_trial_aucs_gets_them_from_its_affinity_maps(split, result):
    record = replace(result.records["object_centricity"], trial_columns={})
    earlier_result = replace(result, records=result.records | {"object_centricity": record})
    actual, expected = (
        [entry.estimate.value for entry in diagnose_split([item], split).estimates] for item in (earlier_result, result)
    )
    assert actual == pytest.approx(expected, abs=2e-3)


def test_group_means_and_kappas_equal_direct_computations(split, result, logged_dataset):
    table = harness.diagnose_results(result, dataset=logged_dataset).to_dataframe()
    values = table.set_index(["model", "property", "group", "measure"]).value
    mask, model_correct = split.condition_indices == 3, (result.trials["same_probability_cv"] > 0.5) == split.labels
    for model, measure, trial_values in [
        ("model", "accuracy", model_correct),
        ("model", "auc", result.trials["auc"]),
        ("model", "time", result.trials["predicted_rt_ms"]),
        ("human", "accuracy", np.nanmean(split.correct, axis=1)),
        ("human", "time", split.rt_mean_ms),
    ]:
        assert values[model, "condition", "different-far", measure] == pytest.approx(trial_values[mask].mean())
    assert ((table.low <= table.value) & (table.value <= table.high)).all()

    def compute_kappa(first, second):
        is_shared = ~np.isnan(first + second)
        return cohen_kappa_score(first[is_shared], second[is_shared])

    columns = split.correct.T[:LOGGED_COUNT]
    for model, pairs in (
        ("model", itertools.product([1.0 * model_correct], columns)),
        ("human", itertools.combinations(columns, 2)),
    ):
        expected = np.mean(list(itertools.starmap(compute_kappa, pairs)))
        assert values[model, "all", "all", "error_consistency"] == pytest.approx(expected)


def test_a_planted_difference_is_real_and_noise_rarely_is(split, result):
    def count_real_differences(is_correct):
        columns = {"same_probability_cv": 1.0 * (is_correct == split.labels)}
        planted_result = replace(result, records={CV: replace(result.records[CV], trial_columns=columns)})
        estimates = diagnose_split([planted_result], split).estimates
        return sum(entry.is_real for entry in estimates if entry.model == "model")

    rng = np.random.default_rng(0)
    assert sum(count_real_differences(rng.random(96) < 0.7) > 0 for _ in range(30)) <= 2
    assert count_real_differences(split.condition_indices != 3) == 2


def test_own_properties_by_registry_and_by_file(logged_dataset, monkeypatch, capsys):
    monkeypatch.setitem(trial_properties.PROPERTIES, "side", None)  # removes it after the test
    harness.register_trial_property("side", lambda scene: "left" if scene.dots[1, 0] < scene.dots[0, 0] else "right")
    harness.score(pd.DataFrame({"trial_id": range(96), "time": range(96)}), dataset=logged_dataset, unit="steps")
    own = pd.DataFrame({"trial_id": range(96), "late": np.arange(96) >= 48, "rank": range(96)})[::-1]
    table = harness.diagnose_results("results", properties=own).to_dataframe().query("model != 'human'")
    assert {"same-left", "different-right"} <= set(table[table.property == "side"].group)
    late, high = (
        table[(table.property == name) & (table.group == group)]
        for name, group in (("late", "same-yes"), ("rank", "same-high"))
    )
    assert late.value.item() == high.value.item() > 48 and late.real.item() and late.unit.item() == "steps"
    own.to_csv("own.csv", sep=";", index=False)
    for output_format in ("text", "csv", "latex"):
        assert main(["diagnose", "results", "--properties", "own.csv", "--format", output_format]) == 0
        assert "late: yes" in capsys.readouterr().out
    with pytest.raises(DatasetError, match="#DIV/0!"):
        harness.diagnose_results("results", properties=own.assign(rank=["#DIV/0!", *range(95)]))
    with pytest.raises(harness.HarnessError, match="lacks the trials 0"):
        harness.diagnose_results("results", properties=own[:-1])


def test_a_dataset_without_responses_is_diagnosed_and_a_missing_one_is_an_error(small_demo):
    result = harness.evaluate(PatchEmbedder(), dataset=small_demo, scores="object_centricity", out=None)
    assert set(harness.diagnose_results(result).to_dataframe().measure) == {"auc"}
    assert "no errors of participants" in str(harness.diagnose_results(result))
    with pytest.raises(harness.HarnessError, match="--dataset"):
        harness.diagnose_results(
            replace(result, dataset=harness.load_results(Path(__file__).parents[2] / "stored/v1/results")[0].dataset)
        )
