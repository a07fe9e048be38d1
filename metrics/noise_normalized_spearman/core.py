"""The noise-normalized Spearman correlation. It depends only on NumPy."""

from typing import Any

import numpy as np

from .bootstrap import assign_image_indices, compute_confidence_interval
from .halves import DEFAULT_SEED, MIN_TRIALS, SPLIT_COUNT, SplitHalves, convert_to_percentiles
from .inputs import Floats, align_by_label, to_float_array
from .resampling import resample_score
from .validation import LONG_TABLE_MESSAGE, check_column_names, check_table, is_long_format

SCORE_KEY = "noise_normalized_spearman"
MIN_CEILING_Z = 1.645  # standard errors above 0: a one-sided test at 5%


def compute(
    *,
    predictions: Any,
    references: Any,
    images: Any = None,
    missing: Any = (),
    real: Any = (),
    within_participant: bool = False,
    splits: int = SPLIT_COUNT,
    seed: int = DEFAULT_SEED,
) -> dict[str, float]:
    """Correlate per-trial predictions with participants' responses, and divide by the noise ceiling.

    Inputs can be lists, arrays, tensors or pandas objects. pandas objects are matched by label.

    Args:
        predictions: One finite number per trial.
        references: The responses, as a trials × participants table. NaN, None, `pd.NA` or a masked entry is a missing
            response.
        images: The name or number of each trial's image. Adds a 95% confidence interval, bootstrapped over images and
            participants.
        missing: A value, or a list of values, that encodes a missing response, such as -1.
        real: A value, or a list of values, that is a valid response although it resembles a missing-value code. True
            disables all heuristic checks of the values in `references`, and the significance test of the ceiling.
        within_participant: Replace each response by its percentile among that participant's responses, so that a
            trial's mean does not depend on who responded to it.
        splits: The number of random splits of the participants into two halves.
        seed: The random seed of the splits. Use the same `splits` and `seed` for all models that you compare, so that
            they share one noise ceiling.

    Returns:
        A dictionary with these keys.

        - `noise_normalized_spearman`: `spearman` divided by `noise_ceiling`. 0 is chance, and it can exceed 1.
        - `spearman`: The mean correlation between the predictions and one half's trial means.
        - `noise_ceiling`: The mean correlation between the two halves' trial means.
        - `spearman_over_sqrt_ceiling`: An estimate of the correlation with noise-free trial means.
        - `noise_normalized_spearman_left_out`: The number of trials that no split uses because they have fewer than two
          responses, or none in one half. It is omitted if there are none.
        - `noise_normalized_spearman_low`, `noise_normalized_spearman_high`: Only with `images`. The confidence
          interval. Both are NaN if there is only one image, or if more than 2.5% of the bootstrap replicates are
          undefined.

    Raises:
        ValueError: An argument has an invalid shape, length, label or value; the predictions are constant; there are
            fewer than 3 trials, or fewer than 4 participants with responses; the noise ceiling is undefined or not
            significantly above 0; or `references` appears to be in long format, or to contain a non-participant column,
            a duplicate column, imputed responses or an undeclared missing-value code.
    """
    check_column_names(references)  # before the alignment, which would report a long table as mismatched labels
    references, predictions, images = align_by_label(references=references, predictions=predictions, images=images)
    predictions, references = validate_arrays(predictions, references)
    references = np.where(np.isin(references, to_float_array(missing, "missing must be numbers")), np.nan, references)
    if len(predictions) < MIN_TRIALS:
        raise ValueError(f"predictions must have at least {MIN_TRIALS} trials, got {len(predictions)}.")
    if np.ptp(predictions) == 0:
        raise ValueError("The predictions are constant, so their correlation is undefined.")
    if real is not True:
        check_table(references, to_float_array(() if real is False else real, "real must be numbers or True").ravel())
    halves = SplitHalves(convert_to_percentiles(references) if within_participant else references, splits, seed)
    if (ceiling := halves.ceiling.value) <= 0:
        raise ValueError(f"The noise ceiling is {ceiling:.3f}, but must be positive: the participants do not agree.")
    if halves.are_constant(predictions):
        raise ValueError("The predictions are constant over the trials that have responses in both halves.")
    correlation = halves.correlate(predictions)
    scores = {SCORE_KEY: correlation.value / ceiling} | summarize_correlation(correlation.value, ceiling)
    if dropped_count := int((~halves.is_trial_used).sum()):
        scores[f"{SCORE_KEY}_left_out"] = dropped_count
    if images is not None:
        image_indices = assign_image_indices(images, len(predictions))
        replicates = resample_score(correlation, halves.ceiling, image_indices)
        interval = compute_confidence_interval(replicates, image_indices[halves.is_trial_used])
        scores |= dict(zip((f"{SCORE_KEY}_low", f"{SCORE_KEY}_high"), interval, strict=True))
    # Dividing by a ceiling that may be 0 gives an arbitrary score. With `images`, the interval shows that.
    elif real is not True and ceiling < MIN_CEILING_Z * (standard_error := _estimate_standard_error(halves)):
        raise ValueError(
            f"The noise ceiling is {ceiling:.3f} with a standard error of {standard_error:.3f}, so it cannot be "
            "distinguished from 0, and the score would be arbitrary. Use more trials or participants, or pass images= "
            "to get the score with its interval."
        )
    return scores


def _estimate_standard_error(halves: SplitHalves) -> float:
    influences = halves.ceiling.trial_influences[halves.is_trial_used]
    return float(np.linalg.norm(influences - influences.mean()))


def summarize_correlation(spearman: float, ceiling: float) -> dict[str, float]:
    return {"spearman": spearman, "noise_ceiling": ceiling, "spearman_over_sqrt_ceiling": spearman / ceiling**0.5}


def validate_arrays(predictions: Any, references: Any) -> tuple[Floats, Floats]:
    """Return `predictions` (trials,) and `references` (trials, participants) as validated float64 arrays."""
    predictions = to_float_array(predictions, "predictions must be one number per trial")
    references = to_float_array(
        references,
        "references must be a trials × participants table of numbers, with rows of equal length and NaN for a missing "
        "response",
    )
    if predictions.ndim == 2 and predictions.shape[1] == 1:
        predictions = predictions[:, 0]
    if predictions.ndim != 1 or references.ndim != 2:
        raise ValueError(
            "predictions must have shape (trials,) and references (trials, participants), got "
            f"{predictions.shape} and {references.shape}."
        )
    if len(predictions) != len(references):
        message = f"The lengths differ: predictions has {len(predictions)} rows and references has {len(references)}."
        if is_long_format(references):
            message += f" {LONG_TABLE_MESSAGE}"
        elif references.shape[1] == len(predictions):
            message += " references appears to be participants × trials: transpose it."
        raise ValueError(message)
    if not np.isfinite(predictions).all():
        raise ValueError(f"The prediction for trial {np.argmin(np.isfinite(predictions))} is not finite.")
    if np.isinf(references).any():
        raise ValueError("references contains an infinite value. Use NaN or None for a missing response.")
    return predictions, references
