"""Time loading the `trials` configuration of a dataset of the study's size, and a scalar `.map` over it."""

import argparse
import tempfile
from pathlib import Path

import datasets
from tabulate import tabulate

from benchmarks.support.measurement import measure_seconds
from benchmarks.support.synthetic import build_synthetic_dataset


def measure_megabytes(directory: Path) -> float:
    return sum(path.stat().st_size for path in directory.rglob("*")) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", type=Path, help="the directory of the study's tables")
    tables_directory = parser.parse_args().tables
    with tempfile.TemporaryDirectory() as temporary_path:
        directory, cache_directory = Path(temporary_path, "dataset"), Path(temporary_path, "cache")
        build_synthetic_dataset(
            directory, tables_directory, test_image_count=255, train_image_count=8206, train_trial_count=32_824
        )

        def load_trials() -> datasets.DatasetDict:
            return datasets.load_dataset(str(directory), "trials", cache_dir=str(cache_directory))

        load_seconds = measure_seconds(load_trials)
        loaded_megabytes, trials = measure_megabytes(cache_directory), load_trials()
        map_seconds = measure_seconds(lambda: trials.map(lambda row: {"degrees": row["distance_px"] / 34}))
        map_megabytes = measure_megabytes(cache_directory) - loaded_megabytes
        batched_seconds = measure_seconds(
            lambda: trials.map(lambda batch: {"degrees": [px / 34 for px in batch["distance_px"]]}, batched=True)
        )
        rows = [
            ("first load", load_seconds, loaded_megabytes),
            ("one scalar .map", map_seconds, map_megabytes),
            (
                "the same, batched",
                batched_seconds,
                measure_megabytes(cache_directory) - loaded_megabytes - map_megabytes,
            ),
        ]
        print(f"{sum(trials.num_rows.values()):,} trials in a dataset of {measure_megabytes(directory):,.0f} MB")
        print(tabulate(rows, ["step", "seconds", "MB added to the cache"], "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
