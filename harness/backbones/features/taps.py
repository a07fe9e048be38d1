"""Find a network's blocks, and the tap for a feature site: a block's output, or its attention's query, key or value."""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from inspect import getattr_static
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from harness.backbones.options import FeatureSite
from harness.errors import BackboneError
from harness.runtime.interception import TorchFunctionInterceptor

from .capture import Tap, TensorCallback
from .fused_projection import find_fused_channels
from .trace import iter_tensors

# The attribute names of a separate projection layer. For the key, they are k_proj, key, k and to_k.
PROJECTION_ATTRIBUTES = {
    name: (f"{name[0]}_proj", name, name[0], f"to_{name[0]}") for name in ("query", "key", "value")
}
FUSED_PROJECTION_PATTERN = re.compile(r"qkv|query_key_value|in_proj|c_attn")
HEAD_COUNT_ATTRIBUTES = ("num_heads", "num_attention_heads", "heads", "n_heads", "n_head", "nhead")
CONTAINER_TYPES = (nn.ModuleList, nn.Sequential, nn.ModuleDict)
NON_BLOCK_NAME_PATTERN = re.compile(r"(^|_)(stem|embed(der|ding)?|pool(er|ing)?|downsampl(e|er|ing))s?\d*$")


def find_blocks(module: nn.Module) -> list[nn.Module]:
    """Return the transformer layers, or the residual blocks of all stages, in registration order.

    A block is a non-leaf child of a container, and is itself neither a container nor a stage.
    """
    blocks = []
    for name, child in module.named_children():
        if NON_BLOCK_NAME_PATTERN.search(name) or next(child.children(), None) is None:
            continue
        is_stage = any(
            isinstance(getattr(child, attribute, None), CONTAINER_TYPES) for attribute in ("blocks", "layers")
        )
        if _is_container(module) and not _is_container(child) and not is_stage:
            blocks.append(child)
        else:
            blocks += find_blocks(child)
    return blocks


def _is_container(module: nn.Module) -> bool:
    """Return whether `module` is one of `CONTAINER_TYPES`, or a stage whose blocks are its direct children."""
    is_flat_stage = type(module).__name__.endswith("Stage") and not any(
        isinstance(child, CONTAINER_TYPES) for child in module.children()
    )
    return is_flat_stage or isinstance(module, CONTAINER_TYPES)


def find_attention(block: nn.Module) -> nn.Module | None:
    return next(
        (
            module
            for module in block.modules()
            if _find_separate_projection(module, "key") is not None
            or _find_fused_projections(module)
            or _is_multihead_attention(module)
        ),
        None,
    )


def _find_separate_projection(attention: nn.Module | None, tap_name: str) -> nn.Module | None:
    candidates = (getattr(attention, name, None) for name in PROJECTION_ATTRIBUTES[tap_name])
    return next((candidate for candidate in candidates if isinstance(candidate, nn.Module)), None)


def _find_fused_projections(attention: nn.Module) -> list[nn.Module | nn.Parameter]:
    """Return the children and 2-D parameters that may be a fused QKV projection, judging by name or output width."""
    matrices = [(name, weight) for name, weight in attention.named_parameters(recurse=False) if weight.ndim == 2]
    members: list[tuple[str, nn.Module | nn.Parameter]] = [*attention.named_children(), *matrices]
    return [
        member
        for name, member in members
        if FUSED_PROJECTION_PATTERN.search(name)
        or (isinstance(member, nn.Linear) and member.out_features == 3 * member.in_features)
    ]


def _is_multihead_attention(attention: nn.Module) -> bool:
    return getattr_static(attention, "forward", None) is nn.MultiheadAttention.forward  # False if it is overridden


def count_heads(block: nn.Module) -> int:
    """Return the number of heads that the block's attention module or its `config` declares, or else 0."""
    attention = find_attention(block)
    owners = (attention, getattr(attention, "config", None))
    counts = (getattr(owner, name, None) for owner in owners for name in HEAD_COUNT_ATTRIBUTES)
    return next((count for count in counts if isinstance(count, int)), 0)


def find_tap(blocks: list[nn.Module], site: FeatureSite, run_forward: Callable[[], object]) -> Tap:
    if not blocks:
        raise BackboneError(f"Cannot read {site}: no list of blocks was found in the model.")
    block = blocks[-1 if site.layer is None else site.layer]
    if site.tap == "tokens":
        return partial(_attach_output_tap, block)
    attention, qkv_index = find_attention(block), list(PROJECTION_ATTRIBUTES).index(site.tap)
    if (projection := _find_separate_projection(attention, site.tap)) is not None:
        return partial(_attach_output_tap, projection)
    if attention is None:
        raise BackboneError(f"Cannot read {site}: that block has no attention module with a {site.tap} projection.")
    if _is_multihead_attention(attention):
        return partial(_attach_multihead_attention_tap, attention, qkv_index)
    for fused_projection in _find_fused_projections(attention):
        # Each candidate is a tap on the whole projection, and the bias that its output does not include yet.
        candidates: list[tuple[Tap, Tensor | None]] = [
            (partial(_attach_weight_tap, getattr(fused_projection, "weight", fused_projection)), None)
        ]
        if isinstance(fused_projection, nn.Module):
            # BEiT and EVA store the bias outside the layer, as `q_bias` and so on. They either add it to the layer's
            # output, or call `F.linear` with the layer's weight, in which case a forward hook never runs.
            candidates.insert(
                0, (partial(_attach_output_tap, fused_projection), getattr(attention, f"{site.tap[0]}_bias", None))
            )
        for tap, bias in candidates:
            if qkv_channels := find_fused_channels(run_forward, tap):
                return partial(_attach_channel_tap, tap, qkv_channels[qkv_index], bias)
    raise BackboneError(
        f"Cannot read {site}: the {site.tap} channels of that block's fused projection cannot be determined, because "
        "its output does not reach a traceable softmax attention over the grid cells."
    )


def _attach_output_tap(module: nn.Module, callback: TensorCallback) -> AbstractContextManager[Any]:
    return module.register_forward_hook(lambda _module, _inputs, output: callback(next(iter_tensors(output))))


def _attach_weight_tap(fused_weight: Any, callback: TensorCallback) -> AbstractContextManager[Any]:
    """Intercept the `F.linear` calls that use `fused_weight`, and pass the whole projection's output to `callback`.

    A model may instead apply row slices of the weight to the same input, as in `weight.chunk(3)`. The whole projection
    is then computed once for that input, with the tensors of which the weight and bias slices are views (`_base`).
    """
    cached_input = fused_output = None

    def handle_call(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        nonlocal cached_input, fused_output
        arguments = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs if func is F.linear else {}
        weight, bias = arguments.get("weight"), arguments.get("bias")
        if weight is not None and weight is fused_weight:
            result = func(*args, **kwargs)
            return result if (replacement := callback(result)) is None else replacement
        if (
            weight is None
            or weight._base is not fused_weight
            or not weight.is_contiguous()
            or (bias is not None and bias._base is None)
        ):
            return func(*args, **kwargs)
        if arguments["input"] is not cached_input:
            cached_input = arguments["input"]
            fused_output = F.linear(cached_input, weight._base, None if bias is None else bias._base)
            fused_output = fused_output if (replacement := callback(fused_output)) is None else replacement
        assert fused_output is not None
        start_row = (weight.storage_offset() - weight._base.storage_offset()) // weight.shape[1]
        # `find_fused_channels` needs the result to descend from its autograd leaf. Without gradients, the model's own
        # call runs unchanged.
        return (
            fused_output[..., start_row : start_row + len(weight)].contiguous()
            if fused_output.requires_grad
            else func(*args, **kwargs)
        )

    return TorchFunctionInterceptor(handle_call)


def _attach_channel_tap(
    projection_tap: Tap, channel_indices: Tensor, bias: Tensor | None, callback: TensorCallback
) -> AbstractContextManager[Any]:
    return projection_tap(lambda output: callback(output[..., channel_indices] + (0 if bias is None else bias)))


def _attach_multihead_attention_tap(
    attention: Any, qkv_index: int, callback: TensorCallback
) -> AbstractContextManager[Any]:
    """Recompute one input projection of `nn.MultiheadAttention`, which projects and attends in a single torch call.

    Its `in_proj_weight` has the documented order query, key, value.
    """
    tap_name = list(PROJECTION_ATTRIBUTES)[qkv_index]

    def compute_projection(_module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        weight = getattr(attention, f"{tap_name[0]}_proj_weight")
        weight = attention.in_proj_weight.chunk(3)[qkv_index] if weight is None else weight
        bias = None if attention.in_proj_bias is None else attention.in_proj_bias.chunk(3)[qkv_index]
        callback(F.linear(args[qkv_index] if qkv_index < len(args) else kwargs[tap_name], weight, bias))

    return attention.register_forward_pre_hook(compute_projection, with_kwargs=True)
