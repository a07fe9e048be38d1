"""Record one eager forward pass as a graph of the tensors that depend on the input, and the module calls around them.

Unlike `torch.fx`, this runs the real forward pass, so shape-dependent control flow and plain functions are supported.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from harness.backbones.grid.layout import Layout, find_layout
from harness.backbones.grid.receptive_field import ReceptiveField, propagate_receptive_field
from harness.errors import BackboneError
from harness.runtime.interception import TorchFunctionInterceptor
from harness.runtime.state_guard import StateGuard


def get_operation_name(func: Callable[..., Any]) -> str:
    """Return the name of `func` without surrounding underscores: "add" for `torch.add`, `add_` and `__add__`.

    A tensor property such as `mT` is intercepted as its descriptor's `__get__`, and gets the property's name.
    """
    name = getattr(func, "__name__", "")
    return (getattr(func, "__self__").__name__ if name == "__get__" else name).strip("_")  # noqa: B009


def iter_tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from iter_tensors(item)
    elif isinstance(value, Mapping):
        yield from iter_tensors(list(value.values()))
    elif is_dataclass(value) and not isinstance(value, type):
        yield from iter_tensors([getattr(value, data_field.name, None) for data_field in fields(value)])


def unwrap_output(output: Any) -> Any:
    """Convert a NumPy array, and select the features that transformers' output classes declare."""
    if isinstance(output, Mapping) and ("last_hidden_state" in output or "feature_maps" in output):
        return output["last_hidden_state"] if "last_hidden_state" in output else output["feature_maps"][-1]
    return torch.from_numpy(np.ascontiguousarray(output)) if isinstance(output, np.ndarray) else output


@dataclass(frozen=True, eq=False)
class TensorNode:
    """A traced tensor: one that depends on the input image. An in-place operation creates a new node."""

    index: int  # in `Trace.nodes`
    shape: tuple[int, ...]
    receptive_field: ReceptiveField | None
    layout: Layout | None  # from `receptive_field`, or else from `shape`
    operation: str = "input"  # from `get_operation_name`
    func: Callable[..., Any] | None = None
    parents: tuple["TensorNode", ...] = field(default=(), repr=False)  # the traced operands, so no weights
    is_first_operand_traced: bool = True  # False for attention with a learned query, for example

    @property
    def channel_count(self) -> int:
        return self.shape[1 if self.require_layout().axis_order == "channels_first" else -1]

    def require_layout(self, subject: str = "The features'") -> Layout:
        if not self.layout:
            raise BackboneError(
                f"{subject} shape {self.shape} is not a grid over the image. Expected (1, channels, rows, cols), "
                "(1, rows, cols, channels) or (1, tokens, channels), with a whole number of pixels per cell. Windowed "
                "attention supports only --tap tokens (tap='tokens'). --submodule (submodule=) selects other features."
            )
        return self.layout

    def find_ancestors(self) -> set["TensorNode"]:
        """Return this node and those from which it is computed."""
        ancestors, frontier = set[TensorNode](), {self}
        while frontier:
            ancestors |= frontier
            frontier = {parent for node in frontier for parent in node.parents} - ancestors
        return ancestors


@dataclass(frozen=True, eq=False)
class ModuleCall:
    """One call of a submodule. In `inputs` and `outputs`, None is a tensor that does not depend on the image."""

    name: str
    module: nn.Module
    call_index: int  # among the calls of `module`, from 0
    inputs: list[TensorNode | None]
    outputs: list[TensorNode | None]
    node_range: range  # the indices of the nodes that were created during the call


@dataclass(frozen=True)
class Trace:
    input_size: tuple[int, int]  # height, width
    nodes: list[TensorNode]  # in execution order
    calls: list[ModuleCall]  # in order of return, so a module comes after the submodules that it calls
    outputs: list[TensorNode | None]
    output: Any  # what the forward pass returned

    def find_calls(self, module: nn.Module) -> list[ModuleCall]:
        return [call for call in self.calls if call.module is module]


def trace_forward(
    forward: Callable[[Tensor], Any], modules: list[tuple[str, nn.Module]], pixels: Tensor, trailing_token_count: int
) -> Trace:
    """Trace `forward(pixels)` and the calls of the named `modules`. Shapes are recorded, and values are not."""
    input_size = pixels.shape[2], pixels.shape[3]
    nodes, node_by_tensor = list[TensorNode](), WeakTensorKeyDictionary()
    calls: list[ModuleCall] = []
    call_stacks: dict[nn.Module, list[tuple[int, list[TensorNode | None]]]] = {}  # (first node index, inputs)
    call_indices: dict[nn.Module, int] = {}

    def add_node(tensor: Tensor, receptive_field: ReceptiveField | None, *fields: Any) -> None:
        arguments = tuple(tensor.shape), input_size, trailing_token_count
        layout = (receptive_field and receptive_field.to_layout(*arguments)) or find_layout(*arguments)
        nodes.append(TensorNode(len(nodes), arguments[0], receptive_field, layout, *fields))
        node_by_tensor[tensor] = nodes[-1]

    def get_nodes(value: Any) -> list[TensorNode | None]:
        return [node_by_tensor.get(tensor) for tensor in iter_tensors(value)]

    def handle_call(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        operands = list(iter_tensors([args, kwargs]))
        if not (parents := tuple(node for node in get_nodes(operands) if node)):
            return func(*args, **kwargs)
        versions = {id(tensor): tensor._version for tensor in operands if not tensor.is_inference()}
        operation, is_first_operand_traced = get_operation_name(func), operands[0] in node_by_tensor
        result = func(*args, **kwargs)
        for tensor in iter_tensors(args[0] if func is Tensor.__setitem__ else result):
            # An operand that is returned with the same version counter, as by a no-op `contiguous`, keeps its node.
            # Inference tensors have no version counter.
            if tensor.is_inference() or versions.get(id(tensor)) != tensor._version:
                receptive_field = propagate_receptive_field(
                    operation, args, kwargs, [parent.receptive_field for parent in parents], tuple(tensor.shape)
                )
                add_node(tensor, receptive_field, operation, func, parents, is_first_operand_traced)
        return result

    def record_module_entry(module: nn.Module, args: Any, kwargs: Any) -> None:
        call_stacks.setdefault(module, []).append((len(nodes), get_nodes([args, kwargs])))

    def record_module_exit(name: str, module: nn.Module, _args: Any, output: Any) -> None:
        start_index, inputs = call_stacks[module].pop()
        call_indices[module] = call_indices.get(module, -1) + 1
        calls.append(
            ModuleCall(name, module, call_indices[module], inputs, get_nodes(output), range(start_index, len(nodes)))
        )

    add_node(pixels, ReceptiveField(input_size))
    with StateGuard() as guard:
        for name, module in modules:
            if not isinstance(module, torch.jit.ScriptModule):  # TorchScript does not support hooks
                guard.enter_context(module.register_forward_pre_hook(record_module_entry, with_kwargs=True))
                guard.enter_context(module.register_forward_hook(partial(record_module_exit, name)))
        with TorchFunctionInterceptor(handle_call):
            output = unwrap_output(forward(pixels))
    if len(tensors := list(iter_tensors(output))) == 1 and tensors[0] not in node_by_tensor:  # NumPy, or TorchScript
        add_node(tensors[0], None, "untraced", None, (nodes[-1],))
    return Trace(input_size, nodes, calls, get_nodes(output), output)
