"""The library adapter for a function, or for a module or bound method that is not from timm or transformers."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from harness.backbones.checkpoints.checkpoint import Checkpoint
from harness.backbones.features.trace import iter_tensors
from harness.backbones.module_types import get_method_owner, is_timm, is_transformers
from harness.backbones.network import Forward, Network, Override
from harness.backbones.normalization import Normalization
from harness.errors import BackboneError
from harness.runtime.state_guard import StateGuard
from harness.stored_strings import Library, NormalizationOrigin

from .adapter import LibraryAdapter


@dataclass(frozen=True)
class TorchAdapter(LibraryAdapter):
    """Each timm or transformers model inside a custom one gets its own adapter's overrides and normalization."""

    get_inner_adapter: Callable[[nn.Module], LibraryAdapter] = field(kw_only=True)

    def create_network(self, model: Any) -> Network:
        owner = get_method_owner(model)
        module = owner if isinstance(owner, nn.Module) else _find_called_modules(model)
        # An image-text model is called on images only.
        has_text_input = hasattr(model, "encode_text") and len(inspect.signature(module.forward).parameters) > 1
        forward = getattr(model, "encode_image", model) if has_text_input else model
        network = Network(
            module,
            forward,
            Library.TORCH,
            type(owner).__name__,
            module,
            forward,
            declared_size=_find_declared_size(module),
            is_function=module is not owner,
        )
        # A module that calls a timm model's layers one by one may depend on what the overrides change.
        adapted_network = replace(network, overrides=self.list_overrides(module))
        outputs = [
            _run_once(variant)[0] for variant in (network, adapted_network) if any(map(is_timm, module.modules()))
        ]
        return network if outputs and outputs[0] and not _are_close(*outputs) else adapted_network

    def read_normalization(self, network: Network, checkpoint: Checkpoint | None) -> Normalization | None:
        """Return the `image_mean` and `image_std` of a submodule, or else the mean and std of the library models.

        Submodules that the forward pass does not call, such as a teacher, are ignored.
        """
        called_modules = _run_once(network)[1] or {*network.module.modules()}
        modules = [module for module in network.module.modules() if not called_modules.isdisjoint(module.modules())]
        normalizations = [
            Normalization(tuple(map(float, mean)), tuple(map(float, std)), NormalizationOrigin.CHECKPOINT)
            for module in modules
            if isinstance(mean := getattr(module, "image_mean", None), list | tuple)
            and isinstance(std := getattr(module, "image_std", None), list | tuple)
            and len(mean) == len(std) == 3
        ] or [
            normalization
            for model in _list_library_models(network.module)
            if model in modules
            if (
                normalization := self.get_inner_adapter(model).read_normalization(
                    replace(network, full_model=model), None
                )
            )
        ]
        if len(distinct_values := {normalization.values[:2] for normalization in normalizations}) > 1:
            raise BackboneError(
                f"The model's parts expect different means and stds: {' and '.join(map(str, sorted(distinct_values)))}."
                " Pass --mean (mean=) and --std (std=)."
            )
        return next(iter(normalizations), None)

    def list_overrides(self, model: Any) -> list[Override]:
        inner_models = _list_library_models(model)
        return [override for inner in inner_models for override in self.get_inner_adapter(inner).list_overrides(inner)]


def _list_library_models(module: nn.Module) -> list[nn.Module]:
    is_library_model = is_timm(module) or is_transformers(module)
    return [module] if is_library_model else [m for child in module.children() for m in _list_library_models(child)]


def _run_once(network: Network) -> tuple[list[Tensor], set[nn.Module]]:
    """Return the output tensors for a test input, or none if the pass fails, and the modules that it calls."""
    called_modules = set[nn.Module]()
    with nn.modules.module.register_module_forward_pre_hook(lambda module, _: called_modules.add(module)):
        output = network.try_forward(torch.linspace(-1, 1, 224).expand(1, 3, 224, 224), nullcontext())
    return list(iter_tensors(output)), called_modules


def _are_close(tensors: list[Tensor], others: list[Tensor]) -> bool:
    return len(tensors) == len(others) and all(
        x.shape == y.shape and torch.allclose(x, y, 1e-3, 1e-3) for x, y in zip(tensors, others, strict=True)
    )


def _find_called_modules(function: Forward) -> nn.Module:
    """Return the module that `function` calls, or a list of them. If the call fails, the probe reports it."""
    with torch.no_grad(), StateGuard() as guard:
        guard.seed_random_state()
        guard.guard_referenced_modules(function)
        modules = guard.guard_called_modules([])
        with suppress(Exception):
            function(torch.zeros(1, 3, 224, 224))
    return modules[0] if len(modules) == 1 else nn.ModuleList(modules)


def _find_declared_size(module: nn.Module) -> tuple[int, int] | None:
    values = (
        getattr(owner, name, None)
        for owner in module.modules()
        for name in ("image_size", "img_size", "input_resolution")
    )
    sizes = ((value, value) if isinstance(value, int) else value for value in values)
    return next(((size[0], size[1]) for size in sizes if isinstance(size, list | tuple) and len(size) == 2), None)
