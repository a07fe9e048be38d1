"""The library adapter for transformers models."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers

from harness.backbones.checkpoints.checkpoint import Checkpoint
from harness.backbones.checkpoints.load_state import KeyConverter, infer_trained_image_size
from harness.backbones.checkpoints.weight_file import StateDict
from harness.backbones.module_types import get_library_model, get_module_path, is_timm
from harness.backbones.network import Network, Override
from harness.backbones.normalization import Normalization
from harness.backbones.options import ParsedOptions
from harness.errors import BackboneError
from harness.stored_strings import Library, NormalizationOrigin

from . import image_processor
from .adapter import CheckpointLibraryAdapter
from .vision_tower import (
    find_vision_tower,
    get_forward_parameters,
    has_image_input,
    is_video_encoder,
    list_tower_overrides,
    run_model,
    run_tower,
    validate_tower_input,
)
from .vit_keys import VIT_FAMILIES, convert_original_vit_keys


@contextmanager
def suppress_library_output() -> Iterator[None]:
    """Suppress transformers' warnings, and delay its progress bars by 2 seconds.

    Its loading report lists unused heads as if they were errors. `Backbone` validates the missing keys instead.
    """
    previous_verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    previous_hook = transformers.logging.set_tqdm_hook(lambda tqdm, args, kwargs: tqdm(*args, **kwargs | {"delay": 2}))
    try:
        yield
    finally:
        transformers.logging.set_verbosity(previous_verbosity)
        transformers.logging.set_tqdm_hook(previous_hook)


class TransformersAdapter(CheckpointLibraryAdapter):
    def get_vision_tower(self, model: Any) -> Any:
        return find_vision_tower(model)

    def create_network(self, model: Any) -> Network:
        model = get_library_model(model)
        tower = find_vision_tower(model)
        needs_text = "input_ids" in get_forward_parameters(type(model))
        full_forward = partial(run_model, getattr(model, "get_image_features", model) if needs_text else model, tower)
        tower_path = get_module_path(model, tower)
        is_selected = tower is model.base_model or tower_path in ("", "timm_model") or self.options.include_heads
        assumptions = (
            () if is_selected else (f"Only the backbone, {tower_path}, was read. --submodule selects another part.",)
        )
        if is_timm(tower):
            network = _get_timm_adapter().create_network(tower, getattr(model.config, "pretrained_cfg", None))
            return replace(network, full_model=model, full_forward=full_forward, assumptions=assumptions)
        validate_tower_input(tower)
        config = tower.config
        size = config.crop_size if is_video_encoder(tower) else getattr(config, "image_size", None)
        return Network(
            tower,
            partial(run_tower, tower),
            Library.TRANSFORMERS,
            type(tower).__name__,
            model,
            full_forward,
            declared_size=(size, size) if isinstance(size, int) else size and (size[-2], size[-1]),
            trailing_token_count=getattr(config, "num_detection_tokens", 0),
            overrides=[*self.list_overrides(model), (config, "return_dict", True)],
            notes=("It is a video model, and was shown each image as a still clip.",) * is_video_encoder(tower),
            assumptions=assumptions,
        )

    def read_normalization(self, network: Network, checkpoint: Checkpoint | None) -> Normalization | None:
        if (model := network.full_model).config.model_type == "timm_wrapper":  # its tower has the default tag's values
            config = model.config.pretrained_cfg
            return Normalization(tuple(config["mean"]), tuple(config["std"]), NormalizationOrigin.CHECKPOINT)
        if not has_image_input(type(tower := find_vision_tower(model))):
            return None
        if is_timm(tower) and not (checkpoint or model.name_or_path):
            return _get_timm_adapter().read_normalization(replace(network, full_model=tower), None)
        return image_processor.read_normalization(model, checkpoint, self.options.trust_remote_code)

    def list_overrides(self, model: Any) -> list[Override]:
        tower = find_vision_tower(model)
        return _get_timm_adapter().list_overrides(tower) if is_timm(tower) else list_tower_overrides(tower)

    def get_key_converters(self, tower: Any) -> list[KeyConverter]:
        tower_keys = set(tower.state_dict())
        converters: list[KeyConverter] = [
            partial(_convert_with_transformers, tower, tower_keys, tower_keys | self.get_saved_keys(tower).keys())
        ]
        if tower.config.model_type in VIT_FAMILIES:
            converters.append(partial(convert_original_vit_keys, tower_keys))
        return super().get_key_converters(tower) + converters

    def get_saved_keys(self, model: Any) -> dict[str, str]:
        from transformers.core_model_loading import revert_weight_conversion

        state = {key: tensor.to("meta") for key, tensor in model.state_dict().items()}
        keys_by_id = {id(tensor): key for key, tensor in state.items()}
        saved_state = revert_weight_conversion(model, dict(state))
        return {key: keys_by_id[id(tensor)] for key, tensor in saved_state.items() if id(tensor) in keys_by_id}

    def build_model(self, checkpoint: Checkpoint) -> Any:
        with suppress_library_output():
            model_class, config = _resolve_class_and_config(checkpoint, self.options)
            if model_class is transformers.AutoModel:
                return model_class.from_config(
                    config, dtype=torch.float32, trust_remote_code=self.options.trust_remote_code
                ).float()
            return model_class(config).float()

    def rebuild_model(self, model: Any, checkpoint: Checkpoint, state: StateDict) -> Any:
        tower = find_vision_tower(model)
        if is_timm(tower) or not (
            trained_side := infer_trained_image_size(tower, getattr(tower.config, "image_size", None), state)
        ):
            return None
        tower.config.image_size = trained_side  # `tower.config` is part of `model.config`
        return type(model)(model.config)

    def _load_base_model(
        self, checkpoint: Checkpoint, model_class: Any = None, **arguments: Any
    ) -> tuple[Any, set[str]]:
        arguments |= {"revision": checkpoint.commit, "trust_remote_code": self.options.trust_remote_code}
        with suppress_library_output():
            default_class, _ = _resolve_class_and_config(checkpoint, self.options)
            model, loading_info = (model_class or default_class).from_pretrained(
                checkpoint.source, dtype=torch.float32, output_loading_info=True, **arguments
            )
        return model, {*loading_info["missing_keys"], *(entry[0] for entry in loading_info["mismatched_keys"])}


def _get_timm_adapter() -> Any:
    """Return the library adapter for a timm model that a transformers model wraps as its vision tower."""
    from .timm_adapter import TimmAdapter

    return TimmAdapter()


def _convert_with_transformers(
    tower: Any, tower_keys: set[str], recognized_keys: set[str], state: StateDict
) -> StateDict:
    """Convert keys with `from_pretrained`. Mismatched and unexpected keys get placeholder tensors."""
    if tower_keys.issuperset(state) or recognized_keys.isdisjoint(state):
        return state
    with suppress_library_output():
        loaded_model, loading_info = type(tower).from_pretrained(
            None,
            config=tower.config,
            state_dict=dict(state),
            dtype=torch.float32,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    converted_state = {
        key: tensor for key, tensor in loaded_model.state_dict().items() if key not in loading_info["missing_keys"]
    }
    converted_state |= {key: torch.empty(shape, device="meta") for key, shape, _ in loading_info["mismatched_keys"]}
    converted_state |= {key: torch.empty(0) for key in loading_info["unexpected_keys"]}
    return converted_state | {key: tensor for key, tensor in state.items() if key in tower_keys}


def _resolve_class_and_config(checkpoint: Checkpoint, options: ParsedOptions) -> tuple[Any, Any]:
    """Return `AutoModel`, or the checkpoint's own class if its heads are needed or `AutoModel` does not support it."""
    declared_class = getattr(transformers, (checkpoint.config.get("architectures") or [""])[0], None)
    is_registered = checkpoint.config.get("model_type") in transformers.CONFIG_MAPPING
    has_custom_code = "auto_map" in checkpoint.config
    if has_custom_code and not (options.trust_remote_code or (is_registered and declared_class)):
        raise BackboneError(
            f"{checkpoint.name} requires custom code from the checkpoint. Review that code, and if you trust it, "
            "pass --trust-remote-code (trust_remote_code=True)."
        )
    config = transformers.AutoConfig.from_pretrained(
        checkpoint.source, revision=checkpoint.commit, trust_remote_code=options.trust_remote_code
    )
    if has_custom_code and options.trust_remote_code:
        return transformers.AutoModel, config
    base_class = transformers.MODEL_MAPPING.get(type(config), None)
    # A text or audio model is rejected before its weights are downloaded.
    if isinstance(base_class, type) and not config.sub_configs and not has_image_input(base_class):
        raise BackboneError(
            f"{checkpoint.name} is not a vision model: {base_class.__name__}.forward has no pixel_values parameter."
        )
    return (declared_class if options.include_heads or not base_class else None) or transformers.AutoModel, config
