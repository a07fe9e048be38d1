import json
import shutil
from pathlib import Path

import datasets
import pytest
import timm
import torch
import transformers
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from torch.nn import functional as F

import harness
from harness.backbones.checkpoints.discovery import find_checkpoint
from harness.data.split import Dataset
from harness.distillation import objective, run
from harness.distillation.config import DistillationConfig
from harness.distillation.data.images import load_images, read_image_bytes
from harness.distillation.student import Student, load_student
from harness.runtime.device_config import resolve_device_config
from tests.support import models
from tests.support.commands import CLI_PATH, kill_when, launch_two_processes


@pytest.fixture(scope="module")
def settings(class_directory, small_demo, tmp_path_factory):
    teacher = models.save_model("dinov2", tmp_path_factory.mktemp("teacher") / "teacher", seed=1)
    return {
        "teacher": teacher,
        "data": class_directory,
        "dataset": small_demo,
        "size": 64,
        "batch_size": 4,
        "learning_rate": 2e-3,
    }


def format_flags(settings):
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]


def read_loss_log(output_directory):
    return json.loads(Path(output_directory, "distillation.json").read_text())["log"]


def load_weights(output_directory):
    return load_file(Path(output_directory, "model.safetensors"))


@pytest.mark.parametrize("family", ["vit", "convnext", "timm-vit", "timm-convnext"])
def test_both_loss_terms_decrease_and_output_is_a_standard_checkpoint(family, settings):
    student = models.save_model(family, Path("student"))
    result = harness.distill(student, out="out", max_steps=40, evaluate=True, **settings)
    first_entry, *_, last_entry = read_loss_log("out")
    assert last_entry["gram"] < first_entry["gram"] and last_entry["classification"] < first_entry["classification"]
    assert "cells" not in first_entry  # with labels, the study's objective is used, which has no cell term
    model, loading_info = transformers.AutoModelForImageClassification.from_pretrained("out", output_loading_info=True)
    assert not loading_info["missing_keys"] and list(model.config.id2label.values()) == ["blue", "red"]
    if family in models.TIMM:
        assert timm.create_model("local-dir:out", pretrained=True).num_classes == 2
    assert harness.load_backbone("out").network.normalization.mean == pytest.approx(models.MEAN, abs=1e-5)
    before, after, change = result.compute_changes()["object_centricity"]
    assert change.value == pytest.approx(after.value - before.value) and change.value != 0
    card = ModelCard.load("out/README.md")
    assert "paired change" in card.text and "held-out accuracy" in card.text and card.data.eval_results
    assert str(Path.cwd().parent.parent) not in str(card) and not Path("out/checkpoints").exists()


@pytest.mark.parametrize(
    ("objective_name", "expected_terms"), [("class-token", {"class-token"}), ("classification", set())]
)
def test_control_objectives_have_no_gram_term(objective_name, expected_terms, tiny_vit, settings):
    result = harness.distill(
        tiny_vit, out="out", objective=objective_name, self_label=True, max_steps=10, evaluate=True, **settings
    )
    assert read_loss_log("out")[0].keys() & {"gram", "cells", "class-token", "classification"} == expected_terms | {
        "classification"
    }
    assert load_weights("out").keys() == load_weights(tiny_vit).keys()
    assert result.compute_changes()["held-out agreement (model-labelled)"][0].value == 1


@pytest.mark.parametrize("family", ["vit", "resnet", "timm-vit", "timm-convnext"])
def test_kl_term_with_cached_frozen_blocks_equals_two_full_forward_passes(family):
    directory, device_config = models.save_model(family, Path("student")), resolve_device_config("cpu", None)
    student, original_student = (load_student(find_checkpoint(directory), [], device_config, False) for _ in range(2))
    config = DistillationConfig(size=64, blocks=1).resolve_defaults(self_label=True, depth=student.backbone.depth)
    objective_module = objective.Objective(
        student, harness.load_backbone(models.create_model("dinov2")), config
    ).train()
    with torch.no_grad():
        for weight in (parameter for parameter in objective_module.parameters() if parameter.requires_grad):
            weight.add_(0.3 * torch.randn_like(weight))
    pixels = torch.randint(256, (3, 3, 64, 64), dtype=torch.uint8)
    original_student.model.eval()
    original_distribution, student_distribution = (
        torch.distributions.Categorical(logits=model(pixels)[1] / 2) for model in (original_student, student)
    )
    expected = 4 * torch.distributions.kl_divergence(original_distribution, student_distribution).mean().item()
    assert expected > 0 and objective_module(pixels)["classification"].item() == pytest.approx(
        expected, rel=0.02, abs=1e-6
    )


def test_unlabeled_data_is_self_labeled_and_trains_only_the_last_blocks(tiny_vit, settings, class_directory):
    harness.distill(tiny_vit, out="out", max_steps=10, **settings | {"data": class_directory / "red"})
    changed_keys = [
        key for key, tensor in load_weights("out").items() if not torch.equal(tensor, load_weights(tiny_vit)[key])
    ]
    assert changed_keys and all(".2." in key for key in changed_keys) and "classification" in read_loss_log("out")[0]
    assert "model-labelled" in Path("out/README.md").read_text()


@pytest.mark.parametrize(
    ("objective_name", "expected_terms"),
    [("gram", {"gram"}), ("class-token", {"class-token"}), ("classification", set())],
)
def test_study_recipe_trains_the_last_block_at_a_constant_rate(
    objective_name, expected_terms, tiny_vit, settings, class_directory
):
    settings = settings | {"data": class_directory / "red", "learning_rate": None, "objective": objective_name}
    harness.distill(tiny_vit, out="out", recipe="study", max_steps=20, **settings)
    for entry in read_loss_log("out"):
        assert entry.keys() & {"gram", "cells", "class-token"} == expected_terms and entry["learning_rate"] == 5e-4
        expected_loss = entry["classification"] + 10 * sum(entry[name] for name in expected_terms)
        assert entry["loss"] == pytest.approx(expected_loss, rel=1e-3)
    original_weights = load_weights(tiny_vit)
    changed_keys = [
        key for key, tensor in load_weights("out").items() if not torch.equal(tensor, original_weights[key])
    ]
    assert changed_keys and all(".2." in key for key in changed_keys)
    card = Path("out/README.md").read_text()
    assert "| recipe | study |" in card and "rotation" not in card and "not the study's" not in card


def test_study_recipe_equals_a_plain_adam_loop(tiny_vit, settings, monkeypatch):
    batches, forward = [], objective.Objective.forward
    monkeypatch.setattr(
        objective.Objective, "forward", lambda self, pixels: batches.append(pixels) or forward(self, pixels)
    )
    settings = settings | {
        "learning_rate": None,
        "self_label": True,
        "teacher": models.save_model("vit", Path("t"), seed=1),
    }
    harness.distill(tiny_vit, out="out", recipe="study", max_steps=5, **settings)

    student, original, trained, teacher = (
        transformers.AutoModelForImageClassification.from_pretrained(path)
        for path in (tiny_vit, tiny_vit, "out", settings["teacher"])
    )
    optimizer = torch.optim.Adam([weight for key, weight in student.named_parameters() if ".2." in key], 5e-4)
    mean, std = (torch.tensor(values)[:, None, None] for values in (models.MEAN, models.STD))
    for pixels in batches:
        inputs = {"pixel_values": (pixels / 255 - mean) / std, "interpolate_pos_encoding": True}
        student_tokens, teacher_tokens = (
            F.normalize(model.vit(**inputs).last_hidden_state[:, 1:], dim=2) for model in (student, teacher)
        )
        gram_term = F.mse_loss(student_tokens @ student_tokens.mT, teacher_tokens @ teacher_tokens.mT)
        optimizer.zero_grad()
        (F.cross_entropy(student(**inputs).logits, original(**inputs).logits.argmax(1)) + 10 * gram_term).backward()
        optimizer.step()
    expected, actual, initial = (model.vit(**inputs).last_hidden_state for model in (student, trained, original))
    assert (actual - expected).norm() < 0.01 * (initial - expected).norm()


def test_study_recipe_trains_a_head_only_if_it_is_new(tiny_vit, settings):
    harness.distill(tiny_vit, out="new-head", recipe="study", max_steps=1, **settings)
    harness.distill(tiny_vit, out="new-head-longer", recipe="study", max_steps=3, **settings)
    harness.distill("new-head", out="same-head", recipe="study", max_steps=3, **settings)
    head, longer_head, same_head = (
        load_weights(name)["classifier.weight"] for name in ("new-head", "new-head-longer", "same-head")
    )
    assert torch.equal(head, same_head) and not torch.equal(head, longer_head)
    with pytest.raises(harness.HarnessError, match=r"--recipe \(recipe=\) must be one of ours, study"):
        harness.distill(tiny_vit, out="out", recipe="paper", **settings)


@pytest.mark.parametrize(
    ("family", "requested_tap", "expected_tap"),
    [("dinov2", None, "key"), ("dinov2", "tokens", "tokens"), ("convnext", None, "tokens")],
)
def test_self_labeled_run_resolves_teacher_tap_and_reduces_distillation_terms(
    family, requested_tap, expected_tap, tiny_vit, settings
):
    teacher_settings = {"teacher": models.save_model(family, Path("teacher")), "teacher_tap": requested_tap}
    harness.distill(tiny_vit, out="out", self_label=True, max_steps=40, **settings | teacher_settings)
    first_entry, *_, last_entry = read_loss_log("out")
    assert last_entry["cells"] < first_entry["cells"] and last_entry["gram"] < first_entry["gram"]
    assert json.loads(Path("out/distillation.json").read_text())["settled recipe"]["teacher_tap"] == expected_tap
    assert load_weights("out").keys() == load_weights(tiny_vit).keys()


def test_concurrent_run_into_the_same_directory_raises(tiny_vit, settings, monkeypatch):
    run_training = run.run_training

    def train_after_concurrent_attempts(*args):
        for resume in (False, True):
            with pytest.raises(harness.HarnessError, match="is locked by another training run") as error_info:
                harness.distill(tiny_vit, out="out", resume=resume, max_steps=1, **settings)
            assert "resume" not in str(error_info.value)
        return run_training(*args)

    monkeypatch.setattr(run, "run_training", train_after_concurrent_attempts)
    harness.distill(tiny_vit, out="out", max_steps=1, **settings)
    assert [path.name for path in Path().iterdir()] == ["out"]


def test_full_disk_is_reported_and_run_can_be_resumed(tiny_vit, settings, monkeypatch, capsys):
    def raise_disk_full(*_, **__):  # torch's error for a full disk
        raise RuntimeError("[enforce fail at inline_container.cc:659] . unexpected pos 704 vs 598")

    with monkeypatch.context() as patch, pytest.raises(harness.HarnessError, match=r"the disk is full.*--resume"):
        patch.setattr(torch, "save", raise_disk_full)
        patch.setattr(Student, "save_checkpoint", raise_disk_full)
        harness.distill(tiny_vit, out="out", max_steps=4, save_steps=2, **settings)
    assert "checkpoint-2, which could not be written (the disk is full)" in capsys.readouterr().err
    harness.distill(tiny_vit, out="out", max_steps=4, save_steps=2, resume=True, **settings)
    assert harness.load_backbone("out").depth == 3


def test_only_gram_term_is_used_without_labels_or_head(settings, class_directory):
    student = models.save_model("mae", Path("student"))
    unlabeled_settings = settings | {"data": class_directory / "red"}
    harness.distill(student, out="out", max_steps=10, dtype="bfloat16", accumulate=2, **unlabeled_settings)
    assert "classification" not in read_loss_log("out")[0] and read_loss_log("out")[0]["gram"] > 0
    assert transformers.AutoModel.from_pretrained("out").config.mask_ratio == 0.75
    with pytest.raises(harness.HarnessError, match="no labels"):
        harness.distill(student, out="other", objective="classification", **unlabeled_settings)


def test_teacher_and_student_receive_the_same_crop(tiny_vit, settings):
    harness.distill(tiny_vit, out="out", max_steps=10, **settings | {"teacher": tiny_vit, "learning_rate": 1e-12})
    assert read_loss_log("out")[0]["gram"] < 1e-9


@pytest.mark.parametrize("data_format", ["directory", "parquet", "stream"])
def test_benchmark_test_images_are_excluded_from_training(data_format, class_directory, small_demo, tiny_vit, settings):
    test_split, data_directory = Dataset.from_directory(small_demo).test, Path(shutil.copytree(class_directory, "data"))
    for index, image_bytes in enumerate(test_split.iter_image_bytes(test_split.images[:3])):
        (data_directory / "red" / f"duplicate-{index}.jpg").write_bytes(image_bytes)
    if data_format != "directory":
        paths, data_directory = sorted(data_directory.rglob("*.*")), Path("hub")
        columns = {
            "img": [{"bytes": path.read_bytes()} for path in paths],
            "kind": [path.parent.name for path in paths],
        }
        features = datasets.Features(img=datasets.Image(), kind=datasets.ClassLabel(names=["red", "blue"]))
        for split in ("train", "validation"):
            datasets.Dataset.from_dict(columns, features).to_parquet(data_directory / f"{split}.parquet")
    splits = load_images(data_directory, test_split, streaming=data_format == "stream", always_hold_out=False, seed=0)
    training_images = {read_image_bytes(row["image"]) for row in splits.train}
    assert len(training_images) == (18 if data_format == "directory" else 20) and not training_images & set(
        test_split.iter_image_bytes(test_split.images)
    )
    if data_format == "stream":
        harness.distill(tiny_vit, out="out", streaming=True, max_steps=10, **settings | {"data": data_directory})
        assert "streamed" in Path("out/README.md").read_text()


def test_existing_directory_is_not_overwritten(tiny_vit, settings):
    with pytest.raises(harness.HarnessError, match="already exists and was not modified"):
        harness.distill(tiny_vit, out=tiny_vit, resume=True, **settings)
    harness.distill(tiny_vit, out="out", max_steps=1, **settings)
    with pytest.raises(harness.HarnessError, match="finished run"):
        harness.distill(tiny_vit, out="out", max_steps=1, resume=True, **settings)


def test_resume_restores_alignment_and_centering_buffers(tiny_vit, settings, monkeypatch):
    settings = settings | {"self_label": True, "max_steps": 12, "save_steps": 3}
    loss_factors = iter([1] * 7 + [torch.nan])
    with monkeypatch.context() as patch, pytest.raises(harness.HarnessError, match="not finite"):
        patch.setattr(
            objective, "gram_loss", lambda *feature_maps: harness.gram_loss(*feature_maps) * next(loss_factors)
        )
        harness.distill(tiny_vit, out="out", **settings)
    harness.distill(tiny_vit, out="out", resume=True, **settings)
    harness.distill(tiny_vit, out="uninterrupted", **settings)
    torch.testing.assert_close(load_weights("out"), load_weights("uninterrupted"))


def test_non_finite_loss_stops_training_and_preserves_last_valid_checkpoint(tiny_vit, settings, monkeypatch):
    loss_factors = iter([1] * 7 + [torch.nan])
    monkeypatch.setattr(
        objective, "gram_loss", lambda *feature_maps: harness.gram_loss(*feature_maps) * next(loss_factors)
    )
    with pytest.raises(harness.HarnessError, match=r"not finite after step 7.*checkpoint-6"):
        harness.distill(tiny_vit, out="out", max_steps=20, save_steps=3, **settings)
    assert all(tensor.isfinite().all() for tensor in load_weights("out/checkpoints/checkpoint-6").values())
    assert not Path("out/model.safetensors").exists()


def test_killed_run_resumes_to_the_same_weights(tiny_vit, settings, capsys):
    settings = settings | {"max_steps": 60, "save_steps": 7}
    command = [CLI_PATH, "distill", tiny_vit, "--out=out", *format_flags(settings)]
    kill_when(Path("out/checkpoints/checkpoint-14").exists, command)  # kill during the checkpoint write
    with pytest.raises(harness.HarnessError, match="--resume"):
        harness.distill(tiny_vit, out="out", **settings)
    with pytest.raises(harness.HarnessError, match="a different 'recipe'"):
        harness.distill(tiny_vit, out="out", resume=True, seed=1, **settings)
    modified_directory = Path(shutil.copytree(settings["data"], settings["data"].name))
    (modified_directory / "red/0.JPG").unlink()
    with pytest.raises(harness.HarnessError, match="a different 'set of images'"):
        harness.distill(tiny_vit, out="out", resume=True, **settings | {"data": modified_directory})
    harness.distill(tiny_vit, out="out", resume=True, **settings)
    assert "Resuming from" in capsys.readouterr().err
    harness.distill(tiny_vit, out="uninterrupted", **settings)
    torch.testing.assert_close(load_weights("out"), load_weights("uninterrupted"))


@pytest.mark.parametrize("label_flags", [[], ["--self-label"]], ids=["labeled", "self-labeled"])
def test_two_processes_train_one_model(label_flags, tiny_vit, settings):
    rank_0_output, rank_1_output = launch_two_processes(
        "distill",
        tiny_vit,
        "--out=out",
        "--epochs=10",
        "--save-steps=9",
        "--evaluate",
        *label_flags,
        *format_flags(settings),
    )
    assert "paired change" in rank_0_output and not rank_1_output
    assert read_loss_log("out")[-1]["step"] == 30  # 18 images in batches of 2 × 4; one process takes 50 steps
    assert read_loss_log("out")[-1]["gram"] < read_loss_log("out")[0]["gram"]
