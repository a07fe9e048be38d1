"""Upgrade format 1 results to the current format in memory. Their files are not modified."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.stored_strings import BASELINE_PREFIX, BaselineName, Library, NormalizationOrigin
from noise_normalized_spearman.bootstrap import compute_percentile_interval

from .records import ScoreRecord

# For each score: the keys of the settings that define it, and the key of its hyperparameters in settings["method"].
DEFINITION_KEYS = {
    "object_centricity": (("anchor",), None),
    "grouping_accuracy": ((), "accuracy"),
    "grouping_accuracy_cv": (("folds",), "distance"),
    "rt_alignment": (("folds", "ensemble"), "rt"),
    "rt_alignment_within": (("folds", "ensemble"), "rt"),
    "rt_alignment_trialwise": (("folds", "ensemble"), "rt"),
}
ACCURACY_COLUMNS = {"grouping_accuracy": "same_probability", "grouping_accuracy_cv": "same_probability_cv"}


def upgrade_content(content: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a result.json or layers.json with the keys of format 2. Later formats pass through."""
    if content["format_version"] > 1:
        return content
    settings, model = content["settings"], content["model"]
    method, definitions = settings.pop("method"), {}
    model["supplied"] = model["reference"] and model["name"] == BASELINE_PREFIX + BaselineName.TRUE_LABEL
    for name in content.get("scores", ()):
        setting_keys, hyperparameters_key = DEFINITION_KEYS[name]
        definitions[name] = {"version": method["version"]}
        if not model["supplied"]:
            definitions[name] |= {key: settings[key] for key in setting_keys} | (
                {"recipe": method[hyperparameters_key]} if hyperparameters_key else {}
            )
        if name == "grouping_accuracy":
            definitions[name]["train"] = content["dataset"]["splits"]["train"]["content_hash"]
    if normalization := model["normalization"]:  # format 1 does not record whether the checkpoint had a mean and std
        is_user_provided = normalization["origin"] == NormalizationOrigin.USER
        normalization["overrides_checkpoint"] = is_user_provided and not model["architecture"].startswith(Library.TORCH)
    content["run"]["features_version"] = 1
    notes = {f"note {index}": note for index, note in enumerate(content.get("notes", ()))}
    return content | {"definitions": definitions, "undefined": {}, "remarks": notes, "minus_last": []}


def get_missing_columns(content: dict[str, Any], trials: dict[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """Return the true-label baseline's predicted reaction times, which format 1 does not store."""
    is_missing = content["format_version"] == 1 and content["model"]["supplied"]
    return {"predicted_rt_ms": 1.0 - trials["label"]} if is_missing else {}


def check_consistency(
    content: dict[str, Any], records: dict[str, ScoreRecord], trials: dict[str, NDArray[Any]]
) -> None:
    """Raise ValueError if a format 1 score contradicts the result's other files. Format 1 has no JSON checksum."""
    for name, record in records.items() if content["format_version"] == 1 else ():
        estimate = record.estimate
        assert estimate is not None  # format 1 has no undefined scores
        if name in ACCURACY_COLUMNS:
            expected, tolerance = ((trials[ACCURACY_COLUMNS[name]] > 0.5) == trials["label"]).mean(), 1e-9
        elif roc_curve := record.roc_curve:
            expected, tolerance = np.trapezoid(roc_curve[1], roc_curve[0]), 0.02  # the stored curve is coarse
        else:
            expected, tolerance = estimate.details["spearman"] / estimate.details["noise_ceiling"], 1e-9
        interval = np.array(compute_percentile_interval(estimate.replicates))
        if abs(estimate.value - expected) > tolerance or abs(interval - (estimate.low, estimate.high)).max() > 1e-9:
            raise ValueError(f"{name} in result.json is inconsistent with the other stored values")
