"""Propagate a feature map's stride and first cell center through convolutions, pooling, padding and slicing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .layout import Layout, Size, find_arrangements

POOLING_PARAMETERS = ("input", "kernel_size", "stride", "padding")
SLIDING_WINDOW_PARAMETERS = {  # the positional parameters of each operation
    "conv2d": ("input", "weight", "bias", "stride", "padding", "dilation"),
    "max_pool2d": (*POOLING_PARAMETERS, "dilation"),
    "avg_pool2d": POOLING_PARAMETERS,
}


@dataclass(frozen=True)
class ReceptiveField:
    """The positions of a feature map's cells in the input. Pairs are (vertical, horizontal)."""

    grid_shape: Size
    stride: Size = (1, 1)  # in input pixels
    center: tuple[float, float] = (0.5, 0.5)  # the center of the first cell's receptive field, in input pixels

    def resample_grid(
        self, grid_shape: Sequence[int], strides: Sequence[int], offsets: Sequence[float]
    ) -> "ReceptiveField":
        """Return the field of a map that samples this one at `strides`, starting at `offsets`. Both are in cells."""
        stride = self.stride[0] * strides[0], self.stride[1] * strides[1]
        center = self.center[0] + offsets[0] * self.stride[0], self.center[1] + offsets[1] * self.stride[1]
        return ReceptiveField((grid_shape[0], grid_shape[1]), stride, center)

    def to_layout(self, shape: Sequence[int], input_size: Size, trailing_token_count: int) -> Layout | None:
        """Return the layout of a tensor with `shape` and this receptive field.

        Return None if `shape` cannot hold the grid, the axes differ in stride or center, or a side has under 2 cells.
        """
        stride = self.stride[0]
        arrangements = find_arrangements(shape, self.grid_shape, trailing_token_count)
        if not arrangements or stride != self.stride[1] or self.center[0] != self.center[1] or min(self.grid_shape) < 2:
            return None
        missing_cells = input_size[0] // stride - self.grid_shape[0], input_size[1] // stride - self.grid_shape[1]
        # A patch embedding centers the first cell at stride / 2, and padded strided convolutions center it on one of
        # its corners. That offset of up to half a cell is deliberately not corrected for any network.
        is_offset = missing_cells != (0, 0) and not 0 <= self.center[0] <= stride / 2
        origin = math.ceil(self.center[0] - stride / 2) if is_offset else 0
        axis_order, leading_token_count, trailing_token_count = arrangements[0]
        return Layout(axis_order, stride, leading_token_count, trailing_token_count, origin, missing_cells)


def propagate_receptive_field(
    operation: str,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    parent_fields: list[ReceptiveField | None],
    output_shape: tuple[int, ...],
) -> ReceptiveField | None:
    """Return the receptive field of an operation's output, or None if it is unknown, as after an interpolation."""
    if not (known_fields := [field for field in parent_fields if field]) or operation.startswith(
        ("adaptive", "interpolate")
    ):
        return None
    input_shape = tuple(getattr(args[0] if args else kwargs.get("input"), "shape", ()))
    is_nchw_map = len(input_shape) == 4 and input_shape[2:] == known_fields[0].grid_shape
    if operation in SLIDING_WINDOW_PARAMETERS:
        arguments = dict(zip(SLIDING_WINDOW_PARAMETERS[operation], args, strict=False)) | kwargs
        return (
            _apply_sliding_window(known_fields[0], operation, arguments, output_shape)
            if is_nchw_map and len(output_shape) == 4
            else None
        )
    if operation == "pad" and len(output_shape) == 4:
        left, _, top = [*(args[1] if len(args) > 1 else kwargs["pad"]), 0][:3]  # `pad` may cover only the last axis
        return known_fields[0].resample_grid(output_shape[2:], (1, 1), (-top, -left)) if is_nchw_map else None
    if operation == "getitem" and len(input_shape) == len(output_shape) == 4 and input_shape != output_shape:
        return _apply_slices(known_fields[0], args[1], input_shape, output_shape)
    # Any other operation is assumed to move no cells. Among its operands, prefer one whose grid fits the output's
    # shape, and then the one with the largest stride.
    return max(
        known_fields, key=lambda field: (bool(find_arrangements(output_shape, field.grid_shape, 0)), field.stride)
    )


def _apply_sliding_window(
    field: ReceptiveField, operation: str, arguments: dict[str, Any], output_shape: tuple[int, ...]
) -> ReceptiveField:
    kernel_size = _to_pair(arguments["weight"].shape[2:] if operation == "conv2d" else arguments["kernel_size"])
    strides = _to_pair(arguments.get("stride") or (1 if operation == "conv2d" else kernel_size))
    # The distance between the kernel's first and last element, in cells of the operation's input.
    spans = [
        (side - 1) * dilation
        for side, dilation in zip(kernel_size, _to_pair(arguments.get("dilation", 1)), strict=True)
    ]
    padding = arguments.get("padding", 0)
    if isinstance(padding, str):
        padding = [span // 2 for span in spans] if padding == "same" else 0
    offsets = [span / 2 - pad for span, pad in zip(spans, _to_pair(padding), strict=True)]
    return field.resample_grid(output_shape[2:], strides, offsets)


def _apply_slices(
    field: ReceptiveField, index: Any, input_shape: Sequence[int], output_shape: Sequence[int]
) -> ReceptiveField | None:
    slices = list(index) if isinstance(index, tuple) else [index]
    if not all(isinstance(item, slice) or item is Ellipsis for item in slices):
        return None
    # Expand the ellipsis, or the omitted trailing axes, so that each of the 4 axes has a slice.
    ellipsis_index = slices.index(Ellipsis) if Ellipsis in slices else len(slices)
    slices[ellipsis_index : ellipsis_index + 1] = [slice(None)] * (
        4 - len(slices[:ellipsis_index]) - len(slices[ellipsis_index + 1 :])
    )
    for spatial_axes in (slice(2, 4), slice(1, 3)):  # NCHW, then NHWC
        if input_shape[spatial_axes] == field.grid_shape:
            ranges = [
                range(side)[axis_slice]
                for side, axis_slice in zip(input_shape[spatial_axes], slices[spatial_axes], strict=True)
            ]
            return field.resample_grid(
                output_shape[spatial_axes],
                [indices.step for indices in ranges],
                [indices.start for indices in ranges],
            )
    return field


def _to_pair(value: Any) -> Size:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])
