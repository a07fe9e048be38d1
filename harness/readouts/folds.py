"""Grouped cross-validation splits, as (members, trials) boolean masks. No group is divided between subsets."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .hyperparameters import VALIDATION_FRACTION

Masks = NDArray[np.bool_]


@dataclass(frozen=True)
class Folds:
    training: Masks
    validation: Masks
    held_out: Masks


def create_outer_folds(groups: NDArray[np.intp], fold_count: int, repeat_count: int, rng: np.random.Generator) -> Masks:
    """Return the held-out masks, with shape (repeat_count * fold_count, trials). Each repeat reshuffles the groups."""
    fold_indices = np.stack([rng.permutation(groups.max() + 1)[groups] % fold_count for _ in range(repeat_count)])
    return (fold_indices[:, None] == np.arange(fold_count)[:, None]).reshape(-1, len(groups))


def add_validation_split(groups: NDArray[np.intp], held_out: Masks, rng: np.random.Generator) -> Folds:
    """For each member, split the groups that are not in `held_out` into training and validation groups."""
    validation = np.zeros_like(held_out)
    for validation_mask, held_out_mask in zip(validation, held_out, strict=True):
        available_groups = np.unique(groups[~held_out_mask])
        validation_mask[:] = np.isin(
            groups, rng.permutation(available_groups)[: max(1, round(VALIDATION_FRACTION * len(available_groups)))]
        )
    return Folds(~held_out & ~validation, validation, held_out)


def create_third_masks(groups: NDArray[np.intp]) -> Masks:
    """Divide the groups into thirds. They depend on no seed, so that the noise of any two readouts is paired."""
    return groups % 3 == np.arange(3)[:, None]


def stack_readout_predictions(
    predictions: NDArray[np.float64], third_predictions: NDArray[np.float64], third_masks: Masks
) -> NDArray[np.float64]:
    """Return `predictions`, and below it each trial's two predictions from readouts trained on the other thirds.

    Those two readouts share no training data, so their disagreement measures the readout's own variance.
    """
    third_indices = (third_masks.argmax(axis=0) + np.array([[1], [2]])) % 3
    return np.vstack([predictions, np.take_along_axis(third_predictions, third_indices, axis=0)])
