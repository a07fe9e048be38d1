"""Load raw weight files in the formats of DINO, DINOv2, DINOv3, MAE, MoCo, timm and Lightning training scripts."""

import argparse
import collections
import copy
import re
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import harness
from harness.backbones.checkpoints.discovery import find_checkpoint
from harness.backbones.options import ParsedOptions
from tests.support import models
from tests.support.models import create_image, prepare_input

IMAGE = create_image(112, 80)
MEAN_STD_OPTIONS = {"mean": models.MEAN, "std": models.STD}
TINY_VIT_ARGUMENTS = {"embed_dim": 32, "depth": 3, "num_heads": 2}


def load_backbone(architecture, weights, **options):
    return harness.load_backbone(architecture, weights=weights, check_grid=False, **options)


def save_weights(content, path="weights.pth", **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    torch.save(content, path, **options)
    return path


def add_prefix(prefix, state):
    return {prefix + key: tensor for key, tensor in state.items()}


def add_parameter_noise(model):
    """Add noise, because the ones and zeros of a newly initialized model would hide a swapped norm or bias."""
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


def assert_features_match(backbone, expected_tokens):
    features = backbone.features(IMAGE).flatten(0, 1)
    torch.testing.assert_close(features, expected_tokens[0, -len(features) :], atol=2e-4, rtol=2e-4)


def create_vit(name="vit_tiny_patch16_224", **arguments):
    return add_parameter_noise(timm.create_model(name, **TINY_VIT_ARGUMENTS | arguments, dynamic_img_size=True))


def save_timm_architecture(name="vit_tiny_patch16_224", **arguments):
    model = timm.create_model(name, **TINY_VIT_ARGUMENTS | arguments)
    timm.models.save_for_hf(
        model, Path("architecture"), model_args=TINY_VIT_ARGUMENTS | arguments, safe_serialization=True
    )
    Path("architecture/model.safetensors").unlink()
    return "architecture"


def save_transformers_architecture(config):
    config.save_pretrained("architecture")
    return "architecture"


STATE_A, STATE_B = (models.PatchEmbedder(seed).state_dict() for seed in (1, 2))


@pytest.mark.parametrize(
    ("content", "default_part", "other_part"),
    [
        (
            {"student": add_prefix("module.backbone.", STATE_B), "teacher": add_prefix("backbone.", STATE_A)},
            "teacher.backbone",
            "student",
        ),
        ({"state_dict": STATE_B, "state_dict_ema": STATE_A}, "state_dict_ema", "state_dict"),
        (
            {"state_dict": add_prefix("module.encoder_k.", STATE_B) | add_prefix("module.encoder_q.", STATE_A)},
            "encoder_q",
            "encoder_k",
        ),
        (
            add_prefix("momentum_encoder.", STATE_B) | add_prefix("base_encoder.", STATE_A),
            "base_encoder",
            "momentum_encoder",
        ),
        (
            {"current_model_state": STATE_B, "state_dict": add_prefix("net._orig_mod.", STATE_A)},
            "state_dict.net",
            "current_model_state",
        ),
        (STATE_B | add_prefix("ema.module.", STATE_A), "ema.module", "."),
    ],
)
def test_default_part_follows_priority_and_part_option_overrides_it(content, default_part, other_part):
    module, path = models.PatchEmbedder(0), save_weights(content)
    initial_state = copy.deepcopy(module.state_dict())
    backbone = load_backbone(module, path, **MEAN_STD_OPTIONS)
    assert_features_match(backbone, models.PatchEmbedder(1)(prepare_input(IMAGE, 16)).flatten(2).mT)
    selected, unselected = backbone.network.assumptions[0].split(" It also holds ")
    assert default_part in selected and other_part in unselected
    assert_features_match(
        load_backbone(module, path, part=other_part, **MEAN_STD_OPTIONS),
        models.PatchEmbedder(2)(prepare_input(IMAGE, 16)).flatten(2).mT,
    )
    torch.testing.assert_close(module.state_dict(), initial_state, atol=0, rtol=0)


def test_ambiguous_or_invalid_part_raises():
    path = save_weights({"left": STATE_A, "right": STATE_B})
    with pytest.raises(harness.BackboneError, match=r"'left', 'right'.*--part"):
        load_backbone(models.PatchEmbedder(), path)
    with pytest.raises(harness.BackboneError, match="'teacher', but the parts of the file that match"):
        load_backbone(models.PatchEmbedder(), path, part="teacher")
    with pytest.raises(harness.BackboneError, match="requires --weights"):
        harness.load_backbone(models.PatchEmbedder(), part="left")


def test_copy_that_calls_original_module_raises():
    module = models.PatchEmbedder()
    module.forward = lambda pixels: module.project(pixels)
    with pytest.raises(harness.BackboneError, match="still calls the original"):
        load_backbone(module, save_weights(STATE_A))


@pytest.mark.parametrize("family", ["vit", "dinov3-vit", "siglip", "resnet", "timm-eva"])
def test_weight_file_matches_checkpoint_directory(family):
    model = add_parameter_noise(models.create_model(family, 1))
    directory = models.save_model(family, Path("trained"), model=model)
    architecture = models.save_model(family, Path("other"))
    expected = harness.load_backbone(directory, check_grid=False)
    for path in (
        save_weights({"state_dict": add_prefix("module.", model.state_dict())}),
        directory / "model.safetensors",
    ):
        backbone = load_backbone(architecture, path)
        assert torch.equal(backbone.features(IMAGE), expected.features(IMAGE))
    assert backbone.compute_fingerprint() == expected.compute_fingerprint()


def test_live_transformers_model_accepts_saved_key_format(tiny_vit):
    backbone = load_backbone(models.create_model("vit", 5), tiny_vit / "model.safetensors", **MEAN_STD_OPTIONS)
    assert_features_match(
        backbone,
        models.create_model("vit").vit(prepare_input(IMAGE, 16), interpolate_pos_encoding=True).last_hidden_state,
    )


@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_original_dinov2_keys_load_with_chunks_registers_and_different_image_size(library):
    name = "vit_small_patch14_reg4_dinov2"
    model = create_vit(name, img_size=98)
    state = {
        re.sub(r"^blocks\.(\d)", lambda match: f"blocks.{int(match[1]) // 2}.{match[1]}", key): tensor
        for key, tensor in model.state_dict().items()
    }
    class_position_embedding = torch.randn(1, 1, 32)  # the original DINOv2 has one, and timm's does not
    state["pos_embed"] = torch.cat([class_position_embedding, state["pos_embed"]], 1)
    state["cls_token"] = state["cls_token"] - class_position_embedding
    state |= {"register_tokens": state.pop("reg_token"), "mask_token": torch.zeros(1, 32)}
    path = save_weights({"teacher": add_prefix("backbone.", state) | {"dino_head.mlp.0.weight": torch.ones(4, 32)}})
    config = hf.Dinov2WithRegistersConfig(**models.VIT, patch_size=14, image_size=518)
    architecture = save_timm_architecture(name) if library == "timm" else save_transformers_architecture(config)
    assert_features_match(
        load_backbone(architecture, path, **MEAN_STD_OPTIONS), model.forward_features(prepare_input(IMAGE, 14))
    )
    config_without_registers = hf.Dinov2Config(**models.VIT, patch_size=14)
    architecture = (
        save_timm_architecture("vit_small_patch14_dinov2")
        if library == "timm"
        else save_transformers_architecture(config_without_registers)
    )
    with pytest.raises(harness.BackboneError, match=r"unexpected backbone keys.*reg"):
        load_backbone(architecture, path, **MEAN_STD_OPTIONS)


@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_original_dinov3_keys_load(library):
    name = "vit_small_patch16_dinov3_qkvb"
    model = create_vit(name)
    state = {"mask_token": torch.zeros(1, 32), "rope_embed.periods": 100 ** (torch.arange(4) / 4)}
    for key, tensor in model.state_dict().items():
        state[re.sub(r"gamma_(\d)", r"ls\1.gamma", key).replace("reg_token", "storage_tokens")] = tensor
    for attention_prefix in (f"blocks.{block_index}.attn." for block_index in range(3)):
        biases = state.pop(attention_prefix + "q_bias"), torch.randn(32), state.pop(attention_prefix + "v_bias")
        state[attention_prefix + "qkv.bias"] = torch.cat(biases)
        state[attention_prefix + "qkv.bias_mask"] = torch.tensor([1.0, 0, 1]).repeat_interleave(32)
    config = hf.DINOv3ViTConfig(**models.VIT | {"intermediate_size": 128}, num_register_tokens=4)
    architecture = save_timm_architecture(name) if library == "timm" else save_transformers_architecture(config)
    assert_features_match(
        load_backbone(architecture, save_weights(state), **MEAN_STD_OPTIONS),
        model.forward_features(prepare_input(IMAGE, 16)),
    )
    with pytest.raises(harness.BackboneError, match="rotary"):
        load_backbone(architecture, save_weights(state | {"rope_embed.periods": torch.ones(4)}), **MEAN_STD_OPTIONS)
    if library == "timm":
        with pytest.raises(harness.BackboneError, match=r"unexpected backbone keys.*qkv\.bias"):
            load_backbone(save_timm_architecture("vit_small_patch16_dinov3"), save_weights(state))


def test_mae_decoder_is_ignored_and_fine_tuned_variant_has_no_final_norm():
    model, architecture = create_vit(num_classes=0), save_timm_architecture()
    decoder_state = {"mask_token": torch.ones(1, 1, 16), "decoder_pos_embed": torch.ones(1, 197, 16)}
    decoder_state["decoder_blocks.0.norm1.weight"] = torch.ones(16)
    backbone = load_backbone(
        architecture, save_weights({"model": model.state_dict() | decoder_state}), **MEAN_STD_OPTIONS
    )
    assert_features_match(backbone, model.forward_features(prepare_input(IMAGE, 16)))
    assert "decoder_blocks" in " ".join(backbone.network.notes)
    fine_tuned_model = create_vit(num_classes=7, global_pool="avg")
    assert_features_match(
        load_backbone(architecture, save_weights(fine_tuned_model.state_dict()), **MEAN_STD_OPTIONS),
        fine_tuned_model.forward_features(prepare_input(IMAGE, 16)),
    )


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({"depth": 4}, r"unexpected backbone keys.*blocks\.3"),
        ({"init_values": 0.1}, r"unexpected backbone keys.*ls1"),
        ({"pre_norm": True}, r"unexpected backbone keys.*norm_pre"),
        ({"depth": 2}, r"is missing weights.*blocks\.2"),
        ({"qkv_bias": False}, r"is missing weights.*qkv\.bias"),
        ({"patch_size": 8, "img_size": 112}, r"mismatched shapes.*patch_embed"),
        ({"embed_dim": 16}, "mismatched shapes"),
    ],
)
def test_weights_of_different_architecture_raise(arguments, expected_message):
    with pytest.raises(harness.BackboneError, match=expected_message):
        load_backbone(save_timm_architecture(), save_weights(create_vit(**arguments).state_dict()))


def test_incomplete_teacher_is_not_replaced_by_student(tiny_vit):
    state = load_file(tiny_vit / "model.safetensors")
    incomplete_state = {key: tensor for key, tensor in state.items() if key != "vit.encoder.layer.1.output.dense.bias"}
    with pytest.raises(harness.BackboneError, match="is missing weights"):
        load_backbone(tiny_vit, save_weights({"teacher": incomplete_state, "student": state}))
    with pytest.raises(harness.BackboneError, match="unexpected backbone keys"):
        load_backbone(tiny_vit, save_weights(state | {"vit.encoder.layer.3.output.dense.bias": torch.ones(32)}))


def test_moco_vit_small_requires_12_attention_heads():
    path = save_weights(
        {"arch": "vit_small", "state_dict": add_prefix("module.base_encoder.", create_vit().state_dict())}
    )
    with pytest.raises(harness.BackboneError, match="12 attention heads"):
        load_backbone(save_timm_architecture(), path)


def test_normalization_precedence_for_timm_architecture_name():
    model = add_parameter_noise(timm.create_model("test_vit", dynamic_img_size=True))
    state, timm_default_mean = model.state_dict(), (0.5, 0.5, 0.5)
    assumed_normalization = load_backbone("test_vit", save_weights(state)).network.normalization
    assert (
        model.pretrained_cfg["mean"] == timm_default_mean
        and assumed_normalization.mean == (0.485, 0.456, 0.406)
        and "none" in assumed_normalization.origin
    )
    backbone = load_backbone("test_vit", save_weights(state), **MEAN_STD_OPTIONS)
    assert_features_match(backbone, model.forward_features(prepare_input(IMAGE, 16)))
    assert not backbone.network.normalization.overrides_checkpoint
    assert load_backbone("test_vit.r160_in1k", save_weights(state)).network.normalization.mean == timm_default_mean
    timm_checkpoint = {"arch": "test_vit", "version": 2, "state_dict": state}
    path = save_weights(timm_checkpoint | {"args": argparse.Namespace(model="test_vit", mean=None, std=None)})
    assert load_backbone("test_vit", path).network.normalization.mean == timm_default_mean
    path = save_weights(timm_checkpoint | {"args": argparse.Namespace(model="test_vit", mean=[0.25], std=models.STD)})
    assert load_backbone("test_vit", path).network.normalization.mean == (0.25, 0.25, 0.25)
    assert load_backbone("test_vit", path, **MEAN_STD_OPTIONS).network.normalization.overrides_checkpoint


class MaliciousObject:
    def __reduce__(self):
        return Path.touch, (Path("executed").absolute(),)


class MaliciousSettings(dict):
    def __setstate__(self, state):
        Path("executed").touch()


@pytest.mark.parametrize("options", [{}, {"_use_new_zipfile_serialization": False}, {"pickle_protocol": 4}])
def test_unknown_pickled_objects_are_not_executed_and_do_not_prevent_loading(options):
    settings = MaliciousSettings(rate=np.float32(0.1), out=Path("out"), seen={1}, layer=torch.nn.ReLU)
    settings.parent = settings
    metadata = {
        "hyper_parameters": settings,
        "args": argparse.Namespace(payload=MaliciousObject()),
        Path("key"): np.ones(2),
    }
    metadata |= {"global_step": np.int64(70), "epoch": 3, "log": collections.defaultdict(list, a=[1])}
    path = save_weights(
        {"state_dict": dict(models.PatchEmbedder(1).named_parameters())} | metadata, "last.ckpt", **options
    )
    backbone = load_backbone(models.PatchEmbedder(), path, **MEAN_STD_OPTIONS)
    assert_features_match(backbone, models.PatchEmbedder(1)(prepare_input(IMAGE, 16)).flatten(2).mT)
    assert backbone.network.history.step == 70 and not Path("executed").exists()
    torch.load(path, weights_only=False)
    assert Path("executed").exists()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_file_without_state_dict_raises():
    torch.jit.script(torch.nn.Linear(2, 2)).save("program.pt")
    Path("truncated.pth").write_bytes(Path(save_weights(STATE_A)).read_bytes()[:900])
    save_weights(models.PatchEmbedder(), "module.pt")
    expected_messages = {
        "program.pt": "TorchScript",
        "truncated.pth": "not a complete file",
        "module.pt": "no state dict",
    }
    for path, expected_message in (expected_messages | {"missing.pth": "does not exist"}).items():
        with pytest.raises(harness.BackboneError, match=expected_message):
            load_backbone("resnet18", path)


def test_invalid_model_argument_error_suggests_correction():
    for model, expected_message in (
        (save_weights(STATE_A), "--weights"),
        ("resnet18.a1_in1k", "timm/resnet18.a1_in1k"),
    ):
        with pytest.raises(harness.BackboneError, match=expected_message):
            harness.load_backbone(model)
    with pytest.raises(harness.BackboneError, match=r"Similar names are .*resnet18"):
        load_backbone("resnt18", save_weights(STATE_A))


def test_revision_depends_only_on_inputs_that_affect_features():
    def compute_revision(content, architecture="resnet18", part=None):
        return find_checkpoint(architecture, ParsedOptions(weights=Path(save_weights(content)), part=part)).revision

    base_revision = compute_revision({"model": STATE_A})
    assert (
        compute_revision({"model": STATE_A, "optimizer": {"state": {"0": STATE_B}, "param_groups": []}, "epoch": 2})
        == base_revision
    )
    changed_revisions = [
        compute_revision({"model": STATE_B}),
        compute_revision({"model": STATE_A}, "resnet34"),
        compute_revision({"model": STATE_A}, part="model"),
    ]
    changed_revisions.append(compute_revision({"model": STATE_A, "args": argparse.Namespace(**MEAN_STD_OPTIONS)}))
    assert len({base_revision, *changed_revisions}) == 5


@pytest.mark.parametrize(
    ("path", "name", "step", "run"),
    [
        ("dino/checkpoint0040.pth", None, 40, "dino"),
        ("v2/eval/training_12499/teacher_checkpoint.pth", "v2/training_12499/teacher_checkpoint.pth", 12499, "v2"),
        ("moco/checkpoint_0199.pth.tar", None, 199, "moco"),
        (
            "p/lightning_logs/version_1/checkpoints/epoch=3-step=80.ckpt",
            "p/version_1/epoch=3-step=80.ckpt",
            80,
            "p/version_1",
        ),
        ("own/checkpoints/500.safetensors", "own/500.safetensors", 500, "own"),
        ("zoo/dinov2_vits14_pretrain.pth", None, None, None),
        ("zoo/model_0.85.pt", None, None, None),
        ("4711/resnet18.pth", None, None, None),
        ("zoo/vit_model_224.pth", None, None, None),
        ("zoo/model_2024-05-01.pth", None, None, None),
        ("zoo/checkpoint_20240501.pth", None, None, None),
        ("own/step_10_000.pt", None, 10_000, "own"),
        ("own/model_0004999.pth", None, 4999, "own"),
        ("own/epoch=3-val_loss=0.25.ckpt", None, 3, "own"),
        ("own/best_mIoU_iter_8000.pth", None, 8000, "own"),
        ("own/lr0.01_epoch20.pth", None, 20, "own/lr0_01"),
        ("zoo/mae_ep800.pth", None, 800, "zoo/mae"),
    ],
)
def test_step_and_run_are_inferred_from_path(path, name, step, run):
    save_weights(STATE_A, path)
    if path.endswith("safetensors"):
        save_file(STATE_A, path)
    checkpoint = find_checkpoint("resnet18", ParsedOptions(weights=Path(path)))
    assert (checkpoint.name, checkpoint.history.step, checkpoint.history.training_run) == (
        name or (Path(path).name if step is None else path),
        step,
        run,
    )
    assert (checkpoint.history.training_run_id is None) == (step is None)


def test_run_id_distinguishes_same_name_runs_and_home_directory_name_is_omitted(monkeypatch):
    paths = "a/run/step_1.pt", "a/run/step_2.pt", "b/run/step_1.pt"
    step_1_history, step_2_history, other_run_history = (
        find_checkpoint("resnet18", ParsedOptions(weights=Path(save_weights(STATE_A, path)))).history for path in paths
    )
    assert step_1_history.training_run_id == step_2_history.training_run_id != other_run_history.training_run_id
    monkeypatch.setenv("HOME", str(Path("alice").absolute()))
    checkpoint = find_checkpoint("resnet18", ParsedOptions(weights=Path(save_weights(STATE_A, "alice/step_1.pt"))))
    assert "alice" not in f"{checkpoint.name} {checkpoint.history}"


def test_files_with_a_stored_epoch_are_one_run_only_if_their_names_agree():
    paths = "zoo/dino.pth", "zoo/mae.pth", "zoo/checkpoint.pth", "zoo/checkpoint0040.pth", "zoo/last.ckpt"
    options = (ParsedOptions(weights=Path(save_weights({"model": STATE_A, "epoch": 41}, path))) for path in paths)
    runs = [find_checkpoint("resnet18", file_options).history.training_run for file_options in options]
    assert runs == ["run/dino", "run/mae", "run", "zoo", "run"]


def test_mmengine_file_has_the_averaged_weights_in_state_dict():
    raw_state = {"steps": torch.tensor(9)} | add_prefix("module.backbone.", STATE_B)
    path = save_weights({"state_dict": add_prefix("backbone.", STATE_A), "ema_state_dict": raw_state})
    backbone = load_backbone(models.PatchEmbedder(), path, **MEAN_STD_OPTIONS)
    assert_features_match(backbone, models.PatchEmbedder(1)(prepare_input(IMAGE, 16)).flatten(2).mT)


def test_teacher_that_lacks_a_block_raises():
    state = create_vit().state_dict()
    path = save_weights({"student": state, "teacher": {k: v for k, v in state.items() if "blocks.2" not in k}})
    with pytest.raises(harness.BackboneError, match=r"is missing weights.*blocks\.2"):
        load_backbone(save_timm_architecture(), path)
    assert load_backbone("architecture", path, part="student").depth == 3


@pytest.mark.parametrize("is_module_compiled", [False, True])
def test_keys_of_individually_compiled_blocks_load(is_module_compiled):
    model, architecture = create_vit(), create_vit()
    expected = model.forward_features(prepare_input(IMAGE, 16))
    compiled_model = architecture if is_module_compiled else model
    compiled_model.blocks[1] = torch.compile(compiled_model.blocks[1])
    assert_features_match(load_backbone(architecture, save_weights(model.state_dict()), **MEAN_STD_OPTIONS), expected)


class RoutedEmbedder(models.PatchEmbedder):
    def __init__(self, is_python_branch):
        super().__init__()
        self.experts, self.router = torch.nn.Parameter(torch.randn(2, 12)), torch.nn.Linear(12, 2, bias=False)
        self.is_python_branch = is_python_branch

    def forward(self, pixels):
        cells = self.project(pixels).movedim(1, 3)
        choices = self.router(cells).argmax(-1)
        return cells * self.experts[choices.max().item() if self.is_python_branch else choices]


@pytest.mark.parametrize("is_python_branch", [False, True])
def test_missing_weight_raises_although_argmax_hides_its_nan(is_python_branch):
    model = RoutedEmbedder(is_python_branch)
    path = save_weights({key: tensor for key, tensor in model.state_dict().items() if "router" not in key})
    with pytest.raises(harness.BackboneError, match=r"is missing weights.*router"):
        load_backbone(model, path)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_quantized_weights_raise(dtype):
    state = STATE_A | {"project.weight": (STATE_A["project.weight"] * 1000).to(dtype)}
    save_file(add_prefix("model.", state) | {"scales.project": torch.tensor(0.001)}, "weights.safetensors")
    with pytest.raises(harness.BackboneError, match="quantized"):
        load_backbone(models.PatchEmbedder(), "weights.safetensors")


@pytest.mark.parametrize("has_spatial_axes", [False, True])
def test_position_embedding_of_a_non_square_grid_raises(has_spatial_axes):
    def save_with_grid(grid_shape):
        table = timm.layers.build_sincos2d_pos_embed(grid_shape, 32)[None]
        table = table.unflatten(1, grid_shape) if has_spatial_axes else torch.cat([table[:, :1], table], 1)
        return save_weights(create_vit().state_dict() | {"pos_embed": table})

    with pytest.raises(harness.BackboneError, match=r"7 × 28 grid|\(1, 7, 28, 32\)"):
        load_backbone(save_timm_architecture(), save_with_grid((7, 28)))
    assert has_spatial_axes or load_backbone("architecture", save_with_grid((14, 14))).depth == 3


def test_original_dinov2_file_gives_equal_features_in_timm_and_transformers():
    name = "vit_small_patch14_dinov2"
    path = save_weights(create_vit(name).state_dict() | {"mask_token": torch.zeros(1, 32)})
    timm_backbone = load_backbone(save_timm_architecture(name), path, **MEAN_STD_OPTIONS)
    hf.Dinov2Config(**models.VIT, patch_size=14, image_size=518).save_pretrained("dinov2")
    assert_features_match(
        timm_backbone, load_backbone("dinov2", path, **MEAN_STD_OPTIONS).features(IMAGE).flatten(0, 1)[None]
    )


def test_shape_mismatch_in_a_timm_checkpoint_names_the_weight():
    save_file(create_vit(mlp_ratio=2).state_dict(), Path(save_timm_architecture(), "model.safetensors"))
    with pytest.raises(harness.BackboneError, match=r"size mismatch for blocks\.0\.mlp"):
        harness.load_backbone("architecture")
