"""Recognize copies of images by the correlation of their thumbnails' gradients."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from .images import decode_image

THUMBNAIL_SIDE, CORRELATION_THRESHOLD = 32, 0.8
# Crops are compared at many scales, so their thumbnails are smaller.
CROP_THUMBNAIL_SIDE, CROP_CORRELATION_THRESHOLD = 16, 0.8
CROP_SCALES = np.geomspace(1, 0.5, 21)  # of the shorter side
BORDER_TOLERANCE = 12  # gray levels by which compression changes a uniform border


def decode_preview(image_bytes: bytes) -> Image.Image:
    """Decode at a reduced scale where possible. All bytes are read, so a truncated file raises an exception."""
    return decode_image(image_bytes, min_side=2 * THUMBNAIL_SIDE)


class NearDuplicateIndex:
    """Matches images even if they were re-encoded, resized, flipped or rotated."""

    def __init__(self, images: Iterable[Image.Image]) -> None:
        self._descriptors = np.stack([_compute_descriptor(_create_thumbnail(image)) for image in images])

    def __contains__(self, image: Image.Image) -> bool:
        thumbnail = _create_thumbnail(image)
        queries = [np.rot90(pixels, k) for pixels in (thumbnail, thumbnail.T) for k in range(4)]
        return _compute_best_correlation(self._descriptors, queries) > CORRELATION_THRESHOLD


class CroppedDuplicateIndex:
    """Also matches central crops of at least half the shorter side, and copies with uniform borders."""

    def __init__(self, images: Iterable[Image.Image]) -> None:
        originals = [image.convert("L") for image in images]
        self._whole_images = NearDuplicateIndex([*originals, *map(_trim_borders, originals)])
        # The central square of any central crop is a central square of the original.
        self._descriptors = np.stack(
            [_compute_descriptor(_crop_square(image, scale)) for image in originals for scale in CROP_SCALES]
        )

    def __contains__(self, image: Image.Image) -> bool:
        trimmed_image = _trim_borders(image := image.convert("L"))
        variants = [image] if trimmed_image.size == image.size else [image, trimmed_image]
        queries = [_crop_square(variant, 1)[:, ::step] for variant in variants for step in (1, -1)]
        return (
            any(variant in self._whole_images for variant in variants)
            or _compute_best_correlation(self._descriptors, queries) > CROP_CORRELATION_THRESHOLD
        )


def _trim_borders(image: Image.Image) -> Image.Image:
    pixels = np.asarray(image, np.int16)
    # Padding is on both sides, or else below or to the right, so it includes the last pixel.
    is_content = np.abs(pixels - pixels[-1, -1]) > BORDER_TOLERANCE
    rows, columns = (np.flatnonzero(is_content.any(axis)).tolist() for axis in (1, 0))
    return image.crop((columns[0], rows[0], columns[-1] + 1, rows[-1] + 1)) if rows else image


def _crop_square(image: Image.Image, scale: float) -> NDArray[np.float32]:
    x, y, radius = image.width / 2, image.height / 2, scale * min(image.size) / 2
    return _create_thumbnail(image, CROP_THUMBNAIL_SIDE, (x - radius, y - radius, x + radius, y + radius))


def _create_thumbnail(
    image: Image.Image, side: int = THUMBNAIL_SIDE, box: tuple[float, float, float, float] | None = None
) -> NDArray[np.float32]:
    return np.asarray(image.convert("L").resize((side, side), Image.Resampling.BILINEAR, box), np.float32)


def _compute_best_correlation(descriptors: NDArray[np.float32], thumbnails: list[NDArray[np.float32]]) -> float:
    return float(np.einsum("kd,pd->kp", descriptors, np.stack([*map(_compute_descriptor, thumbnails)])).max())


def _compute_descriptor(thumbnail: NDArray[np.float32]) -> NDArray[np.float32]:
    # The square root prevents one strong edge, such as a horizon, from dominating the correlation of two images.
    gradients = np.concatenate([np.diff(thumbnail, axis=axis).ravel() for axis in (0, 1)])
    gradients = np.sign(gradients) * np.sqrt(np.abs(gradients))
    gradients -= gradients.mean()
    return gradients / max(np.linalg.norm(gradients), 1e-6)
