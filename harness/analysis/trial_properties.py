"""The registry of trial properties, which are computed from a trial's masks, dots and pixels."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

from dataset_builder.images import decode_image
from harness.data.split import SPLIT_CACHE_SIZE, Split, decode_mask
from harness.errors import HarnessError

Floats = NDArray[np.float64]

BLUR_RADIUS = 2  # the standard deviation, in pixels, of the Gaussian blur that precedes edge detection
PATCH_RADIUS = 8  # color and texture are averaged over a square of about one 16 px cell around a dot


class ObjectMask:
    """An object's pixels, as the boolean array `pixels`."""

    def __init__(self, png: bytes) -> None:
        self.pixels = decode_mask(png)

    @cached_property
    def _outline(self) -> NDArray[np.intp]:
        """The x, y of the pixels that are outside the object and adjacent to it, also beyond the image's border."""
        padded = np.pad(self.pixels, 2)
        is_adjacent = padded[:-2, 1:-1] | padded[2:, 1:-1] | padded[1:-1, :-2] | padded[1:-1, 2:]
        return (
            np.column_stack(np.divmod(np.flatnonzero(is_adjacent & ~padded[1:-1, 1:-1]), is_adjacent.shape[1])[::-1])
            - 1
        )

    def compute_edge_distances(self, points: NDArray[np.int64]) -> Floats:
        """Return each x, y point's distance in pixels to the nearest pixel outside the object."""
        from scipy.spatial.distance import cdist

        distances = cdist(points, self._outline).min(axis=1, initial=np.inf)
        return np.where(self.pixels[points[:, 1], points[:, 0]], distances, 0)


class TrialImage:
    """An image, which is decoded on first use."""

    def __init__(self, image_bytes: bytes) -> None:
        self._image_bytes = image_bytes

    @cached_property
    def rgb(self) -> Image.Image:
        return decode_image(self._image_bytes)

    @cached_property
    def blurred_gray(self) -> NDArray[np.float32]:
        """The blurred gray levels, padded by one pixel on each side."""
        pixels = np.asarray(self.rgb.convert("L").filter(ImageFilter.GaussianBlur(BLUR_RADIUS)))
        return np.pad(pixels, 1, "edge").astype(np.float32)

    def crop_patch(self, point: NDArray[np.int64]) -> Floats:
        start, stop = np.maximum(point - PATCH_RADIUS, 0), np.minimum(point + PATCH_RADIUS + 1, self.rgb.size)
        return np.asarray(self.rgb.crop((*start.tolist(), *stop.tolist())), np.float64)


@dataclass(frozen=True)
class TrialScene:
    """The input of a trial property's function.

    Attributes:
        row: The trial's columns in the dataset, without the image, the masks and the participants' responses.
        dots: The x, y of the center dot and of the peripheral dot, with shape (2, 2).
        image: The image. `image.rgb` is a PIL image.
        center_object: The object under the center dot, whose `pixels` are a boolean array. None without a mask.
        peripheral_object: The object under the peripheral dot, likewise.
    """

    row: dict[str, Any]
    dots: NDArray[np.int64]
    image: TrialImage
    center_object: ObjectMask | None
    peripheral_object: ObjectMask | None

    @cached_property
    def line(self) -> NDArray[np.int64]:
        """The x, y of the pixels on the straight line between the dots."""
        start, stop = self.dots
        return np.linspace(start, stop, np.abs(stop - start).max() + 1).round().astype(np.int64)


@dataclass(frozen=True)
class TrialProperty:
    title: str
    compute: Callable[[TrialScene], Any]  # returns a number, a boolean or a string, or None if it is undefined


def _compute_narrowest_part(scene: TrialScene) -> float | None:
    if not (scene.center_object and scene.row["label"]):
        return None
    return scene.center_object.compute_edge_distances(scene.line).min()


def _compute_dot_distance(mask: ObjectMask | None, dots: NDArray[np.int64]) -> float | None:
    return mask.compute_edge_distances(dots)[0] if mask else None


def _compute_strongest_edge(scene: TrialScene) -> float:
    (x, y), pixels = scene.line.T, scene.image.blurred_gray
    return np.hypot(pixels[y + 1, x + 2] - pixels[y + 1, x], pixels[y + 2, x + 1] - pixels[y, x + 1]).max() / 2


def _compute_color_difference(scene: TrialScene) -> float:
    first, second = (scene.image.crop_patch(dot).mean(axis=(0, 1)) for dot in scene.dots)
    return float(np.linalg.norm(first - second))


def _compute_texture_difference(scene: TrialScene) -> float:
    first, second = (scene.image.crop_patch(dot).mean(axis=2).std() for dot in scene.dots)
    return abs(first - second)


PROPERTIES = {
    "condition": TrialProperty("condition", lambda scene: scene.row["distance"]),
    "narrowest_part": TrialProperty("narrowest part", _compute_narrowest_part),
    "center_edge_distance": TrialProperty(
        "center dot to edge", lambda scene: _compute_dot_distance(scene.center_object, scene.dots[:1])
    ),
    "peripheral_edge_distance": TrialProperty(
        "second dot to edge", lambda scene: _compute_dot_distance(scene.peripheral_object, scene.dots[1:])
    ),
    "strongest_edge": TrialProperty("strongest edge", _compute_strongest_edge),
    "color_difference": TrialProperty("color difference", _compute_color_difference),
    "texture_difference": TrialProperty("texture difference", _compute_texture_difference),
    "same_category": TrialProperty("one category", lambda scene: scene.row.get("same_category")),
    "object_size": TrialProperty(
        "object size", lambda scene: scene.center_object and scene.center_object.pixels.mean()
    ),
}


def register_trial_property(name: str, compute: Callable[[TrialScene], Any], *, title: str | None = None) -> None:
    """Add a property, by which `diagnose_results` and the report also group trials.

    Args:
        name: The property's name. It replaces a property of that name.
        compute: A function that takes a `TrialScene`, and returns a number, a boolean or a string, or None if the
            property is undefined for that trial.
        title: The name in tables. The default is `name`.

    Raises:
        HarnessError: `compute` is not callable.
    """
    if not callable(compute):
        raise HarnessError(f"`compute` must be a function of a TrialScene, not a {type(compute).__name__}.")
    PROPERTIES[name] = TrialProperty(title or name, compute)


def get_property_title(name: str) -> str:
    return PROPERTIES[name].title if name in PROPERTIES else name


def compute_properties(split: Split) -> dict[str, list[Any]]:
    """Return each registered property's value for each trial."""
    return _compute_properties(split, tuple(PROPERTIES.items()))


@lru_cache(maxsize=SPLIT_CACHE_SIZE)
def _compute_properties(split: Split, properties: tuple[tuple[str, TrialProperty], ...]) -> dict[str, list[Any]]:
    rows = [[entry.compute(scene) for _, entry in properties] for scene in _iter_scenes(split)]
    return {name: [row[index] for row in rows] for index, (name, _) in enumerate(properties)}


def _iter_scenes(split: Split) -> Iterator[TrialScene]:
    names = {
        "trial_id",
        "image_id",
        "file_name",
        "width",
        "height",
        "label",
        "distance",
        "distance_px",
        "same_category",
    }
    columns = {name: split.read_column(name) for name in names.intersection(split.column_names)}
    for record, image_bytes in zip(split.images, split.iter_image_bytes(split.images), strict=True):
        image, trial_indices = TrialImage(image_bytes), range(record.trial_start, record.trial_stop)
        masks = {png: png and ObjectMask(png) for png in {png for index in trial_indices for png in split.masks[index]}}
        for index, dot_indices in zip(trial_indices, record.trial_dot_indices, strict=True):
            center, peripheral = (
                masks[split.get_object_masks(index, dot)[0]] or None for dot in ("center", "peripheral")
            )
            row = {name: values[index] for name, values in columns.items()}
            yield TrialScene(row, record.dots[dot_indices], image, center, peripheral)
