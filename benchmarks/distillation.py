"""Run both distillation recipes at several loss weights, with their controls. Completed runs in --out are reused."""

import argparse
from pathlib import Path
from typing import Any

import datasets
import numpy as np
from numpy.typing import NDArray
from tabulate import tabulate

import harness
from harness.backbones.checkpoints.discovery import find_checkpoint
from harness.data.locate import open_dataset
from harness.data.split import Dataset
from harness.distillation.config import DistillationConfig
from harness.distillation.student import load_student, predict_classes
from harness.runtime.device_config import resolve_device_config
from harness.scores.bootstrap import Estimate, compute_replicate_means, draw_image_counts
from harness.scores.catalog import get_score

STUDENT, TEACHER, SEEDS = "google/vit-base-patch16-224", "facebook/dinov2-small", range(5)
OPTIONS_BY_RUN: dict[str, dict[str, Any]] = {
    "gram-low": {"weight": 0.5},
    "gram": {},
    "gram-high": {"weight": 12.5},
    "class-token": {"objective": "class-token"},
    "classification": {"objective": "classification"},
    "study-gram": {"recipe": "study"},
    "study-gram-high": {"recipe": "study", "weight": 100},
    "study-class-token": {"recipe": "study", "objective": "class-token"},
    "study-classification": {"recipe": "study", "objective": "classification"},
}
SCORE_NAMES = ["object_centricity", "grouping_accuracy_cv"]


def evaluate_over_seeds(model: str | Path, dataset: Dataset, output_directory: Path) -> dict[str, Estimate]:
    results = [
        harness.evaluate(model, dataset=dataset, scores=SCORE_NAMES, seed=seed, out=output_directory) for seed in SEEDS
    ]
    return {name: Estimate.compute_mean([result.scores[name] for result in results]) for name in SCORE_NAMES}


def predict_test_classes(model: str | Path, dataset: Dataset) -> NDArray[np.int64]:
    """Return the classification head's prediction for each test image. No run is trained on these images."""
    image_dataset = datasets.Dataset.from_list(
        [{"image": {"bytes": image_bytes}} for image_bytes in dataset.test.iter_image_bytes(dataset.test.images)]
    )
    return predict_classes(
        load_student(find_checkpoint(model), [], resolve_device_config(None, "float32"), False),
        image_dataset,
        DistillationConfig.size,
    )


def format_differences(estimates: dict[str, Estimate], control_estimates: dict[str, Estimate]) -> list[str]:
    return [
        get_score(name).format_value(estimates[name].compute_difference(control_estimates[name]), signed=True)
        for name in SCORE_NAMES
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photographs", help="a directory of training images")
    parser.add_argument("--dataset", help="the benchmark, or the output of benchmarks.pool for choosing a recipe")
    parser.add_argument("--runs", nargs="+", choices=OPTIONS_BY_RUN, default=list(OPTIONS_BY_RUN))
    parser.add_argument("--epochs", type=float)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--out", type=Path, default="distilled")
    arguments = parser.parse_args()
    dataset, results_directory = open_dataset(arguments.dataset), arguments.out / "results"
    student_estimates = evaluate_over_seeds(STUDENT, dataset, results_directory)
    student_classes = predict_test_classes(STUDENT, dataset)
    estimates_by_run = {}
    rows = []
    for run_name in arguments.runs:
        if not (arguments.out / run_name / "model.safetensors").exists():
            options = OPTIONS_BY_RUN[run_name] | {"data": arguments.photographs, "dataset": arguments.dataset}
            options |= {"epochs": arguments.epochs, "dtype": arguments.dtype}
            print(
                harness.distill(
                    STUDENT, teacher=TEACHER, out=arguments.out / run_name, evaluate=True, resume=True, **options
                )
            )
        estimates_by_run[run_name] = evaluate_over_seeds(arguments.out / run_name, dataset, results_directory)
        is_same_class = predict_test_classes(arguments.out / run_name, dataset) == student_classes
        agreement = Estimate.from_replicates(
            compute_replicate_means(is_same_class, draw_image_counts(len(is_same_class)))
        )
        agreement_text = get_score("grouping_accuracy").format_value(agreement)
        rows.append([run_name, *format_differences(estimates_by_run[run_name], student_estimates), agreement_text])
    rows += [
        [f"gram minus {run_name}", *format_differences(estimates_by_run["gram"], estimates_by_run[run_name])]
        for run_name in ("class-token", "classification", "study-gram")
        if {"gram", run_name} <= estimates_by_run.keys()
    ]
    titles = [get_score(name).title for name in SCORE_NAMES]
    print(tabulate(rows, ["run", *titles, "agreement"], "github"))


if __name__ == "__main__":
    main()
