"""Models that need special handling: rotary embeddings, training wrappers, video input and packed patches."""

import re
from pathlib import Path

import pytest
import timm
import torch
import transformers as hf
from torch import nn

import harness
from harness.backbones.options import FeatureSite
from tests.harness.backbones.features.support import (
    IMAGE,
    SelfSupervisedViT,
    assert_features_close,
    load_backbone,
    prepare_square_input,
)
from tests.support import models
from tests.support.models import create_image


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    "name", ["eva02_tiny_patch14_224", "vit_pe_core_tiny_patch16_384", "vit_small_patch16_rope_224"]
)
def test_live_rotary_model_matches_its_saved_checkpoint(name, tmp_path):
    arguments = models.TIMM_VIT | {"depth": 1}
    model = timm.create_model(name, **arguments)
    timm.models.save_for_hf(model, tmp_path, model_args=arguments, safe_serialization=True)
    live_backbone = harness.load_backbone(model)
    assert not live_backbone.geometry.is_fixed_size and torch.equal(
        live_backbone.features(IMAGE), harness.load_backbone(tmp_path).features(IMAGE)
    )


def test_features_of_ddp_compiled_and_peft_models(tmp_path):
    import peft

    model = SelfSupervisedViT()
    expected = load_backbone(model, tap="key").features(IMAGE)
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        wrapped_model = torch.compile(nn.parallel.DistributedDataParallel(model))
        assert torch.equal(load_backbone(wrapped_model, tap="key").features(IMAGE), expected)
        assert load_backbone(wrapped_model, submodule="_orig_mod.module.norm").features(IMAGE).shape == (7, 10, 16)
    finally:
        torch.distributed.destroy_process_group()
    model.blocks[1][2].compile()
    assert torch.equal(load_backbone(model, tap="key").features(IMAGE), expected)

    peft_model = peft.get_peft_model(
        SelfSupervisedViT(), peft.LoraConfig(target_modules=["qkv"], init_lora_weights=False)
    )
    features = load_backbone(peft_model, tap="key").features(IMAGE)
    with peft_model.disable_adapter():
        assert not torch.allclose(load_backbone(peft_model, tap="key").features(IMAGE), features, atol=1e-3)
    assert_features_close(
        features, load_backbone(peft_model.merge_and_unload(), tap="key").features(IMAGE).flatten(0, 1)[None]
    )


def test_video_model_receives_static_clip_at_its_training_size():
    predictor_config = {"pred_hidden_size": 12, "pred_num_attention_heads": 1, "pred_num_hidden_layers": 1}
    model = hf.VJEPA2Model(hf.VJEPA2Config(**models.VIT, **predictor_config, crop_size=96)).eval()
    model.save_pretrained("video")
    backbone = load_backbone("video")
    assert_features_close(backbone.features(IMAGE), model.get_vision_features(prepare_square_input(96)[:, None]))
    assert backbone.geometry.is_fixed_size and backbone.get_layout(FeatureSite()).stride == 16


def load_documented_class(name):
    """Execute the code block of docs/backbones.md that defines the class `name`."""
    manual = (Path(harness.__file__).parents[1] / "docs/backbones.md").read_text("utf-8")
    [source] = [block for block in re.findall(r"```python\n(.*?)```", manual, re.S) if f"class {name}(" in block]
    exec(source, namespace := {"torch": torch})
    return namespace[name]


@pytest.mark.parametrize("family", ["Qwen2VL", "Qwen3VL"])
def test_packed_patch_tower_raises_and_documented_wrapper_works(family):
    vision_config = {"depth": 1, "hidden_size": 32, "num_heads": 2} | (
        {"embed_dim": 32}
        if family == "Qwen2VL"
        else {"intermediate_size": 32, "out_hidden_size": 32, "deepstack_visual_indexes": [0]}
    )
    text_config = models.TEXT | {"num_key_value_heads": 2, "num_hidden_layers": 1}
    config = getattr(hf, f"{family}Config")(vision_config=vision_config, text_config=text_config)
    model = getattr(hf, f"{family}Model")(config).eval()
    with pytest.raises(harness.BackboneError, match="takes no images, only patches"):
        load_backbone(model)
    patch_size = config.vision_config.patch_size
    image = create_image(10 * patch_size, 8 * patch_size)
    processor = hf.Qwen2VLImageProcessor(image_mean=models.MEAN, image_std=models.STD, patch_size=patch_size)
    inputs = processor(image, do_resize=False, return_tensors="pt")
    expected = model.visual(inputs["pixel_values"], inputs["image_grid_thw"]).pooler_output
    backbone = load_backbone(load_documented_class("Packed")(model.visual), size=image.size[::-1])
    assert_features_close(backbone.features(image), expected[None])


def test_video_tower_raises_and_documented_wrapper_works():
    model = hf.VideoMAEModel(hf.VideoMAEConfig(**models.VIT, image_size=96, num_frames=4)).eval()
    with pytest.raises(harness.BackboneError, match="takes no images, only video clips"):
        load_backbone(model)
    tokens = model(prepare_square_input(96)[:, None].expand(-1, 4, -1, -1, -1)).last_hidden_state
    backbone = load_backbone(load_documented_class("StillClip")(model))
    assert_features_close(backbone.features(IMAGE), (tokens[:, :36] + tokens[:, 36:]) / 2)


def test_hiera_mae_tokens_are_in_raster_order():
    config = hf.HieraConfig(embed_dim=8, depths=[1, 1, 2, 1], num_heads=[1, 1, 2, 2], num_query_pool=2)
    model = hf.HieraModel(config).eval()
    expected = model(prepare_square_input(224), output_hidden_states=True).reshaped_hidden_states[-1]
    assert_features_close(load_backbone(model).features(IMAGE), expected.flatten(1, 2))


def test_transformers_model_may_name_its_input_freely():
    class Encoder(hf.PreTrainedModel):
        def __init__(self, config):
            super().__init__(config)
            self.trunk = SelfSupervisedViT()

        def forward(self, x):
            features = self.trunk.forward_features(x)
            return features["class"], features["patches"]

    model = Encoder(hf.PretrainedConfig())
    assert_features_close(load_backbone(model).features(IMAGE), model(models.prepare_input(IMAGE, 16))[1])


def test_timm_dinov3_convnext_applies_its_final_norm_to_every_cell():
    arguments = {"depths": (1, 1, 1, 1), "dims": (8, 8, 8, 16)}
    model = timm.create_model("convnext_tiny.dinov3_lvd1689m", **arguments).eval()
    nn.init.normal_(model.head.norm.weight)
    cells = model.forward_features(models.prepare_input(IMAGE, 32)).flatten(2).mT
    expected = nn.functional.layer_norm(cells, (16,), model.head.norm.weight, model.head.norm.bias, 1e-6)
    timm.models.save_for_hf(model, "saved", model_args=arguments, safe_serialization=True)
    for source in (model, "saved", hf.AutoModel.from_pretrained("saved")):
        assert_features_close(load_backbone(source).features(IMAGE), expected)
