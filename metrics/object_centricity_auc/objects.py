"""Parse an image's object masks and anchors, and select the cells that are scored for each object."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .curve import Trial
from .grid import Grid
from .inputs import Floats, to_float_array
from .matched import compute_matched_auc
from .study import compute_object_histograms

Mask = NDArray[np.bool_]

UINT8_MAX = 255  # the foreground of an 8-bit binary mask, or by convention the unlabeled pixels of an instance map


def create_object_trial(affinities: NDArray[Any], grid: Grid, mask: Mask, anchor_cell_index: int, variant: str) -> Any:
    """Return one object's trial as `bootstrap_variant` takes it, or None if the object cannot be scored."""
    if variant == "study":
        return compute_object_histograms(affinities, grid, mask)
    if variant == "matched":
        coverage = grid.compute_coverage(mask)
        return compute_matched_auc(
            affinities.reshape(coverage.shape), anchor_cell_index, coverage >= 0.5, coverage < 0.5
        )
    return _select_scored_cells(affinities, grid, mask, anchor_cell_index)


def _select_scored_cells(affinities: NDArray[Any], grid: Grid, mask: Mask, anchor_cell_index: int) -> Trial | None:
    """Return the scored cells' affinities, and whether `mask` covers at least half of each cell's unpadded pixels.

    The anchor cell and cells that contain only padding are not scored. Return None if no scored cell is inside the
    object, or none is outside it.
    """
    coverage = grid.compute_coverage(mask).ravel()
    is_scored = ~np.isnan(coverage)
    is_scored[anchor_cell_index] = False
    is_inside = coverage[is_scored] >= 0.5
    if is_inside.all() or not is_inside.any():  # on a coarse grid, a thin object may cover only its anchor cell
        return None
    return affinities.ravel()[is_scored], is_inside


def choose_default_anchor_cell(grid: Grid, mask: Mask) -> int:
    """Return the cell nearest to the mask's centroid, among those with maximum coverage. The first wins a tie."""
    coverage = np.nan_to_num(grid.compute_coverage(mask))
    x, y = (np.average(np.arange(len(counts)) + 0.5, weights=counts) for counts in (mask.sum(0), mask.sum(1)))
    width, height = grid.extent
    rows, cols = np.nonzero(coverage == coverage.max())
    nearest_index = np.argmin(np.hypot((cols + 0.5) * width / grid.cols - x, (rows + 0.5) * height / grid.rows - y))
    return int(rows[nearest_index] * grid.cols + cols[nearest_index])


def locate_anchor_cell(grid: Grid, mask: Mask, point: Floats, variant: str) -> int:
    """Return the index of the cell that `variant` assigns to the x, y `point`, which must be inside `mask`."""
    x, y = point
    if not _is_inside_mask(mask, x, y):
        hint = "It would be inside as y, x. " if _is_inside_mask(mask, y, x) else ""
        raise ValueError(
            f"the anchor ({x:g}, {y:g}) is outside its mask. {hint}anchors must be x, y in the mask's pixels, in stack "
            "order or by ascending instance ID."
        )
    return int(grid.locate_rounded_cells(point) if variant == "study" else grid.locate_cells(point.astype(np.int64)))


def _is_inside_mask(mask: Mask, x: float, y: float) -> bool:
    return bool(0 <= y < mask.shape[0] and 0 <= x < mask.shape[1] and mask[int(y), int(x)])


def validate_anchors(anchors: Any, object_count: int) -> Floats:
    points = np.atleast_2d(to_float_array(anchors, "anchors must be numbers"))
    if points.shape != (object_count, 2):
        raise ValueError(
            f"anchors must have one x, y point for each of the {object_count} objects, got shape {points.shape}."
        )
    return points


def split_object_masks(masks: Any, background: Any) -> tuple[list[Mask], tuple[int, int]]:
    """Return one boolean mask per object and their (height, width), from a mask, a stack or a map of instance IDs."""
    if np.ma.is_masked(masks):
        raise ValueError("masks is a NumPy masked array with masked pixels. Fill them with .filled(0).")
    if isinstance(masks, list | tuple):
        masks = [_convert_tensor_to_numpy(mask) for mask in masks]
    pixels = np.asarray(_convert_tensor_to_numpy(masks))
    if pixels.shape == (0,):
        return [], (0, 0)
    if pixels.ndim not in (2, 3) or pixels.dtype.kind not in "biuf":
        raise ValueError(
            "masks must be numeric, with shape (height, width) or (objects, height, width), got "
            f"{pixels.dtype} with shape {pixels.shape}."
        )
    image_shape = pixels.shape[-2], pixels.shape[-1]
    if pixels.dtype == bool:
        return list(pixels.reshape(-1, *image_shape)), image_shape
    ids = np.unique(pixels)
    if (ids != ids.round()).any():
        raise ValueError("masks contains non-integer values. Threshold a soft mask first.")
    if pixels.ndim == 3:
        if not (set(ids) <= {0, 1} or set(ids) <= {0, UINT8_MAX}):
            raise ValueError(
                f"masks with shape (objects, height, width) must contain only 0 and 1, or 0 and {UINT8_MAX}, got "
                f"{ids[:5].tolist()}."
            )
        return list(pixels > 0), image_shape
    ids = ids[~np.isin(ids, background)]
    if (ids < 0).any():
        raise ValueError(
            f"masks contains the negative instance ID {ids[0]:g}, which is probably not an object. List such IDs in "
            f"background, as background=[0, {ids[0]:g}]."
        )
    if len(ids) > 1 and ids[-1] == UINT8_MAX:
        raise ValueError(
            f"masks contains {UINT8_MAX} and other instance IDs. If it is a soft mask, threshold it. If {UINT8_MAX} "
            f"marks unlabeled pixels, pass background=[0, {UINT8_MAX}]. If {UINT8_MAX} is an object, pass a stack of "
            "masks."
        )
    return [pixels == instance_id for instance_id in ids], image_shape


def _convert_tensor_to_numpy(values: Any) -> Any:
    return values.detach().cpu().numpy() if hasattr(values, "detach") else values
