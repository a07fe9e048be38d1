"""Find a transformers model's vision tower, and call it through its own forward pass."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from harness.backbones.module_types import is_timm, is_transformers
from harness.backbones.network import Override
from harness.errors import BackboneError

NON_IMAGE_INPUTS = {"input_ids", "input_values", "input_features"}


def find_vision_tower(model: Any) -> Any:
    """Return the submodule that computes a feature map from pixels, excluding task heads and other towers."""
    config = model.config
    if model.base_model is not model or config.sub_configs or config.model_type.startswith("timm_"):  # composite model
        for name, submodule in model.named_modules():
            if submodule is model or "embed" in name:  # skip a hybrid model's convolutional stem
                continue
            if is_timm(submodule):
                return submodule
            if is_transformers(submodule) and has_image_input(type(submodule)):
                return find_vision_tower(submodule)
    return model


def has_image_input(model_class: Any) -> bool:
    """Return False for a text or audio model. A custom model may name its image parameter freely."""
    names = get_forward_parameters(model_class)
    is_custom = not model_class.__module__.startswith("transformers.models.") and NON_IMAGE_INPUTS.isdisjoint(names)
    return is_custom or not {"pixel_values", "pixel_values_videos", "grid_thw"}.isdisjoint(names)


def get_forward_parameters(model_class: Any) -> list[str]:
    return list(inspect.signature(model_class.forward).parameters)[1:]


def is_video_encoder(tower: Any) -> bool:
    """Return whether `tower` encodes video clips and has a predictor that can be skipped, as V-JEPA 2 does."""
    return "skip_predictor" in get_forward_parameters(type(tower))


def validate_tower_input(tower: Any) -> None:
    tower_name, names = type(tower).__name__, get_forward_parameters(type(tower))
    if not has_image_input(type(tower)):
        raise BackboneError(f"{tower_name} is not a vision model: its forward has no pixel_values parameter.")
    if "grid_thw" in names or (hasattr(tower.config, "num_frames") and not is_video_encoder(tower)):
        raise BackboneError(
            f"{tower_name} takes no images, only {'patches' if 'grid_thw' in names else 'video clips'} that its "
            "processor has prepared. Wrap it in a module that converts images and returns a feature map, and pass that "
            'module as `model`. For examples, see "Towers that take no images" in docs/backbones.md.'
        )


def list_tower_overrides(tower: Any) -> list[Override]:
    """List attributes that apply to whoever calls `tower`: the harness, a task head or a custom module."""
    overrides: list[Override] = []
    if "interpolate_pos_encoding" in get_forward_parameters(type(tower)):
        overrides.append(
            (tower, "forward", partial(_run_at_any_size, tower, vars(tower).get("_original_forward", tower.forward)))
        )
    if tower.config.model_type == "vit_mae":  # MAE drops patches at random even in evaluation mode
        overrides.append((tower.config, "mask_ratio", 0.0))
    return overrides


def _run_at_any_size(tower: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if tower.config.model_type == "vit_mae":  # MAE sorts the patches by `noise`, even if `mask_ratio` is 0
        pixels = args[0] if args else kwargs["pixel_values"]
        patch_count = pixels[0, 0].numel() // tower.config.patch_size**2
        kwargs["noise"] = torch.arange(patch_count, device=pixels.device).expand(len(pixels), -1).float()
    return forward(*args, **kwargs | {"interpolate_pos_encoding": True})


def run_tower(tower: Any, pixels: torch.Tensor) -> Any:
    # If Hiera's last stage does not pool, its `last_hidden_state` is ordered by mask unit.
    if tower.config.model_type == "hiera" and tower.config.num_query_pool < len(tower.config.depths) - 1:
        return tower(pixels, output_hidden_states=True).reshaped_hidden_states[-1]
    return run_model(tower, tower, pixels)


def run_model(forward: Callable[..., Any], tower: Any, pixels: torch.Tensor) -> Any:
    """Convert `pixels` to the input of `tower`, and pass it to the `forward` of the tower or of a model around it."""
    names = get_forward_parameters(type(tower))
    if is_video_encoder(tower):
        # The model runs at any size, but computes rotary positions as if each row had its length at `crop_size`.
        if pixels.shape[2:] != (side := tower.config.crop_size, side):
            raise ValueError(f"its rotary position embeddings are valid only at {side} × {side}")
        return forward(pixels[:, None].expand(-1, tower.config.tubelet_size, -1, -1, -1), skip_predictor=True)
    if "spatial_shapes" in names:  # NaFlex takes a sequence of patches. No padding tokens are added.
        patch_size = tower.config.patch_size
        patches = pixels.unfold(2, patch_size, patch_size).unfold(3, patch_size, patch_size).permute(0, 2, 3, 4, 5, 1)
        shapes = torch.tensor([patches.shape[1:3]] * len(pixels), device=pixels.device)
        patches = patches.flatten(3).flatten(1, 2)
        return forward(patches, pixels.new_ones(patches.shape[:2], dtype=torch.int32), shapes)
    return forward(pixel_values=pixels) if "pixel_values" in names else forward(pixels)
