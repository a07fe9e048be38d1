"""`two-dot references`: score the baselines."""

from pathlib import Path

from harness.data.locate import DatasetLike, open_dataset
from harness.errors import validate_integer
from harness.evaluation import EvaluationPlan, select_scores
from harness.results.result import Result
from harness.scheduler import evaluate_source
from harness.scores.catalog import list_scores
from harness.sources.baselines import BASELINE_DESCRIPTIONS, open_baseline


def evaluate_references(
    *, dataset: DatasetLike = None, seed: int = 0, out: str | Path | None = "results"
) -> list[Result]:
    """Score the baselines on the test split with the default settings, and save the results.

    The four baselines are the dot coordinates, the true label, the pixel color and an untrained network.

    Args:
        dataset: As for `evaluate`.
        seed: The random seed of the readouts and of the untrained network's weights.
        out: The directory under which each result gets a subdirectory. None saves nothing.

    Returns:
        One result for each baseline. A baseline is omitted if the dataset meets the requirements of none of its
        scores, such as the true label on a dataset without reaction times.

    Raises:
        DatasetError: The dataset cannot be built or opened.
        HarnessError: `seed` is not a non-negative integer, or `out` is not writable.
    """
    seed, opened_dataset, results = validate_integer("seed", seed, 0), open_dataset(dataset), []
    rt_scores = [score for score in list_scores() if score.unit]
    for baseline_name in BASELINE_DESCRIPTIONS:
        source = open_baseline(
            baseline_name, opened_dataset.test, seed, [score.column for score in rt_scores if score.column]
        )
        scores = rt_scores if source.predictions else select_scores(None, quick=True)
        if not all(score.find_unmet_requirement(opened_dataset.test) for score in scores):
            results.append(evaluate_source(source, opened_dataset, EvaluationPlan(scores, opened_dataset, out, seed)))
    return results
