"""Tiny random models of each family, built from their configs."""

import weakref

import numpy as np
import timm
import torch
import transformers as hf
from PIL import Image

from harness.backbones.backbone import FULL_SIZE

MEAN, STD = [0.3, 0.4, 0.5], [0.2, 0.3, 0.4]  # differs from every family's default, so a test can detect the source
VIT = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 64}
TEXT = VIT | {"vocab_size": 50, "bos_token_id": 1, "eos_token_id": 2}
STAGES = {"hidden_sizes": [8, 16, 24, 32], "depths": [1, 1, 2, 1]}
SWIN = {"embed_dim": 8, "depths": [2, 2, 2, 2], "num_heads": [1, 1, 2, 2]}
TIMM_VIT = {"embed_dim": 32, "depth": 3, "num_heads": 2}
DECODER = {"decoder_hidden_size": 16, "decoder_num_hidden_layers": 1, "decoder_num_attention_heads": 2}
DETR = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}

TRANSFORMERS = {
    "vit": lambda: hf.ViTForImageClassification(hf.ViTConfig(**VIT, num_labels=3)),
    "deit": lambda: hf.DeiTForImageClassificationWithTeacher(hf.DeiTConfig(**VIT)),
    "dino": lambda: hf.ViTModel(hf.ViTConfig(**VIT, patch_size=8), add_pooling_layer=False),
    "dinov2": lambda: hf.Dinov2Model(hf.Dinov2Config(**VIT, patch_size=14)),
    "dinov2-registers": lambda: hf.Dinov2WithRegistersModel(hf.Dinov2WithRegistersConfig(**VIT, patch_size=14)),
    "dinov3-vit": lambda: hf.DINOv3ViTModel(hf.DINOv3ViTConfig(**VIT, num_register_tokens=4)),
    "dinov3-convnext": lambda: hf.DINOv3ConvNextModel(hf.DINOv3ConvNextConfig(**STAGES)),
    "mae": lambda: hf.ViTMAEForPreTraining(hf.ViTMAEConfig(**VIT, **DECODER)),
    "clip": lambda: hf.CLIPModel(hf.CLIPConfig(vision_config=VIT | {"patch_size": 32}, text_config=TEXT)),
    "siglip": lambda: hf.SiglipModel(hf.SiglipConfig(vision_config=VIT, text_config=TEXT)),
    "siglip2": lambda: hf.Siglip2Model(hf.Siglip2Config(vision_config=VIT, text_config=TEXT)),
    "convnext": lambda: hf.ConvNextForImageClassification(hf.ConvNextConfig(**STAGES)),
    "resnet": lambda: hf.ResNetForImageClassification(hf.ResNetConfig(**STAGES, embedding_size=8, layer_type="basic")),
    "swin": lambda: hf.SwinForImageClassification(hf.SwinConfig(**SWIN)),
    "beit": lambda: hf.BeitModel(hf.BeitConfig(**VIT, use_relative_position_bias=True)),
    "detr": lambda: hf.DetrForObjectDetection(
        hf.DetrConfig(backbone_config=hf.ResNetConfig(**STAGES, embedding_size=8, layer_type="basic"), **DETR)
    ),
    "depth-anything": lambda: hf.DepthAnythingForDepthEstimation(
        hf.DepthAnythingConfig(
            backbone_config=hf.Dinov2Config(**VIT, patch_size=14, out_indices=[2, 3], reshape_hidden_states=False),
            reassemble_hidden_size=32,
        )
    ),
    "yolos": lambda: hf.YolosForObjectDetection(hf.YolosConfig(**VIT, image_size=[224, 224], num_detection_tokens=9)),
}
TIMM = {
    "timm-vit": ("vit_tiny_patch16_224", TIMM_VIT),
    "timm-deit": ("deit_tiny_distilled_patch16_224", TIMM_VIT),
    "timm-registers": ("vit_small_patch14_reg4_dinov2", TIMM_VIT),
    "timm-eva": ("eva02_tiny_patch14_224", TIMM_VIT),
    "timm-convnext": ("convnext_atto", {"dims": [8, 16, 24, 32], "depths": [1, 1, 2, 1]}),
    "timm-resnet": ("resnet10t", {"channels": [8, 16, 24, 32]}),
    "timm-swin": ("swin_tiny_patch4_window7_224", SWIN),
}
FAMILIES = [*TRANSFORMERS, *TIMM]


def create_model(family, seed=0, **overrides):
    torch.manual_seed(seed)
    if family in TRANSFORMERS:
        return TRANSFORMERS[family]().eval()
    name, arguments = TIMM[family]
    return timm.create_model(name, **arguments, **overrides, pretrained_cfg_overlay={"mean": MEAN, "std": STD}).eval()


def save_model(family, directory, seed=0, model=None):
    model = model or create_model(family, seed)
    if family in TIMM:
        timm.models.save_for_hf(model, directory, model_args=TIMM[family][1], safe_serialization=True)
    else:
        model.save_pretrained(directory)
        processor_class = {"clip": hf.CLIPImageProcessor, "siglip2": hf.Siglip2ImageProcessor}.get(
            family, hf.ViTImageProcessor
        )
        processor_class(image_mean=MEAN, image_std=STD).save_pretrained(directory)
    return directory


_INPUT_SHAPES = weakref.WeakKeyDictionary()  # not an attribute of the module, which the harness would restore


class PatchEmbedder(torch.nn.Module):
    """A custom backbone that records the input shape once for each full-size image."""

    def __init__(self, seed=0, channels=12):
        super().__init__()
        torch.manual_seed(seed)
        self.project = torch.nn.Conv2d(3, channels, 16, 16)

    @property
    def input_shapes(self):
        return _INPUT_SHAPES.setdefault(self, [])

    def forward(self, pixels):
        if pixels.shape[3] > 400 and pixels.shape[2:] != FULL_SIZE[::-1]:
            self.input_shapes.extend([pixels.shape] * len(pixels))
        return self.project(pixels)


def shuffle_cells(features):
    permutation = torch.randperm(features[0, 0].numel(), generator=torch.Generator().manual_seed(0))
    return features.flatten(2)[:, :, permutation].reshape(features.shape)


GRID_MISALIGNMENTS = {
    "shuffled": shuffle_cells,
    "shifted by a token": lambda x: x.flatten(2).roll(1, 2).reshape(x.shape),
    "shifted down": lambda x: x.roll(1, 2),
    "shifted up": lambda x: x.roll(-1, 2),
    "shifted left": lambda x: x.roll(-1, 3),
    "shifted up and left": lambda x: x.roll((-1, -1), (2, 3)),
    "shifted down and right": lambda x: x.roll((1, 1), (2, 3)),
    "shifted by two": lambda x: x.roll(2, 3),
    "transposed": lambda x: x.mT,
    "column by column": lambda x: x.mT.reshape(x.shape),
    "mirrored": lambda x: x.flip(3),
    "one value everywhere": lambda x: x.mean((2, 3), keepdim=True).expand(x.shape),
}


def create_image(width, height, seed=0):
    coarse_pixels = np.random.default_rng(seed).integers(60, 200, (5, 5, 3), np.uint8)
    return Image.fromarray(coarse_pixels).resize((width, height), Image.Resampling.BILINEAR)


def prepare_input(image, stride):
    """Return the input tensor as the benchmark defines it: upscaled, normalized and padded."""
    scale = max(1, stride // 16)
    image = image.resize((image.width * scale, image.height * scale), Image.Resampling.BICUBIC)
    pixels = torch.tensor((np.asarray(image) / 255 - MEAN) / STD).float().permute(2, 0, 1)
    return torch.nn.functional.pad(pixels, (0, -image.width % stride, 0, -image.height % stride))[None]
