"""Time the analyses on 20 and on 200 results, and measure the size of the report of 200.

The results are copies of a few real ones, with new model identities and perturbed scores. They are only for timing.
"""

import argparse
import itertools
import os
import shutil
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from tabulate import tabulate

import harness
from benchmarks.support.measurement import measure_cli_run, measure_seconds, use_empty_cache
from harness.data.known_datasets import record_location
from harness.data.locate import DatasetLike, open_dataset
from harness.results.directory import write_result
from harness.results.result import Result
from harness.scores.bootstrap import Estimate

SMALL_RESULT_COUNT, LARGE_RESULT_COUNT = 20, 200
ANALYSES: dict[str, tuple[Callable[[Path], object], int]] = {  # label: function, repeat count
    "compare": (lambda directory: harness.compare(directory).render(), 5),
    "compare with every pair": (lambda directory: harness.compare(directory, pairs=True).render(), 1),
    "link": (lambda directory: harness.auc_alignment_link(directory).render(), 3),
    "diagnose": (lambda directory: harness.diagnose_results(directory).render(), 1),
    "to_dataframe": (lambda directory: harness.to_dataframe(directory), 5),
}


def create_perturbed_copy(result: Result, copy_index: int) -> Result:
    """Return a copy of `result` with a new model identity and perturbed scores.

    Each replicate gets independent noise, so that some differences between copies are not significant.
    """
    rng, name = np.random.default_rng(copy_index), f"copy-{copy_index:03}"
    records = dict(result.records)
    for score_name, estimate in result.scores.items():
        noise = rng.normal(0, 0.02) + np.r_[0, rng.normal(0, 0.003, len(estimate.replicates))]
        noisy_estimate = Estimate.from_replicates(np.r_[estimate.value, estimate.replicates] + noise, estimate.details)
        records[score_name] = replace(records[score_name], estimate=noisy_estimate)
    model = replace(result.model, name=name, revision=name, fingerprint={"weights": name, "response": [0.0]})
    return replace(result, id=name, model=model, records=records, directory=None)


def write_copies(results: list[Result], copy_count: int, output_directory: Path) -> None:
    source_results = [
        result for result in results if "object_centricity" in result.scores and not result.model.is_baseline
    ]
    for copy_index, result in zip(range(copy_count), itertools.cycle(source_results)):
        copy = create_perturbed_copy(result, copy_index)
        write_result(copy, output_directory / copy.id)


def _measure_both_sizes(
    run_analysis: Callable[[Path], object], small_directory: Path, large_directory: Path
) -> tuple[float, float]:
    """Return the seconds per call of `run_analysis` for each directory.

    The small directory is analyzed repeatedly, up to the same total result count, so that load affects both equally.
    """
    call_count = LARGE_RESULT_COUNT // SMALL_RESULT_COUNT
    small_seconds = measure_seconds(lambda: [run_analysis(small_directory) for _ in range(call_count)]) / call_count
    return small_seconds, measure_seconds(partial(run_analysis, large_directory))


def measure_analyses(results: list[Result], dataset: DatasetLike) -> list[tuple[str, str]]:
    """Return (label, measurement) rows. `results` must have AUC and RT alignment. Times include loading the results."""
    opened_dataset, rows = open_dataset(dataset), []
    with use_empty_cache() as temporary_directory:
        small_directory, large_directory = temporary_directory / "few", temporary_directory / "many"
        record_location(opened_dataset)
        write_copies(results, LARGE_RESULT_COUNT, large_directory)
        for directory in sorted(large_directory.iterdir())[:SMALL_RESULT_COUNT]:
            shutil.copytree(directory, small_directory / directory.name, copy_function=os.link)
        for label, (run_analysis, repeat_count) in ANALYSES.items():
            run_analysis(small_directory)  # warms up the lazy imports
            small_seconds, large_seconds = np.median(
                [_measure_both_sizes(run_analysis, small_directory, large_directory) for _ in range(repeat_count)],
                axis=0,
            )
            rows.append(
                (
                    f"{label}, {LARGE_RESULT_COUNT} results against {SMALL_RESULT_COUNT}",
                    f"{large_seconds / small_seconds:.1f}× ({large_seconds:.2f} s, {small_seconds:.3f} s)",
                )
            )
        seconds, peak_gb = measure_cli_run("report", large_directory, "--dataset", opened_dataset.location)
        report_mb = (large_directory / "report.html").stat().st_size / 1e6
        rows.append(
            (
                f"the report of {LARGE_RESULT_COUNT} results",
                f"{report_mb:.1f} MB, {peak_gb:.2f} GB of memory, {seconds:.0f} s",
            )
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", help="a directory with a few results")
    parser.add_argument("--dataset")
    arguments = parser.parse_args()
    print(
        tabulate(
            measure_analyses(harness.load_results(arguments.results), arguments.dataset),
            ("measure", "measured"),
            "github",
        )
    )


if __name__ == "__main__":
    main()
