import json
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load_file, save_file

import harness
from harness.data.study_models import STUDY_MODELS, resolve_repo_id
from tests.support import models
from tests.support.models import create_image, prepare_input

IMAGE = create_image(160, 112)
MEAN_STD_OPTIONS = {"mean": models.MEAN, "std": models.STD}


def assert_features_close(actual, expected):
    torch.testing.assert_close(actual.flatten(0, 1), expected, atol=1e-4, rtol=1e-4)


def test_short_names_resolve_to_hub_ids():
    assert (
        resolve_repo_id("facebook/dinov3-vitb16")
        == resolve_repo_id("dinov3-vitb16")
        == "facebook/dinov3-vitb16-pretrain-lvd1689m"
    )
    assert [resolve_repo_id(model.short_name) for model in STUDY_MODELS] == [model.repo for model in STUDY_MODELS]
    assert (
        len({model.repo for model in STUDY_MODELS}) == 9 and resolve_repo_id("lab/dinov3-vitb16") == "lab/dinov3-vitb16"
    )


def test_final_norm_applies_only_to_last_layer(tiny_vit):
    output = models.create_model("vit").vit(
        prepare_input(IMAGE, 16), interpolate_pos_encoding=True, output_hidden_states=True
    )
    expected_tokens = {0: output.hidden_states[1], -2: output.hidden_states[2], 2: output.last_hidden_state}
    for layer, tokens in (expected_tokens | {-1: output.last_hidden_state}).items():
        assert_features_close(harness.load_backbone(tiny_vit, layer=layer).features(IMAGE), tokens[0, 1:])
    with pytest.raises(harness.BackboneError, match="layers are 0 to 2"):
        harness.load_backbone(tiny_vit, layer=3)


@pytest.mark.parametrize("family", ["vit", "clip", "timm-vit", "timm-beit"])
def test_taps_equal_attention_inputs(family, monkeypatch):
    if family == "timm-beit":
        model = timm.create_model("beit_base_patch16_224", **models.TIMM_VIT)
        for block in model.blocks:
            block.attn.q_bias.data.normal_(), block.attn.v_bias.data.normal_()
    else:
        model = models.create_model(family)
    original_attention, attention_inputs = torch.nn.functional.scaled_dot_product_attention, []
    monkeypatch.setattr(
        torch.nn.functional,
        "scaled_dot_product_attention",
        lambda *args, **kwargs: attention_inputs.append(args[:3]) or original_attention(*args, **kwargs),
    )
    # With a tap, the forward pass would stop before the attention call that is recorded here.
    default_backbone = harness.load_backbone(model)
    attention_inputs.clear()
    default_backbone.features(IMAGE)
    for tap, attention_input in zip(("query", "key", "value"), attention_inputs[1], strict=True):
        backbone = harness.load_backbone(model, layer=1, tap=tap)
        assert_features_close(backbone.features(IMAGE), attention_input[0, :, 1:].transpose(0, 1).flatten(1))


def test_key_tap_precedes_rotary_embedding():
    model = models.create_model("dinov3-vit")
    block = next(module for module in model.modules() if hasattr(module, "attention"))
    expected = block.attention.k_proj(block.norm1(model.embeddings(prepare_input(IMAGE, 16))))[0, 5:]
    assert_features_close(
        harness.load_backbone(model, layer=0, tap="key", **MEAN_STD_OPTIONS).features(IMAGE), expected
    )


@pytest.mark.parametrize("family", ["resnet", "swin", "timm-swin"])
def test_tap_without_grid_raises(family):
    with pytest.raises(harness.BackboneError, match="Cannot read the key"):
        harness.load_backbone(models.create_model(family), tap="key")


@pytest.mark.parametrize("family", ["mae", "swin", "resnet", "depth-anything", "timm-vit", "timm-swin"])
def test_live_module_matches_checkpoint_and_state_is_restored(family, tmp_path):
    model = models.create_model(family).to(torch.bfloat16).train()
    next(model.children()).eval()
    checkpoint_backbone = harness.load_backbone(models.save_model(family, tmp_path / "saved", model=model))

    def capture_state():
        attributes = [
            {name: value for name, value in vars(module).items() if not name.startswith("_")}
            for module in model.modules()
        ]
        hook_counts = [len(module._forward_hooks) + len(module._forward_pre_hooks) for module in model.modules()]
        tensors = [
            (tensor.dtype, tensor.data_ptr(), tensor.requires_grad, float(tensor.detach().sum()))
            for tensor in (*model.parameters(), *model.buffers())
        ]
        return repr(attributes), hook_counts, tensors, torch.get_rng_state().tolist()

    initial_state = capture_state()
    torch.testing.assert_close(
        harness.load_backbone(model, **MEAN_STD_OPTIONS).features(IMAGE), checkpoint_backbone.features(IMAGE)
    )
    with torch.inference_mode():
        harness.load_backbone(model, layer=0).features(IMAGE)
    with pytest.raises(harness.BackboneError):
        harness.load_backbone(model, layer=99)
    assert capture_state() == initial_state


def test_live_module_uses_checkpoint_normalization_and_tower_uses_family_default(tiny_vit):
    live_model = hf.AutoModelForImageClassification.from_pretrained(tiny_vit)
    assert torch.equal(
        harness.load_backbone(live_model).features(IMAGE), harness.load_backbone(tiny_vit).features(IMAGE)
    )
    tower_backbone = harness.load_backbone(models.create_model("clip").vision_model)
    assert tower_backbone.network.normalization.mean == pytest.approx(hf.image_utils.OPENAI_CLIP_MEAN, abs=1e-5)


def test_checkpoint_without_processor_requires_mean_and_std():
    models.create_model("vit").save_pretrained("no-processor")
    with pytest.raises(harness.BackboneError, match="mean and std"):
        harness.load_backbone("no-processor")
    assert harness.load_backbone("no-processor", **MEAN_STD_OPTIONS).features(IMAGE).shape == (7, 10, 32)


def test_bgr_channel_order_of_processor_is_applied():
    models.create_model("vit").save_pretrained("bgr")
    hf.MobileViTImageProcessor().save_pretrained("bgr")
    pixels = torch.tensor(np.asarray(IMAGE)[..., ::-1] / 255).float().permute(2, 0, 1)[None]
    expected = models.create_model("vit").vit(pixels, interpolate_pos_encoding=True).last_hidden_state[0, 1:]
    assert_features_close(harness.load_backbone("bgr").features(IMAGE), expected)


@pytest.mark.parametrize(
    ("family", "key_fragment"), [("vit", "1."), ("clip", "vision_model.encoder"), ("timm-vit", "blocks.1")]
)
def test_checkpoint_with_renamed_keys_raises(family, key_fragment):
    weights_path = models.save_model(family, Path("renamed")) / "model.safetensors"
    save_file(
        {
            f"old.{key}x" if key_fragment in key else key: tensor.clone()
            for key, tensor in load_file(weights_path).items()
        },
        weights_path,
        {"format": "pt"},
    )
    with pytest.raises(harness.BackboneError, match=r"is missing weights|cannot be loaded"):
        harness.load_backbone("renamed")


def test_half_precision_checkpoint_runs_in_float32():
    model = models.create_model("vit").half()
    model.vit.layernorm.weight.data.fill_(60_000)  # overflows float16
    features = harness.load_backbone(models.save_model("vit", Path("half"), model=model)).features(IMAGE)
    assert features.isfinite().all() and features.abs().max() > 65_504


@pytest.mark.parametrize(
    "convert_layout", [lambda x: x, lambda x: x.permute(0, 2, 3, 1), lambda x: x.flatten(2).mT, lambda x: [x, x]]
)
def test_custom_function_may_return_any_standard_layout(convert_layout):
    model = models.PatchEmbedder()
    features = harness.load_backbone(lambda pixels: convert_layout(model(pixels)), **MEAN_STD_OPTIONS).features(IMAGE)
    assert_features_close(features, model(prepare_input(IMAGE, 16))[0].flatten(1).T)


def test_function_runs_training_module_in_eval_mode_and_restores_it():
    model = torch.nn.Sequential(models.PatchEmbedder(), torch.nn.BatchNorm2d(12), torch.nn.Dropout()).train()
    features = harness.load_backbone(lambda pixels: model(pixels), **MEAN_STD_OPTIONS).features(IMAGE)
    assert model[1].num_batches_tracked == 0 and all(module.training for module in model.modules())
    assert_features_close(features, model.eval()(prepare_input(IMAGE, 16))[0].flatten(1).T)


def test_bound_method_and_autocast_wrapper_do_not_change_features():
    model = models.create_model("timm-vit")
    expected = harness.load_backbone(model).features(IMAGE)
    assert torch.equal(harness.load_backbone(model.forward_features).features(IMAGE), expected)
    model = models.create_model("dinov2")
    expected = harness.load_backbone(model).features(IMAGE)
    model._original_forward = model.forward  # simulates `Accelerator.prepare`
    model.forward = wrapped_forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
    assert torch.equal(harness.load_backbone(model).features(IMAGE), expected) and model.forward is wrapped_forward


@pytest.mark.parametrize("mode", ["L", "P", "CMYK", "RGBA", "I;16"])
def test_image_modes_are_converted_to_rgb(mode):
    backbone, gray_image = harness.load_backbone(models.PatchEmbedder()), IMAGE.convert("L")
    image = (
        Image.fromarray(np.asarray(gray_image).astype(np.uint16) * 257) if mode == "I;16" else gray_image.convert(mode)
    )
    assert torch.equal(backbone.features(image), backbone.features(gray_image.convert("RGB")))


def test_size_option_resizes_image_that_exceeds_native_size_limit(tiny_vit):
    large_image = Image.new("RGB", (4000, 3000))
    assert harness.load_backbone(tiny_vit, size=(64, 100)).features(large_image).shape == (4, 7, 32)
    with pytest.raises(harness.HarnessError, match="over the limit"):
        harness.load_backbone(tiny_vit).features(large_image)


def test_text_model_raises_before_weights_are_read():
    hf.BertConfig().save_pretrained("text")
    with pytest.raises(harness.BackboneError, match="not a vision model"):
        harness.load_backbone("text")


def test_remote_code_runs_only_if_trusted(tmp_path):
    directory, marker_path = models.save_model("dino", Path("custom")), tmp_path / "executed"
    (directory / "custom.py").write_text(
        f"import pathlib\nimport transformers\npathlib.Path({str(marker_path)!r}).touch()\n"
        "class Config(transformers.ViTConfig):\n    model_type = 'custom'\n"
        "class Model(transformers.ViTModel):\n    config_class = Config\n"
    )
    save_file(models.create_model("dino").state_dict(), directory / "model.safetensors", {"format": "pt"})
    config = json.loads((directory / "config.json").read_text())
    config |= {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}}
    (directory / "config.json").write_text(json.dumps(config))
    with pytest.raises(harness.BackboneError, match="--trust-remote-code"):
        harness.load_backbone(directory)
    assert not marker_path.exists()
    assert harness.load_backbone(directory, trust_remote_code=True).features(IMAGE).shape == (14, 20, 32)
    assert marker_path.exists()
