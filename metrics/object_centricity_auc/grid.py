"""The mapping from an image's pixels to a feature map's cells, shared by the metric and the harness."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Grid:
    """The geometry of a feature map's cells, relative to the network's input and to the original image.

    Attributes:
        rows: The number of cell rows.
        cols: The number of cell columns.
        stride: A cell's side length in input pixels.
        input_height: The height of the network's input, without padding.
        input_width: The width of the network's input, without padding.
        height: The height of the original image.
        width: The width of the original image.
        origin: The offset of the first cell's top-left corner along both axes, in input pixels.
    """

    rows: int
    cols: int
    stride: int
    input_height: int
    input_width: int
    height: int
    width: int
    origin: int = 0

    @property
    def corner(self) -> tuple[float, float]:
        """The x and y of the first cell's top-left corner, in original pixels."""
        return self.origin * self.width / self.input_width, self.origin * self.height / self.input_height

    @property
    def extent(self) -> tuple[float, float]:
        """The width and height of the grid, in original pixels."""
        return (
            self.cols * self.stride * self.width / self.input_width,
            self.rows * self.stride * self.height / self.input_height,
        )

    def _locate_rows(self, y: NDArray[Any]) -> NDArray[Any]:
        # A pixel belongs to the cell that contains its center, y + 0.5. Doubling allows integer arithmetic.
        return ((2 * y + 1) * self.input_height - 2 * self.height * self.origin) // (2 * self.height * self.stride)

    def _locate_cols(self, x: NDArray[Any]) -> NDArray[Any]:
        return ((2 * x + 1) * self.input_width - 2 * self.width * self.origin) // (2 * self.width * self.stride)

    def locate_cells(self, dots: NDArray[Any]) -> NDArray[Any]:
        """Return the row-major index of the cell that contains each dot.

        Args:
            dots: Integer x, y coordinates in original pixels, with shape (..., 2).

        Returns:
            The cell indices, with shape (...). A dot outside the grid maps to the nearest cell.
        """
        row_indices = np.clip(self._locate_rows(dots[..., 1]), 0, self.rows - 1)
        return row_indices * self.cols + np.clip(self._locate_cols(dots[..., 0]), 0, self.cols - 1)

    def locate_rounded_cells(self, dots: NDArray[Any]) -> NDArray[Any]:
        """Return the row-major index of each dot's cell by the study's rule, which often selects a neighbor.

        Args:
            dots: x, y coordinates in original pixels, with shape (..., 2).

        Returns:
            The cells at row `round(y / height * rows)` and column `round(x / width * cols)`, clipped to the grid.
        """
        row_indices = np.rint(dots[..., 1] / self.height * self.rows).clip(0, self.rows - 1)
        col_indices = np.rint(dots[..., 0] / self.width * self.cols).clip(0, self.cols - 1)
        return (row_indices * self.cols + col_indices).astype(np.int64)

    def compute_coverage(self, mask: NDArray[np.bool_]) -> NDArray[np.float64]:
        """Return the fraction of each cell's unpadded pixels that `mask` covers.

        Args:
            mask: A boolean mask in original pixels, with shape (height, width).

        Returns:
            The fractions, with shape (rows, cols). A cell that contains only padding is NaN.
        """
        with np.errstate(invalid="ignore"):
            return np.divide(*self.count_pixels(mask))

    def count_pixels(self, mask: NDArray[np.bool_]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Count each cell's unpadded pixels.

        Args:
            mask: A boolean mask in original pixels, with shape (height, width).

        Returns:
            The counts of pixels inside `mask` and of all pixels, each with shape (rows, cols).
        """
        row_edges = np.searchsorted(self._locate_rows(np.arange(self.height)), np.arange(self.rows + 1))
        col_edges = np.searchsorted(self._locate_cols(np.arange(self.width)), np.arange(self.cols + 1))
        row_sums = np.stack([mask[top:bottom].sum(0, dtype=np.int32) for top, bottom in itertools.pairwise(row_edges)])
        inside_counts = np.diff(np.pad(row_sums.cumsum(1), ((0, 0), (1, 0)))[:, col_edges])
        return inside_counts, np.outer(np.diff(row_edges), np.diff(col_edges))
