"""Layers and taps share one forward pass, which stops at the last requested layer. A dataset is verified once."""

import json
import shutil
from pathlib import Path

import pytest

import harness
from harness.cli import main
from harness.data import split
from tests.support import models

TOKEN_COUNT = 1 + 21 * 28  # tokens per dataset image: the class token and the patch tokens


def register_pass_counter(model):
    """Hook the blocks, and return a function that returns each block's count of forward passes on dataset images."""
    token_counts_by_block = [[] for _ in model.blocks]
    for block, token_counts in zip(model.blocks, token_counts_by_block, strict=True):
        block.register_forward_hook(
            lambda _, __, output, token_counts=token_counts: token_counts.append(output.shape[1])
        )
    return lambda: [token_counts.count(TOKEN_COUNT) for token_counts in token_counts_by_block]


def test_four_feature_sites_share_one_pass_and_equal_separate_runs(dataset, monkeypatch):
    model, options = models.create_model("timm-vit"), {"dataset": dataset, "folds": 3}
    options["scores"] = ["AUC", "rt_alignment_spread", "grouping_accuracy_cv"]
    get_pass_counts = register_pass_counter(model)
    results = harness.evaluate_readings(model, layers=[0, 2, -1], taps=["tokens", "key"], **options)
    assert get_pass_counts() == [24] * 3 and len(results) == 4
    monkeypatch.setenv("TWO_DOT_CACHE", "other")
    for result in results:
        separate_result = harness.evaluate(
            model, layer=result.settings.layer, tap=result.settings.tap, out=None, **options
        )
        assert separate_result.scores == result.scores and separate_result.id == result.id


def test_a_pass_stops_at_an_inner_layer(small_demo):
    get_pass_counts = register_pass_counter(model := models.create_model("timm-vit"))
    harness.evaluate(model, dataset=small_demo, layer=0)
    harness.evaluate(model, dataset=small_demo, layer=1, tap="key")
    assert get_pass_counts() == [12, 0, 0]


def test_the_command_accepts_several_layers(small_demo, tiny_vit, capsys):
    command = ["evaluate", "--layer", "0,1", str(tiny_vit), "--tap", "key", "--dataset", str(small_demo), "--json"]
    assert main([*command, "--layer", "-1"]) == 0
    settings = [json.loads(line)["settings"] for line in capsys.readouterr().out.splitlines()]
    assert [(result_settings["layer"], result_settings["tap"]) for result_settings in settings] == [
        (0, "key"),
        (1, "key"),
        (None, "key"),
    ]


def test_a_dataset_is_verified_once_and_again_when_it_changes(small_demo, monkeypatch):
    verify_calls, original_verify_files = [], split.verify_files
    monkeypatch.setattr(
        split, "verify_files", lambda *arguments: verify_calls.append(original_verify_files(*arguments))
    )
    dataset_directory = Path(shutil.copytree(small_demo, "data"))
    for seed in range(2):
        harness.evaluate(models.PatchEmbedder(seed), dataset=dataset_directory)
    assert len(verify_calls) == 1
    [path] = dataset_directory.glob("data/test-*")
    path.write_bytes(path.read_bytes()[::-1])
    with pytest.raises(harness.DatasetError, match="has changed"):
        harness.evaluate(models.PatchEmbedder(), dataset=dataset_directory)
