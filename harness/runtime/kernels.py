"""Faster linear layers for the CPU, applied to any model without modifying it."""

import platform
from collections.abc import Callable

import torch
from torch.nn import functional as F

from .interception import TorchFunctionInterceptor

HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")


def apply_linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """Compute `F.linear`, as a 1 × 1 convolution on x86 CPUs.

    torch dispatches float32 matrix products to MKL and convolutions to oneDNN. Both compute the same sums, and on AMD
    processors oneDNN is about twice as fast. oneDNN is called directly, because with one thread `F.conv2d` would
    dispatch to MKL and round differently.
    """
    is_supported = (
        type(weight) in (torch.Tensor, torch.nn.Parameter) and weight.ndim == 2 and input.dtype == torch.float32
    )
    # For an input of fewer than 65,536 elements, oneDNN's overhead per call would outweigh its speedup.
    if not (HAS_ONEDNN and is_supported and input.is_cpu and input.numel() >= 1 << 16):
        return F.linear(input, weight, bias)
    image = input.reshape(1, -1, 1, input.shape[-1]).permute(0, 3, 1, 2)
    output = torch.mkldnn_convolution(image, weight[:, :, None, None], bias, (0, 0), (1, 1), (1, 1), 1)
    return output.permute(0, 2, 3, 1).reshape(*input.shape[:-1], -1)


class Int8Linear:
    """`F.linear` as an int8 product, with a scale for each token and each output channel.

    An instance caches the quantized weights, so use it only while the weights do not change.
    """

    def __init__(self) -> None:
        self._quantized_weights: dict[torch.Tensor, tuple[torch.Tensor, torch.Tensor]] = {}

    def __call__(self, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if type(weight) is not torch.nn.Parameter or weight.ndim != 2 or input.ndim < 2:
            return apply_linear(input, weight, bias)
        if weight not in self._quantized_weights:
            self._quantized_weights[weight] = _quantize_rows(weight)
        quantized_input, input_scale = _quantize_rows(input.flatten(0, -2))
        quantized_weight, weight_scale = self._quantized_weights[weight]
        product = (torch._int_mm(quantized_input, quantized_weight.T) * input_scale).mul_(weight_scale.T)
        return (product if bias is None else product.add_(bias)).unflatten(0, input.shape[:-1])


def _quantize_rows(matrix: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    scale = matrix.abs().amax(dim=1, keepdim=True).clamp(min=1e-12) / 127
    return (matrix / scale).round_().to(torch.int8).contiguous(), scale


def replace_linear(replacement: Callable[..., torch.Tensor]) -> TorchFunctionInterceptor:
    """Return a context manager that routes `F.linear` calls to `replacement`."""
    return TorchFunctionInterceptor(
        lambda func, args, kwargs: (replacement if func is F.linear else func)(*args, **kwargs)
    )
