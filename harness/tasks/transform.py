"""A transform and a collator that prepare the dataset's rows for a `DataLoader` or a `transformers.Trainer`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dataset_builder.trials import MASK_COLUMNS
from harness.data.grid import InputGeometry
from harness.errors import HarnessError

DOT_COLUMNS = ("center_xy", "peripheral_xy")
REQUIRED_COLUMNS = {"image", "image_id", "label", *DOT_COLUMNS}


@dataclass(frozen=True)
class TrialTransform:
    """Resize each trial's image with its dots and masks, as the harness does. Pass it to `Dataset.with_transform`.

    A transformed row has these NumPy arrays.

    - `pixel_values`: (3, height, width), normalized, and padded with zeros to whole cells below and to the right.
    - `center_xy`, `peripheral_xy`: The dots in that image's pixels.
    - `center_mask`, `other_mask`: (height, width) booleans. They are all False if the trial has no mask.
    - `labels`: 1 for the same object, else 0.
    - `rt_ms`: One time for each participant, with NaN for none. It is empty for a training trial.
    - `image_id`.

    Attributes:
        size: A side length or (height, width), as for `evaluate`. With None, images keep their size.
        stride: The model's cell size in pixels. Without `size`, one above 16 enlarges the images, as in `evaluate`.
        mean: The normalization mean, for RGB values from 0 to 1. The default is ImageNet's.
        std: The normalization standard deviation.
    """

    size: int | tuple[int, int] | None = None
    stride: int = 16
    mean: Sequence[float] = (0.485, 0.456, 0.406)
    std: Sequence[float] = (0.229, 0.224, 0.225)

    def __call__(self, batch: dict[str, list[Any]]) -> dict[str, list[Any]]:
        if not batch.keys() >= REQUIRED_COLUMNS or not isinstance(batch["image"], list) or None in batch["image"]:
            raise HarnessError(
                f"TrialTransform needs batches with the columns {', '.join(sorted(REQUIRED_COLUMNS))}. Pass it to "
                "with_transform on the default configuration from harness.load_dataset(). For a Trainer, pass "
                "remove_unused_columns=False."
            )
        rows = [
            self._transform_row(dict(zip(batch, values, strict=True))) for values in zip(*batch.values(), strict=True)
        ]
        return {name: [row[name] for row in rows] for name in (rows[0] if rows else ())}

    def _transform_row(self, row: dict[str, Any]) -> dict[str, Any]:
        geometry = InputGeometry(self.stride, (self.size, self.size) if isinstance(self.size, int) else self.size)
        pixels, (width, height) = geometry.pixels(row["image"]), row["image"].size
        shape, padded_shape = pixels.shape[:2], geometry.get_padded_shape((width, height))
        # A pixel belongs to the resized pixel that contains its center, which is the rule of `Grid`.
        outputs = {name: (2 * np.array(row[name]) + 1) * shape[::-1] // (2 * width, 2 * height) for name in DOT_COLUMNS}
        indices = [
            (2 * np.arange(side) + 1) * original // (2 * side)
            for side, original in zip(shape, (height, width), strict=True)
        ]
        for name in MASK_COLUMNS:
            mask = np.zeros((height, width), bool) if row.get(name) is None else np.asarray(row[name]) > 0
            outputs[name] = _pad_array(mask[np.ix_(*indices)], padded_shape)
            for dot_name in DOT_COLUMNS:  # sampling must not move a dot at the edge off its object
                outputs[name][*outputs[dot_name][::-1]] = mask[*row[dot_name][::-1]]
        normalized = ((pixels / 255 - self.mean) / self.std).astype(np.float32).transpose(2, 0, 1)
        return outputs | {
            "pixel_values": _pad_array(normalized, (3, *padded_shape)),
            "labels": np.array(row["label"]),
            "rt_ms": np.array(row.get("rt_ms") or (), np.float32),
            "image_id": np.array(row["image_id"]),
        }


def collate_trials(rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Stack rows of `TrialTransform` into a batch.

    Args:
        rows: The transformed rows. Images of different sizes are padded with zeros, and `rt_ms` with NaN.

    Returns:
        One torch tensor for each column.

    Raises:
        HarnessError: The rows were not transformed.
    """
    import torch

    if "pixel_values" not in rows[0]:
        raise HarnessError("collate_trials needs the rows of dataset.with_transform(harness.TrialTransform()).")
    batch = {}
    for name in rows[0]:
        arrays = [np.asarray(row[name]) for row in rows]
        shape = tuple(map(max, zip(*(array.shape for array in arrays), strict=True)))
        batch[name] = torch.from_numpy(
            np.stack([_pad_array(array, shape, np.nan if name == "rt_ms" else 0) for array in arrays])
        )
    return batch


def _pad_array(array: NDArray[Any], shape: Sequence[int], value: float = 0) -> NDArray[Any]:
    padded = np.full(shape, value, array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded
