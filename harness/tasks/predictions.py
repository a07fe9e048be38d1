"""`two-dot score`: score user-provided predictions, without running a model."""

from pathlib import Path
from typing import Any

from harness.data.locate import DatasetLike, open_dataset
from harness.evaluation import EvaluationPlan
from harness.results.result import Result
from harness.scheduler import evaluate_source
from harness.scores.catalog import list_scores
from harness.sources.predictions import open_predictions


def score(
    predictions: Any,
    *,
    name: str | None = None,
    dataset: DatasetLike = None,
    unit: str | None = None,
    out: str | Path | None = "results",
) -> Result:
    """Score a model's predictions for the test trials, and save the result.

    Args:
        predictions: A table file, a DataFrame or a `datasets.Dataset` with one row for each test trial. Its columns are
            `trial_id`, and `time` (larger is slower), `same` (a probability from 0 to 1) or both. A table with only
            `time` may cover only the "same" or only the "different" trials, and is then scored on those.
        name: The model name in the result. The default is the file's stem, or else "predictions".
        dataset: As for `evaluate`.
        unit: The unit of `time`, as displayed in tables.
        out: The directory under which the result gets a subdirectory. None saves nothing.

    Returns:
        The scores that the columns allow. `compare` ranks and pairs them with backbones' scores on the same trials.

    Raises:
        DatasetError: The dataset cannot be built or opened, or the table cannot be parsed.
        HarnessError: Both `time` and `same` are missing, a trial is missing, repeated or unknown, a value is not
            finite or out of range, `out` is not writable, or no score is defined for the dataset.
    """
    opened_dataset = open_dataset(dataset)
    if name is None:
        name = Path(predictions).stem if isinstance(predictions, str | Path) else "predictions"
    source = open_predictions(predictions, opened_dataset.test, str(name), unit)
    scores = [candidate for candidate in list_scores() if candidate.column in source.predictions]
    return evaluate_source(source, opened_dataset, EvaluationPlan(scores, opened_dataset, out))
