"""Accumulate batches for an `evaluate.Metric`, in one process or in several.

`evaluate.load` copies only one directory, so each metric has an identical copy of this file.
"""

import pickle
from dataclasses import dataclass, field
from typing import Any

import datasets
import evaluate
import numpy as np

from .bootstrap import assign_image_indices

CITATION = """@inproceedings{adeli2026grouping,
  title = {Human-like Object Grouping in Self-supervised Vision Transformers},
  author = {Adeli, Hossein and Ahn, Seoyoung and Luo, Andrew and Zhang, Mengmi and Kriegeskorte, Nikolaus and
    Zelinsky, Gregory},
  booktitle = {European Conference on Computer Vision},
  year = {2026}
}"""


@dataclass(frozen=True)
class Batch:
    entries: list[Any]  # one for each trial or image
    entry_options: dict[str, list[Any] | None]  # options with one value for each entry, such as `images`
    settings: dict[str, Any] = field(default_factory=dict)


class BatchAccumulator:
    """A mixin for `evaluate.Metric`, whose own storage loses the added batches when `compute` raises.

    That storage is used only to send the batches to process 0. It declares `predictions` and `references` alone,
    because `evaluate.combine` requires an argument for each declared column.
    """

    ENTRY_OPTIONS: tuple[str, ...] = ("images",)
    num_process: int

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._clear_batches()

    def _create_batch(self, **inputs: Any) -> Batch:
        raise NotImplementedError

    def _score_batches(self, batches: list[Batch], **options: Any) -> dict[str, Any]:
        raise NotImplementedError

    def _create_info(self, inputs_description: str | None) -> evaluate.MetricInfo:
        columns = dict.fromkeys(("predictions", "references"), datasets.Value("large_binary"))
        return evaluate.MetricInfo(
            description=self.__doc__,
            citation=CITATION,
            inputs_description=inputs_description,
            features=datasets.Features(columns),
            license="Apache-2.0",
        )

    def _clear_batches(self) -> None:
        self._batches: list[Batch] = []
        self._failed_batches: list[Batch] | None = None  # the final batch, if any, of a `compute` that raised

    def _append_batch(self, **inputs: Any) -> None:
        if self._failed_batches is not None:
            self._raise_after_failure()
        if inputs and not all(_is_empty(inputs[name]) for name in ("predictions", "references")):
            self._batches.append(self._create_batch(**inputs))

    def _raise_after_failure(self) -> None:
        entry_count = sum(len(batch.entries) for batch in (*self._batches, *(self._failed_batches or ())))
        self._clear_batches()
        raise ValueError(
            f"The last compute() failed, and this call has other data, so its {entry_count} entries were discarded. "
            "Add every batch again, including this one."
        )

    def _compute_scores(self, inputs: dict[str, Any], options: dict[str, Any]) -> dict[str, Any] | None:
        """Score the added batches and the final one in `inputs`. If that raises, the call can be repeated."""
        final_batches = []
        if not all(values is None or _is_empty(values) for values in (inputs["predictions"], inputs["references"])):
            entry_count = _get_length(inputs["predictions"])
            names = [
                name for name in self.ENTRY_OPTIONS if entry_count and _get_length(options.get(name)) == entry_count
            ]
            final_batches = [self._create_batch(**inputs, **{name: options.pop(name) for name in names})]
        is_retry = self._failed_batches is not None
        if self._failed_batches is not None:
            if final_batches and not _has_equal_entries(final_batches, self._failed_batches):
                self._raise_after_failure()
            final_batches = final_batches or self._failed_batches
        batches = [*self._batches, *final_batches]
        if self.num_process > 1 and not is_retry:
            final_index = len(self._batches)
            if (batches := self._gather_batches(batches)) is None:
                return None
            self._batches = batches[:final_index] + batches[final_index + len(final_batches) :]
        if not batches:
            raise ValueError("There are no trials to score. Pass predictions and references, or call add_batch first.")
        self._failed_batches = final_batches if self._batches else None
        for name in self.ENTRY_OPTIONS:
            options[name] = _join_entry_option(name, batches, options.get(name))
        scores = self._score_batches(batches, **options)
        self._clear_batches()
        return scores

    def _gather_batches(self, batches: list[Batch]) -> Any:
        """Return the batches of all processes on process 0, and None on the others."""
        self._clear_batches()
        evaluate.Metric.add_batch(self, predictions=[pickle.dumps([*map(vars, batches)])], references=[b""])
        return evaluate.Metric.compute(self)

    def _compute(self, predictions: list[bytes], references: list[bytes]) -> list[Batch]:
        return [Batch(**fields) for content in predictions for fields in pickle.loads(content)]


def _get_length(values: Any) -> int | None:
    return len(values) if hasattr(values, "__len__") else None


def _is_empty(values: Any) -> bool:
    return _get_length(values) == 0


def _has_equal_entries(batches: list[Batch], other_batches: list[Batch]) -> bool:
    try:
        np.testing.assert_equal([batch.entries for batch in batches], [batch.entries for batch in other_batches])
    except AssertionError:
        return False
    return True


def _join_entry_option(name: str, batches: list[Batch], compute_values: Any) -> Any:
    """Return the values of an option that was passed either with every batch, or once to `compute`."""
    batch_values = [values for batch in batches if (values := batch.entry_options.get(name)) is not None]
    if batch_values and (len(batch_values) < len(batches) or compute_values is not None):
        raise ValueError(f"{name} must be passed either with every batch, or once to compute() for all trials.")
    return [value for values in batch_values for value in values] if batch_values else compute_values


def list_image_ids(images: Any, entry_count: int) -> list[Any] | None:
    """Validate `images`, and return its values as Python objects."""
    if images is None:
        return None
    assign_image_indices(images, entry_count)
    return [image_id.tolist() if hasattr(image_id, "tolist") else image_id for image_id in images]


def select_alias(**aliases: Any) -> Any:
    """Return the value of the one argument among `aliases` that is not None."""
    if len(names := [name for name, value in aliases.items() if value is not None]) > 1:
        raise ValueError(f"{' and '.join(names)} are the same argument. Pass one of them.")
    return aliases[names[0]] if names else None
