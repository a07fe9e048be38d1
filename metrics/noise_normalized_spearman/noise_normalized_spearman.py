"""The `evaluate.Metric` that `evaluate.load` instantiates."""

from typing import Any

import evaluate
import numpy as np

# `evaluate.load` copies only the modules that this file imports, so the dependencies of core.py are imported too.
# It parses imports line by line, and reads a trailing comment as a path: keep each on one line, without a comment.
# ruff: noqa: F401
from .batches import Batch, BatchAccumulator, list_image_ids, select_alias
from .bootstrap import compute_confidence_interval
from .core import compute, validate_arrays
from .halves import SplitHalves
from .inputs import align_by_label, is_labeled, match_label_order
from .resampling import resample_score
from .validation import check_column_names


class NoiseNormalizedSpearman(BatchAccumulator, evaluate.Metric):
    """Spearman correlation with participants' responses, divided by their split-half correlation."""

    def _info(self) -> evaluate.MetricInfo:
        return self._create_info(compute.__doc__)

    def add_batch(self, *, predictions: Any = None, references: Any = None, images: Any = None) -> None:
        """Add a batch of trials for the next call of `compute`.

        Args:
            predictions: One finite number per trial.
            references: The responses, as a trials × participants table. A DataFrame's columns are matched by label
                with those of the first DataFrame that was added.
            images: The name or number of each trial's image. Pass it with every batch or with none.

        Raises:
            ValueError: An argument has an invalid shape, length, label or value.
        """
        self._append_batch(predictions=predictions, references=references, images=images)

    def add(
        self,
        *,
        prediction: Any = None,
        reference: Any = None,
        image: Any = None,
        predictions: Any = None,
        references: Any = None,
    ) -> None:
        """Add one trial for the next call of `compute`.

        Args:
            prediction: A finite number.
            reference: One response per participant, with NaN or None for a missing response. A Series is matched by
                label, like a DataFrame's columns in `add_batch`.
            image: The name or number of the trial's image. Pass it with every trial or with none.
            predictions: An alias of `prediction`, as `evaluate.combine` passes it.
            references: An alias of `reference`.

        Raises:
            ValueError: An argument has an invalid shape, label or value.
        """
        reference = select_alias(reference=reference, references=references)
        self.add_batch(
            predictions=[select_alias(prediction=prediction, predictions=predictions)],
            references=reference.to_frame().T if is_labeled(reference) else [reference],
            images=None if image is None else [image],
        )

    def compute(self, *, predictions: Any = None, references: Any = None, **options: Any) -> Any:
        """Score all added trials, and then clear them. After an error, the call can be repeated with other options.

        Args:
            predictions: The predictions of a final batch, as for `add_batch`.
            references: The responses of that batch.
            **options: The options of `noise_normalized_spearman.compute`. `images` covers the final batch if it has the
                length of `predictions`, and otherwise all trials.

        Returns:
            The dictionary of `noise_normalized_spearman.compute`. In a distributed run, None except on process 0.

        Raises:
            ValueError: There are no trials; `images` was passed with only some batches, or both with batches and for
                all trials; or for any reason for which `add_batch` or `noise_normalized_spearman.compute` raises it.
        """
        return self._compute_scores({"predictions": predictions, "references": references}, options)

    def _create_batch(self, predictions: Any, references: Any, images: Any = None) -> Batch:  # type: ignore[override]
        check_column_names(references)
        references, predictions, images = align_by_label(references=references, predictions=predictions, images=images)
        prediction_array, table = validate_arrays(predictions, references)
        labels = references.columns if is_labeled(references) and references.ndim == 2 else None
        entries = list(np.column_stack([prediction_array, table]))
        return Batch(entries, {"images": list_image_ids(images, len(entries))}, {"participants": labels})

    def _score_batches(self, batches: list[Batch], **options: Any) -> dict[str, Any]:
        labels = [batch.settings["participants"] for batch in batches]
        first_labels, predictions, references = next((x for x in labels if x is not None), None), [], []
        for batch, batch_labels in zip(batches, labels, strict=True):
            table, description = np.array(batch.entries), "columns of references in two batches"
            order = None if batch_labels is None else match_label_order(batch_labels, first_labels, description)
            predictions += table[:, 0].tolist()
            references += list(table[:, 1:] if order is None else table[:, 1:][:, order])
        return compute(predictions=predictions, references=references, **options)
