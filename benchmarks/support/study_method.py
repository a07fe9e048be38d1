"""An unoptimized implementation of the study's released method, written from its description.

For each trial, it runs one eager-attention forward pass, computes the full patch-by-patch affinity matrix, and applies
the thresholds to every pixel.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage
from torch import Tensor

THRESHOLDS = np.linspace(1, -1, 21)


def prepare_model_input(image: Image.Image, processor: Any, patch_size: int) -> Tensor:
    pixels = torch.tensor((np.asarray(image) / 255 - processor.image_mean) / processor.image_std).float()
    return torch.nn.functional.pad(
        pixels.permute(2, 0, 1), (0, -image.width % patch_size, 0, -image.height % patch_size)
    )[None]


@torch.no_grad()
def score_trial(
    model: Any, processor: Any, image: Image.Image, dot: list[int], mask: NDArray[np.bool_]
) -> tuple[NDArray[np.float32], NDArray[np.float64]]:
    """Return the trial's affinity map, and its true and false positive rate at each threshold."""
    patch_size = model.config.patch_size
    pixels = prepare_model_input(image, processor, patch_size)
    row_count, col_count = pixels.shape[2] // patch_size, pixels.shape[3] // patch_size
    tokens = model(pixels, interpolate_pos_encoding=True).last_hidden_state[0, 1:]
    tokens = torch.nn.functional.normalize(tokens, dim=1)
    affinity = (
        (tokens @ tokens.T)[dot[1] // patch_size * col_count + dot[0] // patch_size]
        .reshape(row_count, col_count)
        .numpy()
    )
    pixel_affinity = affinity.repeat(patch_size, axis=0).repeat(patch_size, axis=1)[: image.height, : image.width]
    predicted_masks = (pixel_affinity >= threshold for threshold in THRESHOLDS)
    return affinity, np.array(
        [
            ((predicted & mask).sum() / mask.sum(), (predicted & ~mask).sum() / (~mask).sum())
            for predicted in predicted_masks
        ]
    )


def compute_trial_spread(unit_features: torch.Tensor, start_index: int, target_index: int) -> int:
    """Return the number of steps that the 2023 spread model takes to reach the cell `target_index`, or 21 if it fails.

    It computes the full affinity matrix for each trial, and averages the segment's affinity maps in each step.
    """
    cells = unit_features.flatten(0, 1)
    affinity_matrix = (cells @ cells.T).numpy()
    affinity_matrix = (affinity_matrix - affinity_matrix.min()) / np.ptp(affinity_matrix)

    def find_connected_region(affinity: NDArray[Any], threshold: float) -> NDArray[np.bool_]:
        component_labels = ndimage.label((affinity > threshold).reshape(unit_features.shape[:2]))[0].ravel()
        return (component_labels == component_labels[start_index]) & (component_labels > 0)

    segment, is_reached_by_step = find_connected_region(affinity_matrix[start_index], 0.8), []
    for step in range(20):
        is_reached_by_step.append(bool(segment[target_index]))
        segment = segment | find_connected_region(affinity_matrix[segment].mean(axis=0), 0.8 - 0.02 * step)
    return is_reached_by_step.index(True) if any(is_reached_by_step) else 21
