"""Temporary changes to a model, to the random number generators, or to torch's global settings."""

import inspect
import random
import re
import sys
import threading
import traceback
from collections import OrderedDict, deque
from collections.abc import Collection, Iterable
from contextlib import ExitStack, suppress
from dataclasses import is_dataclass
from functools import cache
from itertools import chain, takewhile
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from harness.errors import BackboneError

CONTAINER_TYPES = (dict, list, set, deque)
GENERATOR_TYPES = {torch.Generator, np.random.Generator, np.random.RandomState, random.Random}
MAX_TRAVERSED_LENGTH = 10_000  # a longer container is data, such as a dataset's index, so its items are not visited
LIBRARY_PACKAGES = ("torch.nn.modules.", "torchvision.", "timm.", "transformers.")


class StateGuard(ExitStack):
    """On exit, even by an exception, undoes in reverse order every change that was registered with it.

    Register a hook's handle with `enter_context`. A copy of the model cannot replace this guard, because closures
    would still call the original, and `torch.func.functional_call` restores neither modes nor attributes.
    """

    def save_attribute(self, owner: object, name: str) -> None:
        """Restore one existing attribute on exit. This also works for properties, such as a tensor's `data`."""
        self.callback(setattr, owner, name, getattr(owner, name))

    def set_attribute(self, owner: object, name: str, value: object) -> None:
        """Set one existing attribute until exit."""
        self.save_attribute(owner, name)
        setattr(owner, name, value)

    def save_all_attributes(self, owners: Iterable[object], depth: int = 1) -> None:
        """Restore the containers and generators among `list_attribute_values` on exit. Hooks are in containers."""
        values = list_attribute_values(owners, depth)
        containers = [value for value in values if isinstance(value, CONTAINER_TYPES)]
        self.callback(_restore_containers, containers, list(map(_list_contents, containers)))
        for value in (value for value in values if type(value) in GENERATOR_TYPES):
            if isinstance(value, np.random.Generator):
                self.save_attribute(value.bit_generator, "state")
            elif isinstance(value, random.Random):
                self.callback(value.setstate, value.getstate())
            else:
                self.callback(value.set_state, value.get_state())

    def seed_random_state(self, seed: int = 0, device: torch.device | None = None) -> None:
        """Seed the global generators of Python, NumPy and torch until exit.

        `torch.manual_seed` is avoided, because it also queues a seed for CUDA if that is not initialized yet.
        """
        self.callback(random.setstate, random.getstate())
        self.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed)
        for generator in (torch.default_generator, *torch.cuda.default_generators):
            self.callback(generator.set_state, generator.get_state())
            generator.manual_seed(seed)
        if device and device.type == "mps":
            self.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
            torch.mps.manual_seed(seed)

    def set_inference_state(self, root_module: nn.Module, device: torch.device | None) -> None:
        """Put `root_module` in eval mode until exit and, unless `device` is None, in float32 on `device`.

        Custom code may write to a tensor in `eval` or `forward`, as LoRA layers that merge their weights do. It gets
        a copy of each tensor's data, because undoing such a write by `train` would leave a rounding error.
        """
        modules = list(root_module.modules())
        weights, needs_copy = {*root_module.parameters(), *root_module.buffers()}, has_custom_code(modules)
        if any(map(nn.parameter.is_lazy, weights)):  # a forward pass would change the class of their modules
            raise BackboneError("The model has uninitialized lazy parameters. Run one forward pass first.")
        self.save_all_attributes(modules, depth=4)
        values = list_attribute_values(modules, 2) if needs_copy else []
        for array in (value for value in values if isinstance(value, np.ndarray) and value.flags.writeable):
            self.callback(np.copyto, array, array.copy())
        for tensor in weights.union(value for value in values if isinstance(value, Tensor)):
            is_converted = device is not None and tensor in weights
            dtype = torch.float32 if is_converted and tensor.is_floating_point() else None
            if isinstance(tensor, nn.Parameter):  # an override of `train` may freeze parameters
                self.callback(_restore_gradient, tensor, tensor.requires_grad, tensor.grad)
            if needs_copy or dtype not in (None, tensor.dtype) or (is_converted and tensor.device != device):
                self.set_attribute(tensor, "data", tensor.data.to(device if is_converted else None, dtype, copy=True))
        for module in modules:
            self.save_attribute(module, "training")  # TorchScript stores it outside `__dict__`
            if hasattr(module, "require_forward_param_sync"):  # DDP's forward pass would wait for the other ranks
                vars(module)["require_forward_param_sync"] = False
            if "_original_forward" in vars(module):  # accelerate's autocast would override the recorded dtype
                module.forward = vars(module)["_original_forward"]
        with suppress(NotImplementedError):  # the mode of an exported program is fixed
            root_module.eval()
        if "torch._dynamo" in sys.modules:  # compiled code would bypass hooks, and recompile for each image size
            self.enter_context(torch.compiler.set_stance("force_eager"))

    def guard_referenced_modules(self, function: object) -> None:
        """Apply `set_inference_state` to the modules that `function` names. It may change them before a call."""
        if inspect.isfunction(function):
            variables = inspect.getclosurevars(function)
            for value in (*variables.nonlocals.values(), *variables.globals.values()):
                if isinstance(value, nn.Module):
                    self.set_inference_state(value, None)

    def guard_called_modules(self, known_modules: Collection[nn.Module]) -> list[nn.Module]:
        """Apply `set_inference_state` to each other module that the caller runs, and return a list that collects them.

        A method such as `model.forward_features` triggers no hook on `model`, so that is found in the call stack.
        """
        thread_id, caller_frame = threading.get_ident(), sys._getframe(1)
        guarded_modules, root_modules = set(known_modules), list[nn.Module]()

        def guard_module(module: nn.Module, _inputs: Any) -> None:
            if module in guarded_modules or threading.get_ident() != thread_id:
                return
            frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
            owners = (frame.f_locals.get("self") for frame in takewhile(lambda f: f is not caller_frame, frames))
            *_, root = module, *(o for o in owners if isinstance(o, nn.Module) and o not in guarded_modules)
            root_modules.append(root)
            guarded_modules.update(root.modules())
            self.set_inference_state(root, None)
            guard_module(module, _inputs)  # `root` may not have registered it

        self.enter_context(nn.modules.module.register_module_forward_pre_hook(guard_module))
        return root_modules


def has_custom_code(modules: Iterable[nn.Module]) -> bool:
    """Return False only for the layers of `LIBRARY_PACKAGES`, which write to no tensor in eval mode."""
    return any(
        not type(module).__module__.startswith(LIBRARY_PACKAGES)
        or module._forward_hooks
        or module._forward_pre_hooks
        or "forward" in vars(module)
        for module in modules
    )


def list_attribute_values(owners: Iterable[object], depth: int) -> list[Any]:
    """Return each owner's `__dict__`, and the values that are nested in it up to `depth` containers deep.

    An attribute that is a plain object, such as a config, is represented by its `__dict__`. Further down, only configs
    are, because other objects may lead to a whole training program.
    """
    values: list[Any] = [vars(owner) for owner in owners]
    level = [
        vars(value) if _is_plain_object_type(type(value)) else value  # type: ignore[arg-type]
        for value in chain.from_iterable(map(dict.values, values))
    ]
    for _ in range(depth - 1):
        values += level
        level = [
            vars(item) if _is_config_type(type(item)) else item  # type: ignore[arg-type]
            for value in level
            if isinstance(value, (*CONTAINER_TYPES, tuple)) and len(value) <= MAX_TRAVERSED_LENGTH
            for item in (value.values() if isinstance(value, dict) else value)
        ]
    return values + level


@cache
def _is_plain_object_type(value_type: type) -> bool:
    is_special = issubclass(value_type, (*CONTAINER_TYPES, tuple, int, str, Tensor, nn.Module, type, type(sys)))
    return value_type.__dictoffset__ != 0 and not is_special and value_type not in GENERATOR_TYPES


@cache
def _is_config_type(value_type: type) -> bool:
    is_config = is_dataclass(value_type) or re.search(
        "namespace|config|cfg|options|settings", value_type.__name__, re.I
    )
    return bool(is_config) and _is_plain_object_type(value_type)


def _list_contents(container: Any) -> tuple[Any, ...]:
    """Return a container's items, or a dictionary's keys followed by its values."""
    if not container:
        return ()
    return (*container, *container.values()) if isinstance(container, dict) else tuple(container)


def _restore_containers(containers: list[Any], saved_contents: list[tuple[Any, ...]]) -> None:
    for container, saved in zip(containers, saved_contents, strict=True):
        if len(contents := _list_contents(container)) == len(saved) and all(map(is_, contents, saved)):
            continue
        # A subclass may forbid or redefine these methods, as a frozen config does.
        base: Any = next(base for base in (OrderedDict, *CONTAINER_TYPES) if isinstance(container, base))
        base.clear(container)
        if isinstance(container, dict):
            for key, value in zip(saved, saved[len(saved) // 2 :], strict=False):
                base.__setitem__(container, key, value)
        else:
            (set.update if base is set else base.extend)(container, saved)


def _restore_gradient(parameter: nn.Parameter, requires_grad: bool, gradient: Tensor | None) -> None:
    if parameter.requires_grad != requires_grad or parameter.grad is not gradient:
        parameter.requires_grad, parameter.grad = requires_grad, gradient
