"""The grid test: perturb the pixels of known cells, and check that the features change most in the same cells."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from harness.backbones.options import FeatureSite

# Maps (batch, 3, height, width) pixels from 0 to 255 to each site's (batch, rows, cols, channels) feature map.
FeatureFunction = Callable[[torch.Tensor], dict[FeatureSite, torch.Tensor]]

DECISIVE_RATIO = 3.0  # a `GridAlignment.score_ratio` that a stack of random kernels does not reach by chance
TINT_RGB = (0.125, 0.0, 0.0625)  # added to pixel values from 0 to 255
SHIFTED = "shifted by ({}, {})"  # in rows and columns of cells
ALIGNED, NO_CHANGE = SHIFTED.format(0, 0), "constant"


class GridSpacing(NamedTuple):
    stride: int
    origin: int  # the first cell's top and left edge, in input pixels


class GridAlignment(NamedTuple):
    outcome: str  # the hypothesis under which the perturbed cells changed most
    score_ratio: float = 1.0  # its score divided by that of the second-best hypothesis


def add_noise_patch(image: torch.Tensor, top: int, left: int, side: int) -> torch.Tensor:
    """Return a copy of `image` with a square of noise: bright in the channels that were dark there, and vice versa."""
    image = image.clone()
    patch = image[0, :, top : top + side, left : left + side]
    noise = np.random.default_rng([top, left]).integers(0, 128, tuple(patch.shape), dtype=np.uint8)
    is_dark_channel = patch.float().mean((1, 2)) < 128
    patch[:] = torch.from_numpy(noise)
    patch[is_dark_channel] += 128
    return image


def add_tint_patch(image: torch.Tensor, top: int, left: int, side: int) -> torch.Tensor:
    """Return a float32 copy of `image` with `TINT_RGB` added to a square.

    So small a perturbation propagates linearly, whereas a large one saturates the features.
    """
    image = image.to(torch.float32, copy=True)
    image[0, :, top : top + side, left : left + side] += image.new_tensor(TINT_RGB)[:, None, None]
    return image


class PerturbationConfig(NamedTuple):
    perturb_image: Callable[[torch.Tensor, int, int, int], torch.Tensor]  # (image, top, left, side) -> perturbed copy
    cell_count: int  # each cell is perturbed in its own copy of the image
    decisive_ratio: float  # below this `score_ratio`, the test is repeated with patches centered on cell corners


REAL_WEIGHTS_PERTURBATION = PerturbationConfig(add_noise_patch, 10, 1.25)
# Surrogate weights keep a change local, so fewer cells suffice and a larger ratio is required.
SURROGATE_WEIGHTS_PERTURBATION = PerturbationConfig(add_tint_patch, 6, DECISIVE_RATIO)


def measure_grid_alignment(
    extract_features: FeatureFunction,
    image: torch.Tensor,
    clean_maps: dict[FeatureSite, torch.Tensor],
    spacing: GridSpacing,
    config: PerturbationConfig,
    *,
    can_batch: bool = False,
) -> dict[FeatureSite, GridAlignment]:
    """Return the alignment of each of `clean_maps`, which are the feature maps of the unperturbed `image`.

    When the pixels of one cell are perturbed, that cell must change more than the cell that would correspond to them
    in a shifted, transposed or flipped grid. With `can_batch`, all perturbed images go through one forward pass.

    Padded strided convolutions center a cell's receptive field on its top left corner, or on its bottom right corner
    with TensorFlow's "same" padding. A patch that covers one cell then changes four cells about equally. So if no
    hypothesis is decisive, the test is repeated with patches centered on the cells' top left corners.
    """
    stride, origin = spacing
    row_count, column_count = (min(features.shape[axis] for features in clean_maps.values()) for axis in (1, 2))
    # Skip border cells, cells in the padding (if `origin` is negative), and the diagonal, which a transpose preserves.
    margin = 1 + max(0, -(origin // stride))
    interior_cells = [
        (row, column)
        for row in range(margin, row_count - margin)
        for column in range(margin, column_count - margin)
        if row != column
    ]
    if not interior_cells:
        return dict.fromkeys(clean_maps, GridAlignment("too coarse to be tested"))
    perturbed_cells = np.random.default_rng(0).permutation(interior_cells)[: config.cell_count]

    def measure_at_offset(offset: int) -> dict[FeatureSite, GridAlignment]:
        patch_corners = origin + perturbed_cells * stride - offset
        images = torch.cat([config.perturb_image(image, top, left, stride) for top, left in patch_corners])
        batch_changes = [
            _measure_changes(extract_features, batch, clean_maps)
            for batch in images.split(len(images) if can_batch else 1)
        ]
        return {
            site: _select_best_hypothesis(np.concatenate([changes[site] for changes in batch_changes]), perturbed_cells)
            for site in clean_maps
        }

    alignments = measure_at_offset(0)
    if all(alignment.score_ratio >= config.decisive_ratio for alignment in alignments.values()):
        return alignments
    corner_alignments = {
        site: alignment
        for site, alignment in measure_at_offset(stride // 2).items()
        if alignments[site].score_ratio < min(config.decisive_ratio, alignment.score_ratio)
    }
    alignments |= corner_alignments

    # Two outcomes of the corner patches are ambiguous:
    # - No shift: an aligned map with top left centers, or a map with bottom right centers that is shifted by (1, 1).
    # - (-1, -1): an aligned map with bottom right centers, or one with top left centers that is shifted by (-1, -1).
    # A patch in the corner of the image resolves this: if the map is aligned, its first or last cell must change.
    side = max(1, stride // 2)
    bottom = min(image.shape[2], origin + row_count * stride)
    right = min(image.shape[3], origin + column_count * stride)
    for ambiguous_shift, top, left, cell_index, shift_if_misaligned in (
        (ALIGNED, max(0, origin), max(0, origin), 0, SHIFTED.format(1, 1)),
        (SHIFTED.format(-1, -1), bottom - side, right - side, -1, SHIFTED.format(-1, -1)),
    ):
        if sites := [site for site, alignment in corner_alignments.items() if alignment.outcome == ambiguous_shift]:
            changes = _measure_changes(extract_features, config.perturb_image(image, top, left, side), clean_maps)
            for site in sites:
                excess = changes[site].ravel() - np.median(changes[site])
                alignments[site] = alignments[site]._replace(
                    outcome=ALIGNED if excess[cell_index] > excess.max() / 3 else shift_if_misaligned
                )
    return alignments


def _measure_changes(
    extract_features: FeatureFunction, images: torch.Tensor, clean_maps: dict[FeatureSite, torch.Tensor]
) -> dict[FeatureSite, NDArray[np.float32]]:
    """Return the relative L2 distance of each cell from its value in `clean_maps`, as (batch, rows, cols)."""
    changes = {}
    for site, features in extract_features(images).items():
        # Divide by the cell's norm, or the few high-norm tokens of large ViTs would dominate. The divisor is at least
        # the median norm, so that low-norm cells are not amplified.
        norms = features.norm(dim=-1) + clean_maps[site].norm(dim=-1)
        scale = norms.clamp(min=norms.flatten(1).median(dim=1).values[:, None, None] + 1e-30)
        changes[site] = ((features - clean_maps[site]).norm(dim=-1) / scale).cpu().numpy()
    return changes


def _select_best_hypothesis(changes: NDArray[np.float32], perturbed_cells: NDArray[np.int64]) -> GridAlignment:
    if not (np.isfinite(changes).all() and changes.any()):
        return GridAlignment(NO_CHANGE)
    changes = changes / np.maximum(changes.mean(axis=(1, 2), keepdims=True), 1e-30)  # the average cell is now 1
    image_count, row_count, column_count = changes.shape
    # Undo each hypothetical misalignment. Its score is then the mean change at the perturbed cells.
    corrected_changes: dict[str, NDArray[np.float32]] = {
        **{SHIFTED.format(y, x): np.roll(changes, (-y, -x), (1, 2)) for y in (-1, 0, 1) for x in (-1, 0, 1)},
        "transposed": changes.reshape(image_count, column_count, row_count).transpose(0, 2, 1),
        "flipped vertically": changes[:, ::-1],
        "flipped horizontally": changes[:, :, ::-1],
        "reversed": changes[:, ::-1, ::-1],
    }
    perturbed_cell_changes = {
        hypothesis: values[np.arange(image_count), perturbed_cells[:, 0], perturbed_cells[:, 1]]
        for hypothesis, values in corrected_changes.items()
    }
    scores = {hypothesis: float(values.mean()) for hypothesis, values in perturbed_cell_changes.items()}
    second_best, best = sorted(scores, key=scores.__getitem__)[-2:]
    # If the lower quartile exceeds the average cell by at most 2%, the best score is due to a few outliers, or all
    # cells change equally.
    if np.quantile(perturbed_cell_changes[best], 0.25) <= 1.02:
        return GridAlignment("shuffled, or shifted by several cells")
    return GridAlignment(best, scores[best] / max(scores[second_best], 1e-6))
