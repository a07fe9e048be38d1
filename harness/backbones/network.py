"""A vision tower and the settings needed to call it, in the same representation for every library."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from harness.runtime.state_guard import StateGuard
from harness.stored_strings import Library

from .normalization import IMAGENET, Normalization
from .options import TrainingHistory

Forward = Callable[[Tensor], Any]
Override = tuple[object, str, object]  # the owner, name and value of an attribute to set during a forward pass


@dataclass(frozen=True)
class Network:
    module: nn.Module  # the vision tower; for a function, the modules that it calls
    forward: Forward
    library: Library
    model_type: str  # a class name, or a timm architecture name
    full_model: Any  # `module` with its heads and other towers. Module paths are relative to it
    full_forward: Forward
    normalization: Normalization = IMAGENET
    declared_size: tuple[int, int] | None = None  # height, width
    trailing_token_count: int = 0  # the number of tokens after the patch tokens, such as YOLOS's detection tokens
    overrides: list[Override] = field(default_factory=list)
    missing_keys: tuple[str, ...] = ()  # state dict keys that the checkpoint is missing; their tensors are NaN
    notes: tuple[str, ...] = ()  # sentences stored in the result: which features and weights are used
    assumptions: tuple[str, ...] = ()  # the same for the choices that were neither provided nor declared
    history: TrainingHistory = TrainingHistory()  # set if `weights` were loaded into a copy of a live module
    is_function: bool = False
    has_custom_code: bool = True
    seed: int = 0  # for a model that draws random numbers

    @property
    def architecture(self) -> str:
        return f"{self.library} {self.model_type}"

    @property
    def is_library_model(self) -> bool:
        return self.library != Library.TORCH

    @property
    def device(self) -> torch.device:
        tensors = chain(self.module.parameters(), self.module.buffers())
        return next((tensor.device for tensor in tensors), torch.device("cpu"))

    def add_assumption(self, assumption: str) -> "Network":
        return replace(self, assumptions=(*self.assumptions, assumption))

    @contextmanager
    def apply_overrides(self) -> Iterator[StateGuard]:
        """Set `overrides`. On exit, undo them and every change that the modules made to their own attributes.

        For example, Swin permanently reduces its window size after a small input, and other models register hooks.
        """
        with StateGuard() as guard:
            guard.save_all_attributes([*self.module.modules(), *(override[0] for override in self.overrides)])
            for owner, name, value in self.overrides:
                setattr(owner, name, value)
            yield guard

    def run_forward(self, pixels: Tensor) -> Any:
        """Call `forward` with the same state and seed every time, so that no pass depends on an earlier one."""
        with self.apply_overrides() as guard:
            guard.seed_random_state(self.seed, pixels.device)
            if self.has_custom_code:
                guard.guard_called_modules(list(self.module.modules()))
                for buffer in self.module.buffers():  # a quantization observer updates its range in eval mode too
                    guard.set_attribute(buffer, "data", buffer.data.clone())
            return self.forward(pixels.clone() if self.has_custom_code else pixels)  # it may write to its input

    def try_forward(self, pixels: Tensor, observer: AbstractContextManager[Any]) -> Any:
        """Run one pass in eval mode inside `observer`. Return None if it fails, which the probe reports later."""
        with suppress(Exception), torch.no_grad(), StateGuard() as guard:
            guard.set_inference_state(self.module, None if self.is_function else self.device)
            with observer:
                return self.run_forward(pixels.to(self.device))
        return None
