"""Downscale and encode images, affinity maps and mask outlines for embedding in the report."""

import base64
from typing import Any

import contourpy
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dataset_builder.images import decode_image, encode_image
from harness.data.split import decode_mask

MAX_THUMBNAIL_SIDE, MIN_THUMBNAIL_SIDE = 480, 200
FULL_SIZE_IMAGE_COUNT = 260  # above this count, thumbnails shrink so that their total pixel count stays constant
MAX_MAP_SIDE = 48  # in grid cells; a finer map, such as an early convolutional layer's, is averaged down to this
OUTLINE_STRIDE = 3  # in pixels


def choose_thumbnail_side(image_count: int) -> int:
    return max(
        MIN_THUMBNAIL_SIDE,
        int(MAX_THUMBNAIL_SIDE * (FULL_SIZE_IMAGE_COUNT / max(image_count, FULL_SIZE_IMAGE_COUNT)) ** 0.5),
    )


def encode_thumbnail(image_bytes: bytes, max_side: int) -> str:
    image = decode_image(image_bytes, min_side=max_side)
    image.thumbnail((max_side, max_side))
    return base64.b64encode(encode_image(image, "JPEG", quality=70, optimize=True, comment=b"")).decode()


def encode_affinity_map(affinity_map: NDArray[np.float32], extent: NDArray[np.float64]) -> dict[str, Any]:
    image = Image.fromarray(affinity_map)
    image.thumbnail((MAX_MAP_SIDE, MAX_MAP_SIDE), Image.Resampling.BOX)
    downscaled = np.asarray(image)
    levels = (255 * (downscaled - downscaled.min()) / (np.ptp(downscaled) or 1)).round().astype(np.uint8)
    return {
        "size": image.size,
        "extent": extent.round(1).tolist(),
        "range": [f"{bound:z.2f}" for bound in (downscaled.min(), downscaled.max())],
        "levels": base64.b64encode(levels.tobytes()).decode(),
    }


def trace_outline(mask_png: bytes) -> str:
    """Return the outline of a PNG-encoded mask as an SVG path, in the image's pixel coordinates."""
    subsampled_mask = np.pad(decode_mask(mask_png)[1::OUTLINE_STRIDE, 1::OUTLINE_STRIDE], 1).astype(np.float64)
    contours: Any = contourpy.contour_generator(z=subsampled_mask, line_type="Separate").lines(0.5)
    pixel_contours = [((contour[::2] - 0.5) * OUTLINE_STRIDE).round().astype(int) for contour in contours]
    return "".join(f"M{' '.join(map(str, contour.ravel()))}Z" for contour in pixel_contours if len(contour) > 2)
