"""Convert lists, tensors and pandas objects to arrays, and align pandas objects by label.

`evaluate.load` copies only one directory, so each metric has an identical copy of this file.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


def to_float_array(values: Any, error_prefix: str) -> Floats:
    """Return `values` as float64, with NaN for None, pandas' NA and masked entries."""
    try:
        return _convert_to_floats(values)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{error_prefix} ({error}).") from error


def _convert_to_floats(values: Any) -> Floats:
    if hasattr(values, "detach"):  # a torch tensor, on any device
        values = values.detach().cpu().double()
    if isinstance(values, np.ma.MaskedArray):
        return np.ma.filled(values.astype(np.float64), np.nan)
    if isinstance(values, list | tuple) and values and hasattr(values[0], "__len__"):
        return np.array([_convert_to_floats(row) for row in values])  # np.asarray would drop the masks of masked rows
    array = np.asarray(values)
    if array.dtype != object:
        return array.astype(np.float64, copy=False)
    if array.ndim == 0:
        return np.array(np.nan if values is None or type(values).__name__ == "NAType" else float(values))
    try:
        return array.astype(np.float64)
    except (TypeError, ValueError):
        return np.array([_convert_to_floats(element) for element in array])


def is_labeled(values: Any) -> bool:
    """Return whether `values` is a pandas Series or DataFrame."""
    return hasattr(values, "iloc")


def align_by_label(**inputs: Any) -> list[Any]:
    """Return the values of `inputs`, with the rows of all pandas objects reordered by label to one target order.

    The target is the first pandas object with a non-default index, or else the first pandas object.
    """
    labeled = {name: values for name, values in inputs.items() if is_labeled(values)}
    # A default index (0, 1, 2, ...) pairs with any other, so as the target it would hide mismatched explicit labels.
    target_name = min(labeled, key=lambda name: _is_default_index(labeled[name].index), default="")
    orders = {
        name: match_label_order(values.index, labeled[target_name].index, f"rows of {name} and {target_name}")
        for name, values in labeled.items()
    }
    reordered = {name: labeled[name].iloc[order] for name, order in orders.items() if order is not None}
    unlabeled_names = [name for name, values in inputs.items() if values is not None and name not in labeled]
    if reordered and unlabeled_names:
        raise ValueError(
            f"{next(iter(reordered))} and {target_name} have different row orders, so the order of "
            f"{unlabeled_names[0]} is ambiguous. Pass {unlabeled_names[0]} as a Series with the same labels."
        )
    return list((inputs | reordered).values())


def match_label_order(labels: Any, target_labels: Any, axis_description: str) -> NDArray[np.intp] | None:
    """Return the indices that reorder the pandas index `labels` to `target_labels`, or None to pair by position."""
    if labels.equals(target_labels):
        return None
    label_set, target_set = set(labels), set(target_labels)
    if label_set == target_set:
        if len(label_set) < max(len(labels), len(target_labels)):
            raise ValueError(f"The {axis_description} cannot be matched, because they have duplicate labels.")
        return labels.get_indexer(target_labels)
    if _is_default_index(labels) or _is_default_index(target_labels):
        return None
    unmatched_labels = sorted(map(repr, label_set ^ target_set))
    raise ValueError(
        f"The {axis_description} have different labels: {len(unmatched_labels)} are unmatched, including "
        f"{', '.join(unmatched_labels[:3])}. To pair them by position, pass .to_numpy()."
    )


def _is_default_index(labels: Any) -> bool:
    return labels.name is None and list(labels) == list(range(len(labels)))
