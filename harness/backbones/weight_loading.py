"""Create a `Network` from an architecture and a raw weight file."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from harness.backbones.checkpoints.checkpoint import Checkpoint
from harness.backbones.checkpoints.discovery import append_part_name
from harness.backbones.checkpoints.history import infer_file_history
from harness.backbones.checkpoints.load_state import StateDictLoader, skip_random_initialization, validate_square_grid
from harness.backbones.checkpoints.parts import TOP_LEVEL, Part, find_matching_parts, format_part_names, select_part
from harness.backbones.checkpoints.weight_file import WeightFile, read_weight_file
from harness.backbones.libraries.registry import get_library_adapter, infer_library_adapter
from harness.errors import BackboneError

from .module_types import get_method_owner, is_transformers, select_scope, unwrap_model
from .network import Network
from .network_factory import create_network
from .options import ParsedOptions


def load_weights_into_architecture(checkpoint: Checkpoint, options: ParsedOptions) -> Network:
    assert checkpoint.weights is not None
    with skip_random_initialization():
        model = get_library_adapter(checkpoint.library, options).build_model(checkpoint)
    return _load_weight_file(model, read_weight_file(checkpoint.weights), options, checkpoint)


def load_weights_into_copy(model: Any, path: Path, options: ParsedOptions) -> tuple[str, Network]:
    """Load the file at `path` into a copy of the module, and return a model name and the copy's network."""
    if not isinstance(get_method_owner(model := unwrap_model(model)), nn.Module):
        raise BackboneError(f"weights={str(path)!r} cannot be loaded into a function. Pass the module as `model`.")
    weight_file, model_copy = read_weight_file(path), copy.deepcopy(model)
    get_method_owner(model_copy).float()
    name, history = infer_file_history(path, weight_file.step)
    network = _load_weight_file(model_copy, weight_file, options, None)
    return append_part_name(name, options.part), replace(network, history=history)


def _create_loader(model: Any, options: ParsedOptions) -> StateDictLoader:
    module = select_scope(model, infer_library_adapter(model).get_vision_tower(model), options)
    return StateDictLoader(module, infer_library_adapter(module).get_key_converters(module))


def _load_weight_file(
    model: Any, weight_file: WeightFile, options: ParsedOptions, checkpoint: Checkpoint | None
) -> Network:
    """If `model` was built from `checkpoint`, it is first rebuilt as the variant that the weights need."""
    with skip_random_initialization():
        loader = _create_loader(get_method_owner(model), options)
        if not (parts := find_matching_parts(weight_file.tensors, len(loader.required_keys), loader.count_matches)):
            file_key, file_tensor = next(iter(weight_file.tensors.items()))
            model_key, model_tensor = next(iter(loader.tensors.items()), ("<none>", file_tensor))
            raise BackboneError(
                "No part of the --weights (weights=) file matches the architecture's keys and shapes. The file's first "
                f"key is {file_key} {tuple(file_tensor.shape)}, and the architecture's is {model_key} "
                f"{tuple(model_tensor.shape)}."
                + " If the keys are not in transformers' format, try timm's architecture."
                * is_transformers(model)
            )
        part = select_part(parts, options.part, weight_file.tensors)
        location = "the top level of the file" if part.name == TOP_LEVEL else f"the part {part.name!r} of the file"
        notes = [f"The weights are from {location}."]
        if unselected_parts := [candidate for candidate in parts if candidate is not part]:
            notes.append(f"It also holds {format_part_names(unselected_parts)}, which --part (part=) selects.")
        if (
            checkpoint
            and (
                rebuilt_model := get_library_adapter(checkpoint.library, options).rebuild_model(
                    model, checkpoint, part.state
                )
            )
            is not None
        ):
            model, loader = rebuilt_model, _create_loader(rebuilt_model, options)
        try:
            _validate_moco_head_count(loader.module, weight_file, part)
            missing_keys, unused_keys = loader.load_state(part.state)
        except BackboneError as error:
            raise BackboneError(
                " ".join([f"The --weights (weights=) file does not match the architecture. {error}", *notes])
            ) from error
    network = create_network(model, options, checkpoint, weight_file)
    if network.is_library_model and len(set(network.declared_size or ())) == 1:
        validate_square_grid(part.state)
    if unselected_parts and options.part is None:
        network, notes = network.add_assumption(" ".join(notes)), []
    if unused_keys:
        notes.append(
            f"Not used, as no part of the backbone: {', '.join(sorted({key.split('.')[0] for key in unused_keys}))}."
        )
    network = replace(network, missing_keys=missing_keys, notes=(*notes, *network.notes))
    return infer_library_adapter(network.module).adapt_to_weights(network, part.state)


def _validate_moco_head_count(module: nn.Module, weight_file: WeightFile, part: Part) -> None:
    """Require 12 attention heads for MoCo v3's ViT-S. The standard ViT-S has 6, with identical weight shapes."""
    head_counts = (
        getattr(submodule, name, 12) for submodule in module.modules() for name in ("num_heads", "num_attention_heads")
    )
    if (
        weight_file.architecture in ("vit_small", "vit_conv_small")
        and part.name.endswith(("base_encoder", "momentum_encoder"))
        and (mismatched_counts := [head_count for head_count in head_counts if head_count != 12])
    ):
        raise BackboneError(
            f"MoCo v3's ViT-S has 12 attention heads, but the architecture has {mismatched_counts[0]}. Pass a module "
            "such as timm.create_model('vit_small_patch16_224', num_heads=12) as `model`, with MoCo's mean and std."
        )
