"""Results as `model-index` metadata for a Hub model card."""

from pathlib import Path

from dataset_builder.common.paths import DATASET_NAME
from dataset_builder.common.progress import log_message
from dataset_builder.storage.manifest import MANIFEST_FILE, read_manifest
from harness.errors import HarnessError
from harness.results.directory import load_result
from harness.results.result import Result
from harness.runtime.hub import is_hub_id, wrap_hub_errors


def model_index(result: Result | str | Path, dataset: str | None = None) -> str:
    """Format a result as `model-index` YAML for the header of a model card.

    A score that deviates from the benchmark has its deviations appended to every name that the Hub displays. Without
    a Hub ID, it also gets the dataset ID `two-dot-grouping-unofficial`.

    Args:
        result: A result, or the directory that contains its `result.json`.
        dataset: The Hub ID under which the dataset was published. The default is the one that was scored, if any. Its
            current commit is named as the revision, if the Hub can be reached.

    Returns:
        The YAML text, with one entry for each score.

    Raises:
        HarnessError: `result` is a directory whose files are missing, corrupt or edited, or have a newer format;
            or `dataset` is not a Hub ID, or has other trials than the result.
    """
    from huggingface_hub import EvalResult, ModelCardData

    if not isinstance(result, Result):
        result = load_result(result)
    location = result.dataset.location
    dataset = dataset or (location if "/" in location and is_hub_id(location) else None)
    revision, eval_results = _find_revision(dataset, result) if dataset else None, []
    for name, estimate in result.scores.items():
        deviations = ", ".join(result.departures(name))
        name_suffix = f" (not the benchmark: {deviations})" if deviations else ""
        _, low, high = estimate.to_list()
        metric_args = {"low": low, "high": high, "seed": result.run.seed, "dtype": result.run.dtype}
        if result.is_trained_score(name):
            metric_args["trained_on"] = result.dataset.splits["train"].format_summary()
        eval_results.append(
            EvalResult(
                task_type="image-feature-extraction",
                dataset_type=dataset or (f"{DATASET_NAME}-unofficial" if deviations else DATASET_NAME),
                dataset_name=f"Two-dot grouping{name_suffix}",
                dataset_config="default",
                dataset_split="test",
                dataset_revision=revision,
                dataset_args={"content_hash": result.test_hash},
                metric_type=name,
                metric_name=f"{name}{name_suffix}",
                metric_value=round(estimate.value, 4),
                metric_args=metric_args,
            )
        )
    return ModelCardData(model_name=result.model.name, eval_results=eval_results).to_yaml()


def _find_revision(repo_id: str, result: Result) -> str | None:
    """Return the commit of the published dataset, after checking that it has the result's trials."""
    from huggingface_hub import hf_hub_download

    if "/" not in repo_id or not is_hub_id(repo_id):
        raise HarnessError(f"--dataset (dataset=) must be a Hub ID such as my-lab/two-dot-grouping, not {repo_id!r}.")
    try:
        with wrap_hub_errors(repo_id, "dataset"):
            directory = Path(hf_hub_download(repo_id, MANIFEST_FILE, repo_type="dataset")).parent
    except HarnessError as error:
        log_message(f"No revision is named, and the trials were not checked. {error}")
        return None
    if read_manifest(directory)["test"].content_hash not in (
        result.test_hash,
        result.dataset.splits["test"].parent_hash,
    ):
        raise HarnessError(f"--dataset (dataset=) {repo_id} has other test trials than this result was scored on.")
    return directory.name  # the Hub cache stores files under snapshots/<commit>/
