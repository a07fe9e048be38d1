"""The `evaluate.Metric` that `evaluate.load` instantiates."""

from typing import Any

import evaluate
import numpy as np

# `evaluate.load` copies only the modules that this file imports, so the dependencies of core.py are imported too.
# It parses imports line by line, and reads a trailing comment as a path: keep each on one line, without a comment.
# ruff: noqa: F401
from .anchors import resolve_anchor_cells
from .batches import Batch, BatchAccumulator, list_image_ids, select_alias
from .bootstrap import compute_confidence_interval
from .core import VARIANTS, compute, validate_trials, validate_variant, validate_weights
from .curve import compute_area
from .features import create_entries, iter_entries, score_entries
from .grid import Grid
from .inputs import align_by_label, to_float_array
from .matched import bootstrap_mean
from .objects import create_object_trial
from .study import bootstrap_study_area

GRID_OPTIONS = ("stride", "input_size", "background")


class ObjectCentricityAuc(BatchAccumulator, evaluate.Metric):
    """ROC AUC for separating an anchor's object from the rest of the image by each cell's affinity to the anchor."""

    ENTRY_OPTIONS = ("images", "sample_weight")

    def _info(self) -> evaluate.MetricInfo:
        return self._create_info(compute.__doc__)

    def add_batch(self, *, predictions: Any = None, references: Any = None, **options: Any) -> None:
        """Add a batch for the next call of `compute`: either affinities of trials, or feature maps of images.

        Args:
            predictions: For each trial, an array with each cell's affinity to the anchor. Or, for each image, a feature
                map as `from_features` takes it, which may also be passed as `features`.
            references: For each trial, an array of the same shape: 1 or True inside the object, 0 or False outside it.
                Or, for each image, its pixel masks, which may also be passed as `masks`.
            **options: `images`, and for affinities `sample_weight`. Pass each with every batch or with none. For
                feature maps, `anchors`, `stride`, `input_size`, `background` and `variant`, as for `from_features`.
                With `stride`, only affinities are kept. Without it, the maps are kept until `compute` receives it.

        Raises:
            ValueError: An argument has an invalid shape, length, label or value.
        """
        self._append_batch(**_resolve_inputs(predictions, references, options), **options)

    def add(self, *, prediction: Any = None, reference: Any = None, **options: Any) -> None:
        """Add one trial's affinities, or one image's feature map, for the next call of `compute`.

        Args:
            prediction: One entry of the `predictions` of `add_batch`. The names of that argument are accepted too.
            reference: One entry of its `references`, likewise.
            **options: `image`, `sample_weight` and `anchors` for this entry, and the other options of `add_batch`.

        Raises:
            ValueError: An argument has an invalid shape, label or value.
        """
        options["predictions"] = select_alias(prediction=prediction, predictions=options.get("predictions"))
        options["references"] = select_alias(reference=reference, references=options.get("references"))
        options["images"] = options.pop("image", None)
        names = "predictions", "references", "features", "masks", "anchors", *self.ENTRY_OPTIONS
        self.add_batch(**options | {name: [options[name]] for name in names if options.get(name) is not None})

    def compute(self, *, predictions: Any = None, references: Any = None, **options: Any) -> Any:
        """Score what was added, and then clear it. After an error, the call can be repeated with other options.

        Args:
            predictions: A final batch, as for `add_batch`.
            references: The object masks of that batch.
            **options: The options of `object_centricity_auc.compute` or, for feature maps, of `from_features`.
                `sample_weight` and `images` each cover the final batch if they have the length of `predictions`, and
                otherwise all entries.

        Returns:
            The dictionary of that function. In a distributed run, None except on process 0.

        Raises:
            ValueError: Nothing was added; affinities and feature maps are mixed; `sample_weight` or `images` was passed
                with only some batches, or both with batches and for all entries; or for any reason for which that
                function raises it.
        """
        inputs = _resolve_inputs(predictions, references, options)
        inputs |= {name: options[name] for name in (*GRID_OPTIONS, "variant") if name in options}
        if inputs["predictions"] is not None and "anchors" in options:
            inputs["anchors"] = options.pop("anchors")
        return self._compute_scores(inputs, options)

    def _create_batch(  # type: ignore[override]
        self,
        predictions: Any,
        references: Any,
        is_features: bool,
        images: Any = None,
        sample_weight: Any = None,
        anchors: Any = None,
        variant: str | None = None,
        **grid_options: Any,
    ) -> Batch:
        references, predictions, anchors, sample_weight, images = align_by_label(
            references=references, predictions=predictions, anchors=anchors, sample_weight=sample_weight, images=images
        )
        validate_variant(variant or VARIANTS[0], curve=False)
        entries: list[Any]
        if "stride" in grid_options:
            kind = "trials of feature maps"
            entries = create_entries(
                predictions, references, anchors, [variant] if variant else VARIANTS, **grid_options
            )
        elif grid_options.keys() - GRID_OPTIONS:
            raise TypeError(f"Unexpected options: {', '.join(grid_options.keys() - GRID_OPTIONS)}.")
        elif is_features or anchors is not None or _has_feature_maps(predictions, references):
            kind = "feature maps"
            entries = [
                {
                    name: np.array(value)
                    if isinstance(value, np.ndarray)
                    else to_float_array(value, f"{name} must be numbers")
                    for name, value in entry.items()
                }
                for entry in iter_entries(features=predictions, masks=references, anchors=anchors)
            ]
        else:
            kind, entries = (
                "affinities",
                [(affinities.copy(), is_inside) for affinities, is_inside in validate_trials(predictions, references)],
            )
        weights = None if sample_weight is None else validate_weights(sample_weight, len(entries)).tolist()
        entry_options = {"images": list_image_ids(images, len(entries)), "sample_weight": weights}
        return Batch(entries, entry_options, {"kind": kind, "variant": variant, "grid_options": grid_options})

    def _score_batches(self, batches: list[Batch], **options: Any) -> dict[str, Any]:
        variants = ({batch.settings["variant"] for batch in batches} | {options.pop("variant", None)}) - {None}
        kinds = {batch.settings["kind"] for batch in batches}
        if len(variants) > 1 or ("affinities" in kinds and len(kinds) > 1):
            raise ValueError(
                f"The batches must have one variant and one kind of input, got {sorted(variants | kinds)}."
            )
        variant = variants.pop() if variants else VARIANTS[0]
        if "affinities" in kinds:
            predictions, references = zip(*(entry for batch in batches for entry in batch.entries), strict=True)
            return compute(predictions=predictions, references=references, variant=variant, **options)
        if options.pop("sample_weight") is not None:
            raise ValueError(
                "sample_weight applies to affinities only. With feature maps, every object weighs the same."
            )
        validate_variant(variant, curve=options.setdefault("curve", False))
        grid_options = {name: options.pop(name) for name in GRID_OPTIONS if name in options}
        entries = [entry for batch in batches for entry in _reduce_feature_maps(batch, variant, grid_options)]
        return score_entries(entries, variant=variant, **options)


def _resolve_inputs(predictions: Any, references: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Remove the aliases `features` and `masks` from `options`."""
    return {
        "is_features": options.get("features") is not None,
        "predictions": select_alias(predictions=predictions, features=options.pop("features", None)),
        "references": select_alias(references=references, masks=options.pop("masks", None)),
    }


def _has_feature_maps(predictions: Any, references: Any) -> bool:
    """Return whether the first entry is a 3-D array beside a mask of another shape, which affinities never are."""
    if not all(hasattr(values, "__len__") and not hasattr(values, "columns") for values in (predictions, references)):
        return False
    prediction_shape, reference_shape = (
        getattr(next(iter(values), None), "shape", ()) for values in (predictions, references)
    )
    return len(prediction_shape) == 3 and len(reference_shape) > 1 and tuple(prediction_shape) != tuple(reference_shape)


def _reduce_feature_maps(batch: Batch, variant: str, grid_options: dict[str, Any]) -> list[Any]:
    if batch.settings["kind"] != "feature maps":
        return batch.entries
    if "stride" not in grid_options:
        raise ValueError("predictions has feature maps, so pass stride= to add_batch or to compute.")
    features, masks, anchors = (
        [entry.get(name) for entry in batch.entries] for name in ("features", "masks", "anchors")
    )
    return create_entries(features, masks, anchors, [variant], **grid_options | batch.settings["grid_options"])
