"""Create the `Network` of a model that is in memory, with its normalization resolved."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.backbones.checkpoints.checkpoint import Checkpoint
from harness.backbones.checkpoints.weight_file import WeightFile
from harness.backbones.features.trace import get_operation_name
from harness.backbones.libraries.registry import infer_library_adapter
from harness.errors import BackboneError
from harness.runtime.interception import TorchFunctionInterceptor, enable_early_stop
from harness.runtime.state_guard import has_custom_code
from harness.stored_strings import NormalizationOrigin

from .module_types import get_method_owner, unwrap_model
from .network import Network
from .normalization import IMAGENET, Normalization
from .options import ParsedOptions


def create_network(
    model: Any, options: ParsedOptions, checkpoint: Checkpoint | None = None, weight_file: WeightFile | None = None
) -> Network:
    """Wrap `model`. If it was loaded from `checkpoint` or `weight_file`, they can provide the mean and std."""
    model = unwrap_model(model)
    library_adapter = infer_library_adapter(get_method_owner(model), options)
    network = library_adapter.create_network(model)
    try:
        normalization = library_adapter.read_normalization(network, checkpoint) or IMAGENET
    except BackboneError:
        if not (options.mean_std or (weight_file and weight_file.normalization)):
            raise
        normalization = IMAGENET
    if weight_file and weight_file.normalization:
        normalization = replace(weight_file.normalization, is_bgr=normalization.is_bgr)
    elif weight_file and not normalization.is_assumed:  # the values belong to the architecture's original weights
        normalization = replace(normalization, origin=NormalizationOrigin.ARCHITECTURE)
    if options.mean_std:
        mean, std = (values[::-1] if normalization.is_bgr else values for values in options.mean_std)
        is_different = not np.allclose([mean, std], [normalization.mean, normalization.std], atol=1e-5)
        if is_different or normalization.is_assumed:
            is_override = not normalization.is_assumed
            normalization = Normalization(mean, std, NormalizationOrigin.USER, normalization.is_bgr, is_override)
    elif normalization.is_assumed or not network.is_library_model:
        mean, std = _measure_internal_normalization(network)
        if min(mean) > 0.2:
            normalization = Normalization((0.0,) * 3, (1.0,) * 3, NormalizationOrigin.INTERNAL)
        elif not (network.is_library_model or weight_file or np.allclose([mean, std], [[0], [1]], atol=1e-3)):
            normalization = IMAGENET  # a wrapper converts its input, so that of its inner model does not apply
    is_custom = not network.is_library_model or has_custom_code(network.full_model.modules())
    return replace(network, normalization=normalization, has_custom_code=is_custom)


def _measure_internal_normalization(network: Network) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return the mean and std that the network applies to its input itself.

    The evidence is what its first layer receives for an image whose top half is 0 and whose bottom half is 1.
    """
    pixels = torch.zeros(1, 3, *network.declared_size or (224, 224))
    pixels[:, :, pixels.shape[2] // 2 :] = 1
    layer_inputs = [pixels]

    def handle_call(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if get_operation_name(func) in ("conv2d", "conv3d", "linear", "matmul", "einsum"):
            stop_forward()
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and result.shape[:2] == (1, 3) and result.ndim == 4 and result.shape[2] > 16:
            layer_inputs[0] = result
        return result

    with enable_early_stop() as stop_forward:
        network.try_forward(pixels, TorchFunctionInterceptor(handle_call))
    height, width = layer_inputs[0].shape[2:]
    zero, one = layer_inputs[0][0, :, [height // 4, 3 * height // 4], width // 2].T.float()
    mean, std = -zero / (one - zero), 1 / (one - zero)
    if std.isfinite().all() and (mean.min() > 1 or std.min() > 20):
        raise BackboneError(
            "The model normalizes its input itself, and expects values from 0 to 255. If its channel order is RGB, "
            "pass --mean (mean=) 0 0 0 and --std (std=) 0.00392157 0.00392157 0.00392157, which is 1 / 255."
        )
    return tuple(mean.tolist()), tuple(std.tolist())
