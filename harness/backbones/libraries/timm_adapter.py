"""The library adapter for timm models."""

import difflib
import io
import re
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from typing import Any

import timm
import torch
from timm.layers import Format
from torch import Tensor, nn
from torch.nn import functional as F

from harness.backbones.checkpoints.checkpoint import Checkpoint
from harness.backbones.checkpoints.load_state import KeyConverter, infer_trained_image_size
from harness.backbones.checkpoints.weight_file import StateDict
from harness.backbones.features.trace import iter_tensors
from harness.backbones.module_types import get_library_model
from harness.backbones.network import Forward, Network, Override
from harness.backbones.normalization import IMAGENET, Normalization
from harness.errors import BackboneError
from harness.runtime.interception import TorchFunctionInterceptor
from harness.stored_strings import Library, NormalizationOrigin

from .adapter import CheckpointLibraryAdapter
from .vit_keys import flatten_vit_state

CONVERTER_NAMES = ("checkpoint_filter_fn", "_filter_fn", "_filter_torchvision_pretrained")  # in timm's model modules
# The weights that timm's converters silently resample to the model's shape.
RESAMPLED_KEY_PATTERN = re.compile(r"patch_embed|relative_position_bias_table|rel_pos")
DINOV2_ASSUMPTION = (
    "The file has DINOv2's own format, so position embeddings were resized without timm's antialiasing, as "
    "transformers does. Pass a live module as the model to use its own method."
)


class TimmAdapter(CheckpointLibraryAdapter):
    def create_network(self, model: Any, checkpoint_config: dict[str, Any] | None = None) -> Network:
        model = get_library_model(model)
        config = getattr(model, "pretrained_cfg", None) or {}
        size = _get_image_size(model) or config.get("input_size", (224, 224))
        network = Network(
            model,
            getattr(model, "forward_features", lambda pixels: [*iter_tensors(model(pixels))][-1]),  # features_only
            Library.TIMM,
            config.get("architecture", type(model).__name__),
            model,
            model,
            declared_size=(size, size) if isinstance(size, int) else (size[-2], size[-1]),
            overrides=self.list_overrides(model),
        )
        return _append_head_norm(network) if "dinov3" in str((checkpoint_config or config).get("tag")) else network

    def read_normalization(self, network: Network, checkpoint: Checkpoint | None) -> Normalization | None:
        # Without a tag, `pretrained_cfg` is that of the default tag, which belongs to other weights.
        if checkpoint and checkpoint.is_timm_name and "." not in checkpoint.source:
            return replace(IMAGENET, origin=NormalizationOrigin.UNTAGGED_ARCHITECTURE)
        if "mean" not in (config := getattr(network.full_model, "pretrained_cfg", None) or {}):
            return None
        # A live model has the same `pretrained_cfg` whether it is pretrained or was trained from scratch.
        name = ".".join(filter(None, (config.get("architecture"), config.get("tag"))))
        origin = NormalizationOrigin.CHECKPOINT if checkpoint else NormalizationOrigin.TIMM_MODULE.format(name)
        return Normalization(tuple(config["mean"]), tuple(config["std"]), origin)

    def list_overrides(self, model: Any) -> list[Override]:
        """List the attributes that timm's constructors set for `dynamic_img_size=True` or `strict_img_size=False`."""
        # `qkv_bias_separate` makes BEiT and EVA call their qkv module, so that its forward hooks run.
        # `_use_cached_embed` selects a rotary embedding that is cached for one input size.
        values = {"strict_img_size": False, "dynamic_mask": True, "qkv_bias_separate": True, "_use_cached_embed": False}
        overrides: list[Override] = []
        for submodule in model.modules():
            overrides += [(submodule, name, value) for name, value in values.items() if hasattr(submodule, name)]
            if getattr(submodule, "dynamic_img_size", True) is False and hasattr(submodule.patch_embed, "output_fmt"):
                overrides += [
                    (submodule, "dynamic_img_size", True),
                    (submodule.patch_embed, "flatten", False),
                    (submodule.patch_embed, "output_fmt", Format.NHWC),
                ]
        return overrides

    def adapt_to_weights(self, network: Network, state: StateDict) -> Network:
        """Recognize the files of DINOv3's ConvNeXt and of DINOv2 by keys that only their original code writes."""
        if "norms.3.weight" in state:
            return _append_head_norm(network)
        if "mask_token" in state and network.model_type.endswith("patch14_dinov2"):
            return replace(
                network.add_assumption(DINOV2_ASSUMPTION),
                forward=partial(_run_without_antialiasing, network.forward),
                full_forward=partial(_run_without_antialiasing, network.full_forward),
            )
        return network

    def get_key_converters(self, tower: Any) -> list[KeyConverter]:
        module_name = next(base.__module__ for base in type(tower).__mro__ if base.__module__.startswith("timm."))
        filter_functions = filter(None, (getattr(sys.modules[module_name], name, None) for name in CONVERTER_NAMES))
        return [
            *super().get_key_converters(tower),
            *(partial(_convert_with_timm, tower, filter_function) for filter_function in filter_functions),
        ]

    def build_model(self, checkpoint: Checkpoint, **arguments: Any) -> Any:
        name = checkpoint.source
        if not checkpoint.is_timm_name:
            name = f"hf-hub:{name}@{checkpoint.commit}" if checkpoint.commit else f"local-dir:{name}"
        elif not timm.is_model(name):
            similar_names = difflib.get_close_matches(name, timm.list_models())
            hint = f" Similar names are {', '.join(similar_names)}." if similar_names else ""
            raise BackboneError(
                f"The model {name} is not a checkpoint directory, a Hub ID or a timm architecture.{hint}"
            )
        return timm.create_model(name, **arguments)

    def rebuild_model(self, model: Any, checkpoint: Checkpoint, state: StateDict) -> Any:
        arguments: dict[str, Any] = {}
        if trained_side := infer_trained_image_size(model, _get_image_size(model), state):
            arguments["img_size"] = trained_side
        # Fine-tuning with average pooling, as in MAE, moves the final norm into the head.
        if "fc_norm.weight" in state and "norm.weight" not in state and "norm.weight" in model.state_dict():
            arguments["global_pool"] = "avg"
        return self.build_model(checkpoint, **arguments) if arguments else None

    def _load_base_model(self, checkpoint: Checkpoint, **arguments: Any) -> tuple[Any, set[str]]:
        return self.build_model(checkpoint, pretrained=True, **arguments), set()  # timm raises on a missing key


def _get_image_size(model: Any) -> Any:
    return getattr(getattr(model, "patch_embed", None), "img_size", None)


def _append_head_norm(network: Network) -> Network:
    """DINOv3's ConvNeXt applies its final norm to every cell. timm has that norm in the head, after pooling."""
    if not isinstance(model := network.module, timm.models.ConvNeXt):
        return network
    return replace(network, forward=lambda pixels: model.head.norm(model.forward_features(pixels)))


def _run_without_antialiasing(forward: Forward, pixels: Tensor) -> Any:
    with TorchFunctionInterceptor(
        lambda func, args, kwargs: func(*args, **kwargs | ({"antialias": False} if func is F.interpolate else {}))
    ):
        return forward(pixels)


def _convert_with_timm(
    module: nn.Module, filter_function: Callable[[StateDict, nn.Module], StateDict], state: StateDict
) -> StateDict:
    state = flatten_vit_state(state)
    if "register_tokens" in state:
        state.setdefault("mask_token", torch.empty(0))  # timm detects DINOv2's key format by this key
    with redirect_stdout(io.StringIO()):
        converted_state = dict(filter_function(dict(state), module))
    # timm's converters resample weights for fine-tuning. Undo that, so that shape mismatches are detected.
    element_counts = {tensor.numel() for tensor in state.values()}
    for key, tensor in list(converted_state.items()):
        if RESAMPLED_KEY_PATTERN.search(key) and tensor.numel() not in element_counts:
            converted_state[key] = state.get(key, torch.empty(0))
        elif (
            key == "pos_embed"
            and key in state
            and (state[key].numel() - tensor.numel() not in (0, tensor.size(-1)) or state[key].ndim == 4)
        ):
            converted_state[key] = state[key]
    # Restore a nonzero fused qkv bias that the converter dropped, so that it is reported as an unexpected key.
    for key, tensor in state.items():
        is_fused_bias = key.endswith("qkv.bias") and key.replace(".bias", ".weight") in converted_state
        if is_fused_bias and tensor.any() and key.replace("qkv.bias", "q_bias") not in converted_state:
            converted_state.setdefault(key, tensor)
    return converted_state
