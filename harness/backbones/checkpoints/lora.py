"""Merge a LoRA adapter into its base model."""

import re
from dataclasses import replace
from typing import Any

import peft
import torch

from harness.errors import BackboneError

from .checkpoint import Location
from .load_state import HEAD_KEY_PATTERN, fill_weights_with_nan
from .weight_file import StateDict, read_weight_file

PEFT_PREFIX = "base_model.model."


def merge_lora_adapter(model: Any, lora_adapter: Location, saved_keys: dict[str, str]) -> Any:
    """Return `model` with the LoRA adapter merged into its weights.

    The LoRA adapter may have been trained on the model with a task head, or with a library release that names the
    layers differently. `saved_keys` maps the state dict keys on disk to those in memory.
    """
    config = peft.PeftConfig.from_pretrained(str(lora_adapter.require_file("adapter_config.json").parent))
    if not isinstance(config, peft.LoraConfig) or config.peft_type != "LORA" or config.layer_replication:
        raise BackboneError(
            f"{lora_adapter.source} is not a LoRA adapter, or uses layer_replication. Load it with PEFT and pass the "
            "resulting module as `model`."
        )
    key_map, model_state = _create_key_map(model, saved_keys), model.state_dict()
    layer_map: dict[str, str] = {}  # from layer names in the file to those in `model`
    lora_state: StateDict = {}
    path = lora_adapter.require_file("adapter_model.safetensors", "adapter_model.bin")
    for file_key, tensor in read_weight_file(path).tensors.items():
        key = file_key.removeprefix(PEFT_PREFIX).replace(".base_layer.", ".")
        layer_name, lora_marker, suffix = key.partition(".lora_")
        model_key = key_map.get(f"{layer_name}.weight" if lora_marker else key)
        if model_key and lora_marker:
            layer_map[layer_name] = model_key.removesuffix(".weight")
            lora_state[f"{PEFT_PREFIX}{layer_map[layer_name]}{lora_marker}{suffix}"] = tensor
        elif model_key and model_state[model_key].shape == tensor.shape:
            model_state[model_key].copy_(tensor)  # biases and `modules_to_save` are stored in full
        elif not any(HEAD_KEY_PATTERN.match(segment) for segment in key.split(".")[:2]):
            raise BackboneError(f"The LoRA adapter's key {key} matches no weight of its base model.")
        elif model_key:
            fill_weights_with_nan(model_state, [model_key])
    if not layer_map:
        raise BackboneError("The LoRA adapter has no LoRA weights for any layer of its base model.")
    config = replace(
        config,
        target_modules="|".join(map(re.escape, layer_map.values())),
        rank_pattern=_resolve_layer_patterns(config.rank_pattern, layer_map),
        alpha_pattern=_resolve_layer_patterns(config.alpha_pattern, layer_map),
        base_model_name_or_path=None,
        **dict.fromkeys(("task_type", "modules_to_save", "exclude_modules", "layers_to_transform", "layers_pattern")),
    )
    peft_model = peft.get_peft_model(model, config)
    load_result = peft.set_peft_model_state_dict(peft_model, lora_state)
    incompatible_keys = [
        *load_result.unexpected_keys,
        *(key for key in load_result.missing_keys if ".lora_" in key),
    ]
    if incompatible_keys:
        raise BackboneError(
            f"The LoRA adapter's weights do not match its adapter_config.json, for example {incompatible_keys[0]}."
        )
    with torch.no_grad():
        return peft_model.merge_and_unload()


def _create_key_map(model: Any, saved_keys: dict[str, str]) -> dict[str, str]:
    """Map each key that a LoRA adapter may use for a weight to the model's state dict key."""
    key_map = saved_keys | {key: key for key in model.state_dict()}
    prefix = getattr(model, "base_model_prefix", "timm_model")
    return {
        alias: model_key
        for key, model_key in key_map.items()
        for alias in (f"{prefix}.{key}", key.removeprefix(f"{prefix}."))
    } | key_map


def _resolve_layer_patterns(patterns: dict[str, Any] | None, layer_map: dict[str, str]) -> dict[str, Any]:
    """Convert a PEFT `rank_pattern` or `alpha_pattern` to a dict that is keyed by the model's layer names.

    A pattern matches the end of a layer name, and the first matching pattern takes precedence.
    """
    return {
        model_layer: value
        for pattern, value in reversed((patterns or {}).items())
        for saved_layer, model_layer in layer_map.items()
        if re.fullmatch(rf"(.*\.)?({pattern})", saved_layer)
    }
