"""Capture intermediate tensors during a network's own forward pass."""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import is_dataclass
from functools import partial
from typing import Any, TypeVar

from torch import Tensor

from harness.backbones.network import Network
from harness.backbones.options import FeatureSite
from harness.errors import BackboneError
from harness.runtime.interception import enable_early_stop
from harness.runtime.state_guard import StateGuard

Key = TypeVar("Key")
TensorCallback = Callable[[Tensor], Any]  # a tap on a fused projection replaces the tensor with a non-None result
Tap = Callable[[TensorCallback], AbstractContextManager[Any]]  # while active, it passes one tensor to the callback


def capture_tensors(
    run_forward: Callable[[], Any], taps: Mapping[Key, Tap], *, stop_early: bool = False
) -> tuple[Any, dict[Key, Tensor], Counter[Key]]:
    """Run one forward pass, and return its output, the last tensor of each tap and the number of calls of each tap.

    With `stop_early`, the pass ends once every tap has been called exactly once, and the output is then None.
    """
    output, tensors, call_counts = None, dict[Key, Tensor](), Counter[Key]()
    with StateGuard() as guard, enable_early_stop() as stop_forward:

        def record_tensor(key: Key, tensor: Tensor) -> None:
            call_counts[key] += 1
            is_last = stop_early and call_counts.total() == len(call_counts) == len(taps)
            tensors[key] = tensor if is_last else tensor.clone()  # later layers may modify it in place
            if is_last:
                stop_forward()

        for key, tap in taps.items():
            guard.enter_context(tap(partial(record_tensor, key)))
        output = run_forward()
    return output, tensors, call_counts


def capture_sites(
    network: Network, pixels: Tensor, taps: Mapping[FeatureSite, Tap], *, stop_early: bool = False
) -> tuple[dict[FeatureSite, Tensor], Counter[FeatureSite]]:
    """Return each site's tensor in the network's native layout, and its call count.

    Unless the pass stops early, the last feature map is included as `FeatureSite()`.
    """
    output, tensors, call_counts = capture_tensors(partial(network.run_forward, pixels), taps, stop_early=stop_early)
    if missing_sites := [site for site in taps if site not in tensors]:
        raise BackboneError(f"Cannot read {missing_sites[0]}: the forward pass does not call that module.")
    return tensors if output is None else tensors | {FeatureSite(): output}, call_counts


def select_output(output: Any, key: Any) -> Any:
    items = get_output_items(output)
    with suppress(KeyError, IndexError, ValueError):
        return items[key] if key in items else list(items.values())[int(key)]
    raise BackboneError(f"--output-key (output_key=) is {key!r}, but the model returns {describe_output(output)}.")


def get_output_items(output: Any) -> dict[str, Any]:
    """Return the items of a dictionary, a sequence, a named tuple or a dataclass, by key."""
    if isinstance(output, list | tuple):
        return dict(zip(getattr(output, "_fields", map(str, range(len(output)))), output, strict=True))
    return dict(output) if isinstance(output, Mapping) else vars(output) if is_dataclass(output) else {}


def describe_output(output: Any) -> str:
    if isinstance(output, Tensor):
        return f"shape {tuple(output.shape)}"
    items = (f"{key}: {describe_output(value)}" for key, value in get_output_items(output).items())
    return f"[{text}]" if (text := ", ".join(items)) else f"a {type(output).__name__}"
