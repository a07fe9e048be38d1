"""Load the directories that training writes: Trainer checkpoints and LoRA adapters."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import harness
from harness.backbones.checkpoints.discovery import find_checkpoint, list_checkpoints
from tests.support import models
from tests.support.models import create_image, prepare_input

IMAGE = create_image(112, 80)


def load_backbone(model, **options):
    return harness.load_backbone(model, check_grid=False, **options)


def update_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def test_trainer_checkpoints_use_processor_in_run_directory(tiny_vit):
    for step in (1000, 500):
        models.create_model("vit").save_pretrained(f"run/checkpoint-{step}")
    hf.TrainerState(global_step=1000).save_to_json("run/checkpoint-1000/trainer_state.json")
    Path("run/checkpoint-1500").mkdir()  # simulates a checkpoint that is still being written
    hf.ViTImageProcessor(image_mean=models.MEAN, image_std=models.STD).save_pretrained("run")
    early_checkpoint, late_checkpoint = map(find_checkpoint, list_checkpoints("run"))
    assert (early_checkpoint.name, early_checkpoint.history.step, late_checkpoint.history.step) == (
        "run/checkpoint-500",
        500,
        1000,
    )
    assert (
        early_checkpoint.history.training_run == "run"
        and early_checkpoint.history.training_run_id == late_checkpoint.history.training_run_id
    )
    assert torch.equal(load_backbone("run/checkpoint-500").features(IMAGE), load_backbone(tiny_vit).features(IMAGE))
    hf.ViTImageProcessor().save_pretrained("run")
    assert find_checkpoint("run/checkpoint-500").revision != early_checkpoint.revision
    assert list_checkpoints(tiny_vit) == []
    with pytest.raises(harness.BackboneError, match="contains a training run"):
        load_backbone("run")


def test_checkpoint_without_processor_does_not_use_that_of_a_name_in_its_config(tiny_vit):
    models.create_model("vit").save_pretrained("tuned")
    update_json("tuned/config.json", _name_or_path=str(tiny_vit))
    with pytest.raises(harness.BackboneError, match=r"--mean \(mean=\)"):
        load_backbone("tuned")


def save_lora_adapter(model, target_modules, **options):
    peft_model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=target_modules, **options))
    for parameter in peft_model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    peft_model.save_pretrained("run/checkpoint-20")
    return Path("run/checkpoint-20")


def assert_features_match(backbone, expected_tokens):
    torch.testing.assert_close(backbone.features(IMAGE).flatten(0, 1), expected_tokens[0, 1:], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"modules_to_save": ["classifier", "vit.layernorm"], "bias": "lora_only"},
        {
            "use_dora": True,
            "use_rslora": True,
            "rank_pattern": {"v_proj": 3},
            "alpha_pattern": {"1.attention.q_proj": 1},
        },
    ],
)
def test_lora_adapter_features_match_peft(tiny_vit, options):
    model = hf.AutoModelForImageClassification.from_pretrained(tiny_vit)
    lora_directory = save_lora_adapter(model, ["q_proj", "v_proj"], **options)
    assert_features_match(
        load_backbone(lora_directory),
        model.eval().vit(prepare_input(IMAGE, 16), interpolate_pos_encoding=True).last_hidden_state,
    )
    assert find_checkpoint(lora_directory).history.step == 20


def test_lora_adapter_loads_legacy_keys_and_raises_on_missing_or_unexpected_keys(tiny_vit):
    model = hf.AutoModelForImageClassification.from_pretrained(tiny_vit)
    lora_directory = save_lora_adapter(model, ["q_proj"])
    weights_path = lora_directory / "adapter_model.safetensors"
    legacy_state = {
        key.replace("layers", "encoder.layer").replace("q_proj", "attention.query"): tensor.clone()
        for key, tensor in load_file(weights_path).items()
    }
    save_file(legacy_state, weights_path)
    update_json(lora_directory / "adapter_config.json", target_modules=["query"])
    assert_features_match(
        load_backbone(lora_directory),
        model.eval().vit(prepare_input(IMAGE, 16), interpolate_pos_encoding=True).last_hidden_state,
    )
    save_file(
        {key: tensor for key, tensor in legacy_state.items() if ".1.attention.attention.query.lora_B" not in key},
        weights_path,
    )
    with pytest.raises(harness.BackboneError, match="do not match"):
        load_backbone(lora_directory)
    save_file({key.replace("layer.2", "layer.7"): tensor for key, tensor in legacy_state.items()}, weights_path)
    with pytest.raises(harness.BackboneError, match=r"layer\.7.* matches no weight"):
        load_backbone(lora_directory)


def test_lora_base_model_can_be_passed_and_affects_revision():
    base_directory = models.save_model("timm-vit", Path("base"))
    model = models.create_model("timm-vit", dynamic_img_size=True)
    lora_directory = save_lora_adapter(model, ["qkv"])
    with pytest.raises(harness.BackboneError, match="has no base_model_name_or_path"):
        load_backbone(lora_directory)
    assert_features_match(
        load_backbone(base_directory, weights=lora_directory), model.eval().forward_features(prepare_input(IMAGE, 16))
    )
    update_json(lora_directory / "adapter_config.json", base_model_name_or_path="base")
    initial_revision = find_checkpoint(lora_directory).revision
    models.save_model("timm-vit", base_directory, seed=1)
    assert find_checkpoint(lora_directory).revision != initial_revision


def test_open_clip_directory_error_suggests_alternative():
    Path("clip").mkdir()
    Path("clip/open_clip_config.json").write_text("{}")
    with pytest.raises(harness.BackboneError, match=r"open_clip's format.*model\.visual"):
        load_backbone("clip")
