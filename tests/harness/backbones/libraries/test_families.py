"""Check every model family against the same contract. Expected values come from the libraries' forward passes."""

import numpy as np
import pytest
import timm
import torch
import transformers as hf
from PIL import Image

import harness
from harness.backbones.backbone import Batch
from harness.data.study_models import STUDY_MODELS
from tests.support import models
from tests.support.models import create_image, prepare_input

STRIDES = {
    "dino": 8,
    "dinov2": 14,
    "dinov2-registers": 14,
    "timm-registers": 14,
    "timm-eva": 14,
    "clip": 32,
    "detr": 32,
}
STRIDES |= {family: 32 for family in models.FAMILIES if family.split("-")[-1] in ("convnext", "resnet", "swin")}
STRIDES["depth-anything"] = 14
LEADING_TOKEN_COUNTS = {"deit": 2, "dinov2-registers": 5, "dinov3-vit": 5, "siglip": 0, "swin": 0}


@torch.no_grad()
def compute_expected_features(family, pixels, stride):
    rows, cols = pixels.shape[2] // stride, pixels.shape[3] // stride
    if family in models.TIMM:
        dynamic_size_arguments = {"timm-swin": {"strict_img_size": False}, "timm-resnet": {}, "timm-convnext": {}}
        model = models.create_model(family, **dynamic_size_arguments.get(family, {"dynamic_img_size": True}))
        output = model.forward_features(pixels)[0]
        if output.ndim == 2:
            return output[model.num_prefix_tokens :].reshape(rows, cols, -1)
        return output if family == "timm-swin" else output.permute(1, 2, 0)
    model = models.create_model(family)
    if family == "detr":
        return model.model.backbone.model(pixels).feature_maps[-1][0].permute(1, 2, 0)
    if family == "depth-anything":
        return model.backbone(pixels).feature_maps[-1][0, 1:].reshape(rows, cols, -1)
    if family in ("convnext", "resnet"):
        return model.base_model(pixels).last_hidden_state[0].permute(1, 2, 0)
    if family == "siglip2":
        from transformers.models.siglip2.image_processing_siglip2 import convert_image_to_patches

        patches = torch.nn.functional.pad(convert_image_to_patches(pixels[0], 16), (0, 0, 0, 7))[None]
        attention_mask = (torch.arange(patches.shape[1]) < rows * cols)[None].int()
        tokens = model.vision_model(patches, attention_mask, torch.tensor([[rows, cols]])).last_hidden_state[0]
        return tokens[: rows * cols].reshape(rows, cols, -1)
    if family == "mae":
        model.config.mask_ratio = 0.0
        output = model.vit(pixels, interpolate_pos_encoding=True)
        return output.last_hidden_state[0, 1:][output.ids_restore[0]].reshape(rows, cols, -1)
    tower = model if "dinov3" in family else getattr(model, "vision_model", model.base_model)
    needs_interpolation = family in ("vit", "deit", "dino", "clip", "siglip")
    tokens = tower(pixels, **{"interpolate_pos_encoding": True} if needs_interpolation else {}).last_hidden_state[0]
    return tokens[LEADING_TOKEN_COUNTS.get(family, 1) :][: rows * cols].reshape(rows, cols, -1)


@pytest.mark.parametrize("family", models.FAMILIES)
def test_features_match_library_forward_pass(family, tmp_path):
    stride, directory = STRIDES.get(family, 16), models.save_model(family, tmp_path / family)
    backbone, cell_size = harness.load_backbone(directory), min(stride, 16)
    wide_image, tall_image = create_image(203, 140), create_image(140, 203, seed=1)

    # The features equal the library's output with the checkpoint's mean and std, no crop and only the patch tokens.
    wide_features = backbone.features(wide_image)
    assert (
        wide_features.shape[:2] == (-(-140 // cell_size), -(-203 // cell_size)) and wide_features.dtype == torch.float32
    )
    assert backbone.features(tall_image).shape[:2] == wide_features.shape[1::-1]
    for image in (wide_image, tall_image):
        expected = compute_expected_features(family, prepare_input(image, stride), stride)
        assert (backbone.features(image) - expected).norm() < 1e-4 * expected.norm()

    # The features are deterministic, and no state persists from another input size.
    assert torch.equal(backbone.features(wide_image), wide_features)

    # Perturbing a corner of the image changes the grid cells in that corner most.
    perturbed_image = wide_image.copy()
    perturbed_image.paste("red", (0, 140 - cell_size, cell_size, 140))
    row, col = divmod(
        int((backbone.features(perturbed_image) - wide_features).norm(dim=2).argmax()), wide_features.shape[1]
    )
    assert row >= wide_features.shape[0] - 2 and col <= 1

    # Batched and unbatched features are equal.
    narrower_image = create_image(202, 139, seed=2)
    with backbone.use_inference_state():
        batched_features = backbone.compute_feature_maps(
            Batch.from_images([wide_image, narrower_image], backbone.geometry), [backbone.site]
        )[backbone.site]
    unbatched_features = torch.stack([wide_features, backbone.features(narrower_image)])
    assert (batched_features - unbatched_features).norm() < 1e-4 * unbatched_features.norm()

    # The grids of earlier layers cover the same image extent.
    for layer in (0, backbone.depth - 2):
        layer_backbone = harness.load_backbone(directory, layer=layer)
        grid = layer_backbone.grid(wide_image.size)
        assert layer_backbone.features(wide_image).shape[:2] == (grid.rows, grid.cols)
        assert grid.extent == backbone.grid(wide_image.size).extent


FULL_SIZE_FACTORIES = {
    "dinov3-vitb16": lambda: hf.DINOv3ViTModel(
        hf.DINOv3ViTConfig(hidden_size=768, intermediate_size=3072, num_attention_heads=12, num_register_tokens=4)
    ),
    "dinov2-vitb14": lambda: hf.Dinov2WithRegistersModel(hf.Dinov2WithRegistersConfig(image_size=518, patch_size=14)),
    "dinov3-convnext-base": lambda: hf.DINOv3ConvNextModel(
        hf.DINOv3ConvNextConfig(hidden_sizes=[128, 256, 512, 1024], depths=[3, 3, 27, 3])
    ),
    "mae-vitb16": lambda: hf.ViTMAEModel(hf.ViTMAEConfig()),
}


@pytest.mark.parametrize("model", STUDY_MODELS, ids=lambda model: model.short_name)
def test_study_architectures_load_at_full_size(model, tmp_path):
    torch.manual_seed(0)
    if model.repo.startswith("timm/"):
        timm.models.save_for_hf(timm.create_model(model.repo[5:]), tmp_path, safe_serialization=True)
    else:
        models.save_model("vit", tmp_path, model=FULL_SIZE_FACTORIES[model.short_name]())
    backbone, is_convolutional = harness.load_backbone(tmp_path), "convnext" in model.repo
    grid_shape = (10, 15) if "dinov2" in model.repo else (9, 13)
    assert backbone.features(create_image(203, 140)).shape == (*grid_shape, 1024 if is_convolutional else 768)
    assert (backbone.depth, backbone.head_count) == ((36, 0) if is_convolutional else (12, 12))
    (tmp_path / "model.safetensors").unlink()


def test_fixed_size_model_resizes_without_cropping():
    model = timm.create_model("beit_base_patch16_224", embed_dim=32, depth=2, num_heads=2).eval()
    backbone, image = harness.load_backbone(model, mean=models.MEAN, std=models.STD), create_image(400, 200)
    expected = model.forward_features(prepare_input(image.resize((224, 224), Image.Resampling.BICUBIC), 16))
    torch.testing.assert_close(backbone.features(image).flatten(0, 1), expected[0, 1:], atol=1e-4, rtol=1e-4)
    assert backbone.grid(image.size).locate_cells(np.array([[0, 0], [399, 0], [399, 199]])).tolist() == [0, 13, 195]
    with pytest.raises(harness.BackboneError, match="does not accept 96 × 96"):
        harness.load_backbone(model, size=96)
