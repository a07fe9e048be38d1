"""Draw and detect dots in the style of the study's authors: a red disk with a white core."""

import numpy as np
from PIL import Image, ImageDraw

from dataset_builder.trials import Point

DOT_DISKS = ((8, (255, 0, 0)), (5, (255, 255, 255)))  # radius in px, RGB color


def draw_dots(image: Image.Image, *dots: Point) -> Image.Image:
    image = image.copy()
    canvas = ImageDraw.Draw(image)
    for dot in dots:
        for radius, color in DOT_DISKS:
            canvas.circle(dot, radius, fill=color)
    return image


def has_dot(image: Image.Image, dot: Point) -> bool:
    """Return whether the RGB `image` has a dot drawn at `dot`, with a tolerance for JPEG artifacts."""
    (x, y), half_side = dot, 6  # the disk covers all of this square except its corners
    patch = image.crop((x - half_side, y - half_side, x + half_side + 1, y + half_side + 1))
    return bool(np.abs(np.asarray(draw_dots(patch, (half_side, half_side)), float) - np.asarray(patch)).mean() < 20)
