"""Time the README's main command from an empty cache, against a loopback mirror of the data servers. Requires Linux.

The first run is killed halfway through the download of the training images, and a second run resumes it. The test table
is the study's. All other data is synthetic, so the scores are meaningless.
"""

import argparse
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tabulate import tabulate

from benchmarks.support.measurement import CLI_COMMAND, describe_hardware, measure_seconds, use_empty_cache
from dataset_builder.common.paths import DATASET_NAME, get_cache_section
from dataset_builder.storage.manifest import MANIFEST_FILE, read_manifest
from dataset_builder.study.published_files import find_table
from tests.support import models
from tests.support.mirror import COCO, TABLES, write_mirror
from tests.support.servers import serve_files

FULL_MIRROR_SIZE = {"training_images": 8206, "annotated_images": 5000, "archive_bytes": 246_000_000}


@dataclass(frozen=True)
class Measurements:
    seconds: dict[str, float]  # by stage
    first_score_mb: float  # the download size that the test scores require
    refetched_files: set[str]  # completed by the first run, but requested again by the second
    peak_gb: float
    scores: dict[str, Any]
    row_counts: dict[str, int]  # by split, from `load_dataset`
    usable_row_count: int  # the usable rows in the mirror's training table
    disk_gb: dict[str, float]


def run_benchmark(temporary_directory: Path, test_table: Path, flags: list[str], **mirror_size: int) -> Measurements:
    """Run, kill and resume `two-dot evaluate`. `temporary_directory` must be empty, and be `TWO_DOT_CACHE`."""
    mirror = write_mirror(temporary_directory / "mirror", test_table, **mirror_size)
    model_directory = models.save_model("vit", temporary_directory / "tiny")
    output_directory = temporary_directory / "results"
    dataset_directory, download_directory = get_cache_section("datasets") / DATASET_NAME, get_cache_section("downloads")
    seconds: dict[str, float] = {}
    peak_gb_samples: list[float] = []

    with serve_files(mirror.files) as server:
        server.injected_responses.update(mirror.injected_responses)
        url_variables = {"TWO_DOT_TABLES_URL": server.url + TABLES, "TWO_DOT_COCO_URL": server.url + COCO}

        def run_evaluate_command(stages: Mapping[str, Callable[[], object]], *, should_kill: bool) -> bytes:
            """Run the command and return its standard output. A stage ends when its predicate in `stages` is true."""
            arguments = [
                *CLI_COMMAND,
                "evaluate",
                str(model_directory),
                "--json",
                "--out",
                str(output_directory),
                *flags,
            ]
            process = subprocess.Popen(
                arguments, env=os.environ | url_variables, cwd=temporary_directory, stdout=subprocess.PIPE
            )
            memory_monitor = threading.Thread(target=_record_peak_memory, args=(process, peak_gb_samples))
            memory_monitor.start()
            for stage, is_done in stages.items():
                start = time.perf_counter()
                while not is_done():
                    if process.poll() is not None and not is_done():
                        raise RuntimeError(f"two-dot exited with status {process.returncode} during stage {stage!r}.")
                    time.sleep(0.02)
                seconds[stage] = time.perf_counter() - start
            if should_kill:
                process.kill()
            stdout = process.communicate()[0]
            memory_monitor.join()
            return stdout

        def read_stored_scores() -> dict[str, Any]:
            return next(
                (json.loads(path.read_bytes())["scores"] for path in output_directory.glob("*/result.json")), {}
            )

        first_stages = {
            "start, download and build the test split": (dataset_directory / MANIFEST_FILE).exists,
            "score it and save": read_stored_scores,
            "download half of the training photographs": lambda: len(server.response_sizes) > len(mirror.files) * 0.55,
        }
        run_evaluate_command(first_stages, should_kill=True)
        first_score_bytes = sum(
            byte_count
            for path, byte_count in server.response_sizes
            if "train2017/" not in path and "train_data" not in path
        )
        completed_files = {
            path.name for path in download_directory.rglob("*") if path.is_file() and path.suffix != ".part"
        }
        completed_files.add("annotations_trainval2017.zip")
        server.requests.clear()
        second_stages = {
            "start again, and download the rest": dataset_directory.with_name(f".{DATASET_NAME}.building").exists,
            "build the training split": lambda: "train" in read_manifest(dataset_directory),
            "extract its features and train the readout": lambda: "grouping_accuracy" in read_stored_scores(),
        }
        scores = json.loads(run_evaluate_command(second_stages, should_kill=False))["scores"]
        refetched_files = completed_files & {Path(path).name for path, _ in server.requests}

    script = (
        "import datasets, json, sys; d = datasets.load_dataset(sys.argv[1], cache_dir=sys.argv[2]);"
        "assert d['train'][-1]['image'].size; print(json.dumps(d.num_rows))"
    )
    load_outputs: list[bytes] = []
    load_command = [sys.executable, "-c", script, str(dataset_directory), str(temporary_directory / "arrow")]
    seconds["`load_dataset`"] = measure_seconds(lambda: load_outputs.append(subprocess.check_output(load_command)))
    directories = {
        "downloads": download_directory,
        "the dataset": dataset_directory,
        "`load_dataset`'s own cache": temporary_directory / "arrow",
    }
    disk_gb = {
        name: sum(path.stat().st_size for path in directory.rglob("*")) / 1e9 for name, directory in directories.items()
    }
    row_counts = json.loads(load_outputs[0])
    return Measurements(
        seconds,
        first_score_bytes / 1e6,
        refetched_files,
        max(peak_gb_samples),
        scores,
        row_counts,
        mirror.usable_rows,
        disk_gb,
    )


def _record_peak_memory(process: subprocess.Popen[bytes], peak_gb_samples: list[float]) -> None:
    """Append the peak RSS (VmHWM) of `process`, without its children, to `peak_gb_samples` until it exits."""
    with Path(f"/proc/{process.pid}/status").open() as status_file:
        while process.poll() is None:
            try:
                status_file.seek(0)
                peak_gb_samples += [int(line.split()[1]) * 1024e-9 for line in status_file if line.startswith("VmHWM")]
            except ProcessLookupError:
                return
            time.sleep(0.1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", type=Path, help="the directory with the study's tables (default: download them)")
    test_table = find_table("test", parser.parse_args().tables)
    with use_empty_cache() as temporary_directory:
        measurements = run_benchmark(temporary_directory, test_table, [], **FULL_MIRROR_SIZE)
    rows = [(stage, f"{seconds:.0f} s") for stage, seconds in measurements.seconds.items()]
    rows += [("downloaded for the first score", f"{measurements.first_score_mb:.0f} MB")]
    rows += [("finished files fetched again", str(len(measurements.refetched_files)))]
    rows += [("peak memory of `two-dot evaluate`", f"{measurements.peak_gb:.1f} GB")]
    rows += [(f"disk: {name}", f"{gigabytes:.1f} GB") for name, gigabytes in measurements.disk_gb.items()]
    print(tabulate(rows, ("stage or measure", "measured"), "github"))
    print(f"\nRows: {measurements.row_counts}. Scores: {', '.join(measurements.scores)}.\n{describe_hardware()}")


if __name__ == "__main__":
    main()
