"""The object-centricity AUC from feature maps and pixel masks."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .bootstrap import assign_image_indices
from .core import score_trials, validate_variant
from .grid import Grid
from .inputs import align_by_label, to_float_array
from .objects import (
    choose_default_anchor_cell,
    create_object_trial,
    locate_anchor_cell,
    split_object_masks,
    validate_anchors,
)

_EXHAUSTED = object()


def from_features(
    features: Iterable[Any],
    masks: Iterable[Any],
    anchors: Iterable[Any] | None = None,
    *,
    stride: int,
    input_size: tuple[int, int] | None = None,
    background: Any = 0,
    images: Any = None,
    curve: bool = False,
    variant: str = "pooled",
) -> dict[str, Any]:
    """Compute the AUC of the cosine similarity between each object's anchor cell and every other cell.

    `features`, `masks` and `anchors` have one entry per image. They are read one image at a time, so they can be
    generators. Each object is one trial. A cell is inside an object if the mask covers at least half of its unpadded
    pixels. An object is dropped if, excluding its anchor cell, no cell is inside it or none is outside it.

    Args:
        features: For each image, a feature map with shape (rows, cols, channels), as an array or a tensor.
        masks: For each image, in its original pixels: a binary (height, width) mask, an (objects, height, width) stack
            of binary masks, or a (height, width) map of instance IDs.
        anchors: For each image, one x, y pixel on each object, in stack order or by ascending instance ID. The default
            is the cell nearest to the object's centroid, among the cells that the object covers most.
        stride: A cell's side length in the network's input pixels.
        input_size: The (height, width) of the network's input before padding, if the images were resized.
        background: The instance ID, or a list of IDs, that belongs to no object.
        images: The name or number of each entry's image, if several entries share an image. The confidence interval is
            bootstrapped over images.
        curve: Whether to add the ROC curve.
        variant: "pooled" is described above. "study" is the study's definition: an anchor's cell is at row
            `round(y / height * rows)` and column `round(x / width * cols)`, each map is scaled to 0..1, and the pixels
            of every cell are counted at the thresholds 0, 0.02, ..., 1. "matched" compares only cells at the same
            distance from the anchor cell, so that nearness scores 0.5, and averages the objects' AUCs.

    Returns:
        The dictionary of `compute`. It always has `auc`, its 95% confidence interval as `auc_low` and `auc_high`,
        `trials` (the number of scored objects) and `left_out` (the number of dropped objects).

    Raises:
        ValueError: `stride`, `input_size`, `images` or `variant` is invalid; the inputs differ in length or labels; a
            feature map is not finite, or its shape does not match `stride` and the image size; a mask is neither binary
            nor a map of instance IDs; an object does not have exactly one anchor inside its mask; all similarities are
            equal; or no object can be scored.
    """
    validate_variant(variant, curve=curve)
    features, masks, anchors, images = align_by_label(features=features, masks=masks, anchors=anchors, images=images)
    entries = create_entries(
        features, masks, anchors, [variant], stride=stride, input_size=input_size, background=background
    )
    return score_entries(entries, images=images, curve=curve, variant=variant)


def create_entries(
    features: Any,
    masks: Any,
    anchors: Any,
    variants: Sequence[str],
    *,
    stride: int,
    input_size: tuple[int, int] | None = None,
    background: Any = 0,
) -> list[dict[str, list[Any]]]:
    """Reduce each image to its objects' trials in each of `variants`, so that its features need not be kept."""
    if not isinstance(stride, int | np.integer) or stride < 1:
        raise ValueError(f"stride must be a positive integer, in pixels, got {stride!r}.")
    if input_size is not None and (np.shape(input_size) != (2,) or min(input_size) < 1):
        raise ValueError(f"input_size must be a positive (height, width), got {input_size!r}.")
    entries = []
    for entry_index, entry in enumerate(iter_entries(features=features, masks=masks, anchors=anchors)):
        try:
            entries.append(
                _create_trials_for_image(
                    stride=int(stride), input_size=input_size, background=background, variants=variants, **entry
                )
            )
        except ValueError as error:
            raise ValueError(f"Image {entry_index}: {error}") from error
    return entries


def score_entries(entries: list[dict[str, list[Any]]], *, images: Any, curve: bool, variant: str) -> dict[str, Any]:
    trials_by_entry = [entry[variant] for entry in entries]
    image_indices = (
        np.arange(len(trials_by_entry)) if images is None else assign_image_indices(images, len(trials_by_entry))
    )
    trials = [trial for entry_trials in trials_by_entry for trial in entry_trials]
    image_indices = image_indices.repeat([len(entry_trials) for entry_trials in trials_by_entry])
    if all(trial is None for trial in trials):
        raise ValueError(
            "No object in masks can be scored. It must leave part of the image uncovered. Except with variant='study', "
            "it must cover at least half of one cell and less than half of another, excluding its anchor cell. With "
            "variant='matched', those two cells must be equally far from the anchor cell."
        )
    scores = score_trials(trials, np.ones(len(trials)), image_indices, curve=curve, variant=variant)
    return scores | {"left_out": len(trials) - scores["trials"]}


def iter_entries(**inputs: Any) -> Iterator[dict[str, Any]]:
    """Zip the `inputs` that are not None, and yield one dictionary per image, keyed by parameter name."""
    provided_inputs = {name: values for name, values in inputs.items() if values is not None}
    iterables = (values.to_numpy() if hasattr(values, "columns") else values for values in provided_inputs.values())
    for entry_index, entry_values in enumerate(itertools.zip_longest(*iterables, fillvalue=_EXHAUSTED)):
        entry = dict(zip(provided_inputs, entry_values, strict=True))
        for name, value in entry.items():
            if value is _EXHAUSTED:
                raise ValueError(
                    f"The lengths differ: {name} ends after {entry_index} images, but another input has more."
                )
        yield entry


def _create_trials_for_image(
    features: Any,
    masks: Any,
    anchors: Any = None,
    *,
    stride: int,
    input_size: tuple[int, int] | None,
    background: Any,
    variants: Sequence[str],
) -> dict[str, list[Any]]:
    """Return, by variant, each object's trial, or None for an object that cannot be scored."""
    features = _validate_feature_map(features)
    object_masks, image_shape = split_object_masks(masks, background)
    if not object_masks:
        anchor_count = 0 if anchors is None else to_float_array(anchors, "anchors must be numbers").size // 2
        return {variant: [None] * anchor_count for variant in variants}
    grid = _infer_grid(features.shape, image_shape, stride, input_size)
    anchor_points = None if anchors is None else validate_anchors(anchors, len(object_masks))
    unit_features = features.reshape(grid.rows * grid.cols, -1)
    unit_features = unit_features / np.maximum(np.linalg.norm(unit_features, axis=1, keepdims=True), 1e-12)
    trials: dict[str, list[Any]] = {variant: [] for variant in variants}
    for (object_index, mask), variant in itertools.product(enumerate(object_masks), variants):
        if not mask.any():
            trials[variant].append(None)
            continue
        cell_index = (
            choose_default_anchor_cell(grid, mask)
            if anchor_points is None
            else locate_anchor_cell(grid, mask, anchor_points[object_index], variant)
        )
        affinities = unit_features @ unit_features[cell_index]
        trials[variant].append(create_object_trial(affinities, grid, mask, cell_index, variant))
    return trials


def _validate_feature_map(features: Any) -> NDArray[np.float64]:
    """Return float64, because in float32 the cosines of features with a large common offset would all round to 1."""
    if hasattr(features, "detach"):  # a torch tensor, on any device
        features = features.detach().cpu().double().numpy()
    if type(features) is not np.ndarray:
        features = to_float_array(features, "features must be an array of numbers")
    if features.ndim != 3 or features.shape[2] < 2:
        raise ValueError(
            f"features must have shape (rows, cols, channels) with at least 2 channels, got {features.shape}. Drop "
            "class and register tokens and reshape the patch tokens. Wrap a single image's feature map in a list."
        )
    if not np.isfinite(features).all():
        raise ValueError("features contains NaN or infinite values.")
    return features.astype(np.float64, copy=False)


def _infer_grid(
    feature_shape: tuple[int, ...], image_shape: tuple[int, int], stride: int, input_size: tuple[int, int] | None
) -> Grid:
    """Return the feature map's grid. The network may have padded or cropped its input to a multiple of `stride`."""
    height, width = image_shape if input_size is None else map(int, input_size)
    padded_shape = (-(-height // stride), -(-width // stride))
    valid_shapes = (padded_shape, (height // stride, width // stride))
    if feature_shape[:2] in valid_shapes:
        return Grid(feature_shape[0], feature_shape[1], stride, height, width, *image_shape)
    if feature_shape[1:] in valid_shapes:
        hint = "The layout appears to be channels-first: move the channel axis last."
    elif feature_shape[1::-1] in valid_shapes:
        hint = "Rows and columns appear to be swapped: masks and input_size are (height, width)."
    else:
        hint = (
            "Check the stride, and that masks are (height, width) or (objects, height, width) in the image's pixels. "
            "If the image was resized, pass input_size=(height, width)."
        )
    raise ValueError(
        f"features has shape {feature_shape}, expected {padded_shape[0]} × {padded_shape[1]} cells for {height} × "
        f"{width} pixels at stride={stride}. {hint}"
    )
