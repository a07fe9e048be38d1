"""Determine which output channels of a fused QKV projection are the query, the key and the value."""

from collections.abc import Callable
from typing import Any

import torch

from harness.runtime.interception import TorchFunctionInterceptor, enable_early_stop

from .capture import Tap
from .trace import get_operation_name, iter_tensors

MATMUL_OPERATIONS = ("matmul", "bmm", "einsum", "baddbmm")


def find_fused_channels(run_forward: Callable[[], object], projection_tap: Tap) -> list[torch.Tensor] | None:
    """Return the channel indices of the query, key and value, or None if one forward pass does not determine them.

    Models concatenate the three in any order, or interleave them per head. So the projection's output is replaced with
    an autograd leaf, and the forward pass runs up to the attention. The nonzero gradients of each attention operand
    then show which channels it is computed from, through any reshape, normalization or rotary embedding.

    The operands are the arguments of `scaled_dot_product_attention`, or those of an explicit matmul, softmax, matmul.
    """
    leaves: list[torch.Tensor] = []  # empty until the projection has run, then its output
    # The query and key, then the attention weights and value, in any order.
    matmul_operands: list[list[torch.Tensor]] = []
    logit_sums: list[torch.Tensor] = []  # the input of each softmax, summed over the keys
    sdpa_operands: list[torch.Tensor] = []

    def replace_with_leaf(output: torch.Tensor) -> torch.Tensor:
        if leaves:  # the projection is called a second time
            stop_forward()
        leaves.append(output.detach().requires_grad_())
        torch.set_grad_enabled(True)  # until the `no_grad` block below exits
        return leaves[0].clone()  # a leaf cannot be modified in place

    def compute_dependency_mask(tensor: torch.Tensor) -> torch.Tensor:
        """Return a boolean (tokens, channels) mask of the projection's elements on which `tensor` depends."""
        # Random, because the gradient of an unweighted sum can cancel, as it does through a layer norm or a softmax.
        grad_output = torch.rand(tensor.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(tensor) + 1
        (gradient,) = torch.autograd.grad(tensor, leaves, grad_output, retain_graph=True, materialize_grads=True)
        return gradient.flatten(0, -2) != 0

    def handle_call(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        operation = get_operation_name(func) if leaves else ""
        if operation == "scaled_dot_product_attention":
            sdpa_operands.extend([*args, *(kwargs[name] for name in ("query", "key", "value") if name in kwargs)][:3])
            stop_forward()
        if operation in MATMUL_OPERATIONS:
            operands = [
                operand
                for operand in list(iter_tensors(args))[-2:]  # the first tensor of `baddbmm` is a bias
                if operand.requires_grad and compute_dependency_mask(operand).any()
            ]
            if len(operands) == 2:  # which excludes a product with a weight matrix
                matmul_operands.append(operands)
                if logit_sums:
                    stop_forward()
        elif operation == "softmax" and matmul_operands:
            logit_sums.append(args[0].sum(args[1] if len(args) > 1 else kwargs["dim"]))
        return func(*args, **kwargs)

    with (
        torch.no_grad(),
        enable_early_stop() as stop_forward,
        projection_tap(replace_with_leaf),
        TorchFunctionInterceptor(handle_call),
    ):
        run_forward()
    if sdpa_operands:
        channel_masks = [compute_dependency_mask(operand).any(0) for operand in sdpa_operands]
    elif logit_sums and len(matmul_operands) == 2:
        # Operand order does not identify the query, since a model may compute `k @ q.mT`. But the logits of one query
        # depend on exactly one token through the query channels, and on several tokens through the key channels.
        with torch.enable_grad():
            logit_mask = compute_dependency_mask(logit_sums[0].flatten()[-1])
        query_mask, key_mask = sorted(
            (compute_dependency_mask(operand).any(0) for operand in matmul_operands[0]),
            key=lambda mask: int(logit_mask[:, mask].any(1).sum()),
        )
        if not int(logit_mask[:, query_mask].any(1).sum()) == 1 < int(logit_mask[:, key_mask].any(1).sum()):
            return None
        # The value is the operand of the second matmul that depends on no query or key channel.
        value_masks = [
            mask
            for operand in matmul_operands[1]
            if not ((mask := compute_dependency_mask(operand).any(0)) & (query_mask | key_mask)).any()
        ]
        channel_masks = [query_mask, key_mask, *value_masks]
    else:
        return None
    # The masks must partition the channels into three non-empty sets.
    if (
        len(channel_masks) != 3
        or not all(mask.any() for mask in channel_masks)
        or (torch.stack(channel_masks).sum(0) != 1).any()
    ):
        return None
    return [mask.nonzero()[:, 0] for mask in channel_masks]
