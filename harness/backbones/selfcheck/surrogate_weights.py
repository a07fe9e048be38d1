"""Synthetic weights under which an input perturbation stays local, so that the grid test measures only the layout.

Trained attention and large kernels can spread a perturbation over the entire feature map. The surrogates use narrow
centered kernels and identity norms, replace max pooling with average pooling, and suppress residual branches.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.weak import WeakTensorKeyDictionary

from harness.backbones.features.trace import iter_tensors
from harness.runtime.interception import TorchFunctionInterceptor
from harness.runtime.state_guard import StateGuard

BATCH_NORM_BUFFERS = ("running_mean", "running_var", "weight", "bias")  # all four are buffers in a frozen batch norm
BRANCH_GAIN = 1e-4  # for paths that can spread a perturbation: residual branches and squeeze-and-excitation gates
ADD_FUNCTIONS = (torch.add, Tensor.add, Tensor.add_)


@contextmanager
def use_surrogate_weights(root_module: nn.Module) -> Iterator[None]:
    """Temporarily replace the weights' `data` in the original modules, so that their code and hooks still apply.

    A surrogate depends only on the weight's name and shape and on its layer. Weights with equal surrogates share one
    tensor, which saves memory. The first forward pass calibrates each layer's output mean and gain, so its input must
    be the unperturbed image.
    """
    scaler, create_surrogate = _ResidualScaler(), cache(lambda spec, *target: _create_surrogate(*spec).to(*target))
    with StateGuard() as guard:
        guard.save_all_attributes(root_module.modules())  # a module may cache values that it derives from its weights
        for module in root_module.modules():
            for name, weight in _list_weights(module):
                spec = (
                    _classify_weight(module, name, weight),
                    weight.shape,
                    module.stride if isinstance(module, nn.Conv2d) else (),
                )
                guard.set_attribute(weight, "data", create_surrogate(spec, weight.device, weight.dtype))
            if isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d):
                guard.enter_context(module.register_forward_hook(_create_standardization_hook(scaler), prepend=True))
        with TorchFunctionInterceptor(scaler.handle_call):
            yield


def _list_weights(module: nn.Module) -> list[tuple[str, Tensor]]:
    """Return the floating-point tensors that training changes: parameters and batch norm buffers.

    Other buffers define the geometry and are not replaced: indices, masks, rotary tables and blur filters.
    """
    buffers = [(name, buffer) for name, buffer in module.named_buffers(recurse=False) if name in BATCH_NORM_BUFFERS]
    return [item for item in (*module.named_parameters(recurse=False), *buffers) if item[1].is_floating_point()]


def _classify_weight(module: nn.Module, name: str, weight: Tensor) -> str:
    if "bias" in name or name in ("beta", "running_mean"):
        return "offset"
    if isinstance(module, nn.Conv2d) and weight.ndim == 4:
        return "kernel"
    if isinstance(module, nn.Linear) or sum(side > 1 for side in weight.shape) > 1:
        return "matrix"
    return "scale"


def _create_surrogate(role: str, shape: torch.Size, stride: tuple[int, ...]) -> Tensor:
    if role == "matrix":
        return _create_random_weight(shape)
    if role == "kernel":  # random channel mixing times a fixed, separable spatial window
        return _create_random_weight(shape[:2])[:, :, None, None] * torch.outer(*map(_create_window, shape[2:], stride))
    return torch.full(shape, 0.0 if role == "offset" else 1.0, dtype=torch.float32, device="cpu")


def _create_window(kernel_size: int, stride: int) -> Tensor:
    """Return a centered 1-D box filter of width `stride`, the narrowest with which no input pixel is skipped."""
    center_distances = (torch.arange(kernel_size, dtype=torch.float32, device="cpu") - (kernel_size - 1) / 2).abs()
    window = ((stride + 1) / 2 - center_distances).clamp(0, 1)
    return window / window.sum()


def _create_random_weight(shape: torch.Size) -> Tensor:
    generator = torch.Generator().manual_seed(sum(shape))
    values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
    return values.div_(math.sqrt(math.prod(shape[1:])))  # variance 1 / fan_in


class _ResidualScaler:
    """In each addition, multiplies the operand with the greater graph depth (the residual branch) by `BRANCH_GAIN`.

    It also replaces max pooling with average pooling over the same window, because the position of the maximum would
    move a cell's effective center at random.
    """

    def __init__(self) -> None:
        # The number of operations on the longest path from a linear or convolutional layer to each tensor. A tensor
        # with no such path, such as a position embedding, has depth 0, and an addition that involves it is not scaled.
        self.depths = WeakTensorKeyDictionary()

    def handle_call(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        scaled_args = args
        if func in ADD_FUNCTIONS and len(args) == 2 and all(isinstance(operand, Tensor) for operand in args):
            left, right = args
            if 0 < self._get_max_depth([left]) < self._get_max_depth([right]):
                scaled_args = left, right * BRANCH_GAIN
            elif 0 < self._get_max_depth([right]) < self._get_max_depth([left]):
                # `add_` must still write to the caller's tensor, so that operand is scaled in place.
                scaled_args = left.mul_(BRANCH_GAIN) if func is Tensor.add_ else left * BRANCH_GAIN, right
        result = (_replace_max_pool if func is F.max_pool2d else func)(*scaled_args, **kwargs)
        if (outputs := list(iter_tensors([result]))) and (depth := self._get_max_depth([*args, *kwargs.values()])):
            for tensor in outputs:
                # Except in `add_`, an argument that is returned, as by a no-op `contiguous`, keeps its depth.
                if not any(tensor is argument for argument in args) or func in ADD_FUNCTIONS:
                    self.depths[tensor] = depth + 1
        return result

    def _get_max_depth(self, values: list[Any]) -> int:
        return max((self.depths.get(tensor, 0) for tensor in iter_tensors(values)), default=0)


def _replace_max_pool(
    input: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1, **options: Any
) -> Any:
    if dilation not in (1, (1, 1)):  # `avg_pool2d` does not support dilation
        return F.max_pool2d(input, kernel_size, stride, padding, dilation, **options)
    finite_input = input.nan_to_num(nan=math.nan, neginf=0.0)  # TensorFlow-style "same" pooling pads with -inf
    return F.avg_pool2d(finite_input, kernel_size, stride or kernel_size, padding, options.get("ceil_mode", False))


def _create_standardization_hook(scaler: _ResidualScaler) -> Callable[[nn.Module, Any, Any], Any]:
    """Return a forward hook that standardizes each output of a layer with the mean and gain of its first output.

    This keeps activations from vanishing or overflowing in a deep network.
    """
    mean_and_gain: tuple[Tensor, float] | None = None

    def standardize_output(layer: nn.Module, _inputs: Any, output: Any) -> Any:
        nonlocal mean_and_gain
        if not isinstance(output, Tensor):
            return output
        if mean_and_gain is None:
            mean_and_gain = _compute_mean_and_gain(output, output.ndim - 1 if isinstance(layer, nn.Linear) else 1)
        standardized_output = (output - mean_and_gain[0]).mul_(mean_and_gain[1])
        scaler.depths[standardized_output] = scaler.depths.get(output, 0) + 1
        return standardized_output

    return standardize_output


def _compute_mean_and_gain(output: Tensor, channel_axis: int) -> tuple[Tensor, float]:
    if output.numel() == output.shape[channel_axis]:  # globally pooled, as in a squeeze-and-excitation gate
        return output.new_zeros(()), BRANCH_GAIN
    mean = output.mean([axis for axis in range(output.ndim) if axis != channel_axis], keepdim=True)
    centered_norm, norm = float((output - mean).norm()), float(output.norm())
    # Adding `0.01 * norm` bounds the gain, which would amplify rounding errors if the output were spatially constant.
    gain = math.sqrt(output.numel()) / (centered_norm + 0.01 * norm) if norm else 1.0
    return mean, gain
