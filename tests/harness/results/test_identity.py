"""Model identity depends on the weights and the forward pass. Stored results are checksummed and hide home paths."""

import copy
import json
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import transformers as hf

import harness
from harness.analysis.identity import assign_model_identities
from harness.runtime import storage
from harness.sources import cache_format
from tests.support import models
from tests.support.commands import CLI_PATH
from tests.support.models import PatchEmbedder


@pytest.fixture
def evaluate_auc(small_demo):
    return lambda model, **options: harness.evaluate(model, dataset=small_demo, scores="AUC", **options)


def count_models(results):
    return len(set(assign_model_identities(results).values()))


@pytest.mark.parametrize("family", ["vit", "timm-vit", "resnet"])
def test_equal_weights_from_any_source_are_one_model(evaluate_auc, family):
    directory, mean_std = models.save_model(family, Path("saved")), {"mean": models.MEAN, "std": models.STD}
    results = [
        evaluate_auc(directory),
        evaluate_auc(harness.load_backbone(directory)),
        evaluate_auc(models.create_model(family), **mean_std),
    ]
    results.append(evaluate_auc(shutil.copytree(directory, "copy")))
    if family == "vit":  # without the head, and with a randomly initialized pooler
        results.append(evaluate_auc(hf.AutoModel.from_pretrained(directory)))
    [ranking] = harness.compare("results").rankings
    assert count_models(results) == len(ranking.ranked) == 1 and len(ranking.group.reruns) == len(results) - 1
    assert count_models([*results, evaluate_auc(models.create_model(family, seed=1))]) == 2


def test_different_weights_or_forward_passes_are_different_models(evaluate_auc):
    model = PatchEmbedder()
    perturbed, rectified = copy.deepcopy(model), copy.deepcopy(model)
    perturbed.project.weight.data[0, 0, 0, 0] += 1e-6
    rectified.forward = lambda pixels: rectified.project(pixels).relu()
    results = [evaluate_auc(variant, name="mine") for variant in (model, perturbed, rectified)]
    assert (
        count_models(results)
        == len({configuration.label for configuration in harness.compare(results).rankings[0].ranked})
        == 3
    )
    assert (
        count_models([results[0], evaluate_auc(model, mean=[0, 0, 0], std=[1, 1, 1]), evaluate_auc(model, size=64)])
        == 1
    )


def test_a_function_scored_twice_is_one_model(evaluate_auc):
    def pool_colors(pixels):
        return torch.nn.functional.avg_pool2d(pixels, 16)

    captured_models = [PatchEmbedder(seed).requires_grad_(False) for seed in (0, 0, 1)]
    assert count_models([evaluate_auc(lambda pixels, model=model: model(pixels)) for model in captured_models]) == 2
    assert count_models([evaluate_auc(pool_colors), evaluate_auc(pool_colors)]) == 1


def test_logs_and_optimizer_state_do_not_affect_model_identity(evaluate_auc):
    directory = models.save_model("vit", Path("checkpoint-500"))
    torch.save({}, directory / "optimizer.pt")
    original_result = evaluate_auc(directory)
    (directory / "optimizer.pt").unlink()
    for name in ("trainer_state.json", "log.json", "notes.py", "rng_state_0.pth", "probe.pt"):
        (directory / name).write_text("{}")
    assert evaluate_auc(directory).directory == original_result.directory
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | {"num_attention_heads": 4, "layer_norm_eps": 1.0}))
    assert count_models([original_result, evaluate_auc(directory)]) == 2


def test_library_versions_share_a_configuration_and_features_versions_are_ranked_separately(evaluate_auc, monkeypatch):
    model = PatchEmbedder()
    original_result = evaluate_auc(model)
    monkeypatch.setitem(storage.get_library_versions(), "pyarrow", "99.0")
    assert evaluate_auc(model).directory == original_result.directory and len(model.input_shapes) == 6
    monkeypatch.setitem(storage.get_library_versions(), "torch", "99.0")
    new_result = evaluate_auc(model)
    [ranking] = harness.compare("results").rankings
    assert [configuration.first_result.id for configuration in ranking.ranked] == [new_result.id] and len(
        model.input_shapes
    ) == 12
    monkeypatch.setattr(cache_format, "FEATURES_VERSION", 2)
    evaluate_auc(model)
    assert ["features version 1" in table.deviations for table in harness.compare("results").create_tables()] == [
        False,
        True,
    ]


def test_a_custom_mean_and_std_is_a_deviation_only_if_it_overrides_the_checkpoint(evaluate_auc, tiny_vit):
    models.create_model("vit").save_pretrained("bare")
    custom_mean_std = {"mean": [0.5] * 3, "std": [0.5] * 3}
    checkpoint_mean_std = {"mean": models.MEAN, "std": models.STD}
    for model, mean_std in (
        ("bare", custom_mean_std),
        (PatchEmbedder(), custom_mean_std),
        (tiny_vit, checkpoint_mean_std),
    ):
        assert evaluate_auc(model, **mean_std).departures() == ["demo"]
    assert evaluate_auc(tiny_vit, **custom_mean_std).departures() == ["demo", "own mean and std"]


def test_symlinks_are_followed_and_files_of_other_tools_are_skipped(evaluate_auc, capsys):
    linked_result = evaluate_auc(PatchEmbedder(1), out="elsewhere")
    evaluate_auc(PatchEmbedder())
    Path("results/link").symlink_to(linked_result.directory.resolve())
    Path("results/loop").symlink_to(Path("results").resolve())
    for tool_name, text in (("a", '{"accuracy": 1}'), ("b", '{"step": 1}\n{"step": 2}\n'), ("c", "[]")):
        Path("results", tool_name).mkdir()
        Path("results", tool_name, "result.json").write_text(text)
        Path("results", tool_name, "layers.json").write_text(text)
    assert len(harness.load_results("results")) == 2 and capsys.readouterr().err.count("Skipped") == 3
    assert harness.report("results").exists()


def test_the_checksum_detects_a_changed_value_and_ignores_formatting(evaluate_auc):
    path = evaluate_auc(PatchEmbedder()).directory / "result.json"
    content = json.loads(path.read_text())
    path.write_text(json.dumps(content, indent=4, sort_keys=True), newline="\r\n")
    assert harness.load_results("results")
    content["scores"]["object_centricity"]["value"] += 1e-4
    for corrupt_content in (content, content | {"format_version": 1}):
        path.write_text(json.dumps(corrupt_content))
        with pytest.raises(harness.HarnessError, match="has changed since it was written"):
            harness.load_results("results")


@pytest.mark.parametrize("output_directory", ["home/alice/project/results", "scratch/results", None])
def test_a_result_omits_the_home_directory_and_still_locates_its_dataset(small_demo, output_directory, monkeypatch):
    monkeypatch.setenv("HOME", str(Path("home/alice").resolve()))
    dataset_directory = shutil.copytree(small_demo, Path("home/alice/data").resolve())
    result = harness.evaluate(
        models.save_model("vit", dataset_directory.parent / "model"), dataset=dataset_directory, out=output_directory
    )
    assert "alice" not in json.dumps(result.to_dict())
    if output_directory:
        if "alice" in output_directory:  # a dataset beside the results is found without the cache
            monkeypatch.setenv("TWO_DOT_CACHE", "another")
        report_html = harness.report(output_directory).read_text("utf-8")
        assert "no pictures" not in report_html and "/alice" not in report_html
        assert not any(b"alice" in path.read_bytes() for path in result.directory.iterdir())


def test_a_broken_pipe_in_a_read_only_command_exits_with_status_0(results):
    process = subprocess.Popen([CLI_PATH, "compare", results], stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == (b"", 0)
