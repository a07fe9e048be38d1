"""`two-dot score`: scoring user-provided predictions."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import harness
from harness.cli import main
from harness.data.split import Dataset, Split


@pytest.fixture
def backbone_result(results):
    return next(result for result in harness.load_results(results) if result.model.name == "wide")


@pytest.fixture
def table(backbone_result):
    columns = {"trial_id": "trial_id", "time": "predicted_rt_ms", "same": "same_probability_cv"}
    return pd.DataFrame(
        {input_column: backbone_result.trials[result_column] for input_column, result_column in columns.items()}
    ).sample(frac=1, random_state=0)


def test_scalar_objects_in_a_dataframe_count_as_their_values(dataset, table):
    def get_result_id(times):
        return harness.score(table.assign(time=times), dataset=dataset, out=None).id

    times = table.time.to_numpy(np.float32)
    for scalars in (list(times), list(torch.from_numpy(times))):
        assert get_result_id(pd.Series(scalars, table.index, object)) == get_result_id(times)
    assert get_result_id(table.same > 0.5) == get_result_id((table.same > 0.5).astype(float))


def test_stored_predictions_reproduce_their_scores_in_any_order_and_unit(dataset, backbone_result, table):
    table.assign(time=table.time / 1000).to_csv("mine.csv", index=False, sep=";", decimal=",")
    prediction_inputs = (
        "mine.csv",
        table,
        table.set_index("trial_id").convert_dtypes(),
        table.assign(same=table.same > 0.5),
    )
    for predictions in prediction_inputs:
        scores = harness.score(predictions, name="mine", dataset=dataset).scores
        assert {name: estimate.value for name, estimate in scores.items() if name != "rt_alignment_trialwise"} == {
            "rt_alignment": backbone_result.scores["rt_alignment"].value,
            "rt_alignment_within": backbone_result.scores["rt_alignment_within"].value,
            "grouping_accuracy": backbone_result.scores["grouping_accuracy_cv"].value,
        }


def test_supplied_predictions_rank_and_pair_with_backbones_and_preserve_their_unit(
    dataset, results, backbone_result, table
):
    supplied_result = harness.score(table.assign(time=table.time / 1000), name="mine", unit="s", dataset=dataset)
    assert "supplied predictions" in supplied_result.departures() and not supplied_result.to_dict()["benchmark"]
    for name in ("rt_alignment", "rt_alignment_context", "grouping_accuracy_cv"):
        [ranking] = harness.compare([results, "results"], score=name).rankings
        configurations = {configuration.label: configuration for configuration in ranking.ranked}
        difference = ranking.compute_difference(configurations["mine (supplied predictions)"], configurations["wide"])
        assert len(configurations) == 5 and (difference.value == 0) == (name != "rt_alignment_context")
    [(_, (_, supplied_signature, backbone_signature))] = harness.signatures([backbone_result, supplied_result]).groups
    effect_name = "same-object advantage"
    assert (supplied_signature.unit, backbone_signature.unit) == ("s", "ms")
    assert supplied_signature.effects[effect_name].value == pytest.approx(
        backbone_signature.effects[effect_name].value / 1000
    )
    assert "mine (supplied predictions)" in harness.report("results").read_text("utf-8")


@pytest.mark.parametrize(
    ("transform", "cause"),
    [
        (lambda frame: frame[frame.trial_id != 7], "missing for 1 trial: 7"),
        (lambda frame: pd.concat([frame, frame[frame.trial_id == 9]]), "repeated for 1 trial: 9"),
        (
            lambda frame: frame.assign(trial_id=frame.trial_id + 1),
            "missing for 1 trial: 0.*not in the dataset for 1 trial: 96",
        ),
        (
            lambda frame: frame.assign(time=frame.time.where(frame.trial_id != 3)),
            "`time` is empty or not finite for 1 trial: 3",
        ),
        (lambda frame: frame.assign(same=frame.same * 100), "must be 0, 1 or a probability"),
        (lambda frame: frame.rename(columns={"time": "rt", "same": "answer"}), "need a column `time`"),
        (lambda frame: frame.drop(columns="trial_id"), "trial_id"),
    ],
)
def test_invalid_predictions_raise_with_the_cause(dataset, table, transform, cause):
    transform(table).to_csv("mine.csv", index=False)
    for predictions in ("mine.csv", transform(table)):
        with pytest.raises((harness.HarnessError, harness.DatasetError), match=cause):
            harness.score(predictions, dataset=dataset)


def test_predictions_for_trials_missing_from_a_partial_dataset_are_dropped(dataset, table):
    partial_dataset = Dataset.from_directory(dataset)
    partial_dataset = replace(
        partial_dataset, test=Split("test", dataset, replace(partial_dataset.test.info, missing_image_count=1))
    )
    extended_table = pd.concat([table, table.head(4).assign(trial_id=np.arange(96, 100))])
    assert "4 trials: 96, 97, 98, 99" in repr(harness.score(extended_table, dataset=partial_dataset))


def test_the_command_prints_the_signature_without_importing_torch(dataset, table, capsys):
    table.assign(same=np.where(table.same > 0.5, "Same", "different")).to_csv("mine.csv", index=False)
    command = ["score", "mine.csv", "--name", "mine", "--dataset", str(dataset)]
    code = "import sys; from harness.cli import main; assert main(sys.argv[1:]) == 0 and 'torch' not in sys.modules"
    stdout = subprocess.check_output([sys.executable, "-c", code, *command], text=True)
    assert all(phrase in stdout for phrase in ("rt_alignment_within", "grouping_accuracy", "same-object advantage"))
    assert main([*command, "--json"]) == 0 and len(list(Path("results").iterdir())) == 1
    assert json.loads(capsys.readouterr().out)["signature"]["their difference"].keys() == {
        "value",
        "low",
        "high",
    }
