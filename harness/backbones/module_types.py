"""Detect the library that defines a module, without importing transformers, timm or torchvision."""

import difflib
from typing import Any

from torch import nn

from harness.errors import BackboneError

from .options import ParsedOptions

# The classes whose `forward` only calls their `module`.
WRAPPER_CLASS_NAMES = ("DataParallel", "DistributedDataParallel", "AveragedModel", "ModelEmaV2", "ModelEmaV3")
WRAPPER_PREFIXES = ("module.", "_orig_mod.", "base_model.model.")  # added to names by those, torch.compile and PEFT


def is_transformers(module: object) -> bool:
    return any(base.__name__ == "PreTrainedModel" for base in type(module).__mro__)


def is_timm(module: object) -> bool:
    """Return True for a complete timm model or its `features_only` variant, and False for a single timm layer."""
    is_timm_class = any(base.__module__.startswith("timm.") for base in type(module).__mro__)
    return is_timm_class and (hasattr(module, "forward_features") or hasattr(module, "feature_info"))


def get_method_owner(model: Any) -> Any:
    """Return the object of a bound method, such as `model.forward_features`. Anything else is returned unchanged."""
    return getattr(model, "__self__", model)


def get_library_model(model: Any) -> Any:
    """Return a timm or transformers model, given it or its bound forward method."""
    if (owner := get_method_owner(model)) is not model and model.__name__ not in ("forward", "forward_features"):
        raise BackboneError(
            f"`model` is the method {model.__name__}, but only forward and forward_features are supported. Pass the "
            "module, and select the features with layer= or tap=."
        )
    return owner


def unwrap_model(model: Any) -> Any:
    """Remove the wrappers that data parallelism, weight averaging, `torch.compile` and PEFT add."""
    if next((base.__name__ for base in type(model).__mro__ if "forward" in vars(base)), "") in WRAPPER_CLASS_NAMES:
        return unwrap_model(model.module)
    if isinstance(model, nn.Module) and hasattr(model, "_orig_mod"):
        return unwrap_model(model._orig_mod)
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def get_module_path(model: nn.Module, submodule: nn.Module) -> str:
    return next(path for path, module in model.named_modules() if module is submodule)


def find_submodule(model: nn.Module, tower: nn.Module, name: str) -> nn.Module:
    """Resolve `name` relative to `model` or a wrapper around it, or else to its base model or its vision tower."""
    modules, path = dict(model.named_modules(remove_duplicate=False)), name
    base_prefix = f"{getattr(model, 'base_model_prefix', '')}."
    for prefix in (*WRAPPER_PREFIXES, *WRAPPER_PREFIXES, base_prefix):  # twice, because the nesting order varies
        if path not in modules:
            path = f"{path}.".removeprefix(prefix).removesuffix(".")
    candidates = [path] if path in modules else {base_prefix + path, f"{get_module_path(model, tower)}.{path}"}
    if len(matching_paths := sorted(modules.keys() & candidates)) != 1:
        suggestions = " or ".join(matching_paths or difflib.get_close_matches(path, modules, 3))
        raise BackboneError(
            f"--submodule (submodule=) is {name!r}, which is not a path in the model's named_modules(). "
            + (
                f"Did you mean {suggestions}?"
                if suggestions
                else f"Its top level has {', '.join(dict(model.named_children()))}."
            )
        )
    return modules[matching_paths[0]]


def select_scope(model: nn.Module, tower: nn.Module, options: ParsedOptions) -> nn.Module:
    """Return `tower`, or else the full `model` if `options` select features outside the tower."""
    submodule = tower if options.submodule is None else find_submodule(model, tower, options.submodule)
    return tower if options.output_key is None and submodule in tower.modules() else model
