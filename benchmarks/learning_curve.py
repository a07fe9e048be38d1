"""Print grouping accuracy by training image count, and the accuracy that the study reports."""

import argparse

import numpy as np
from tabulate import tabulate

from harness.data.locate import open_dataset
from harness.data.study_models import STUDY_MODELS
from harness.readouts.accuracy import predict_same
from harness.scores.bootstrap import estimate_accuracy
from harness.scores.grouping_accuracy import SCORE
from harness.scores.score import create_readout_rng
from harness.sources.backbone import open_backbone
from harness.sources.reducers import DOT_FEATURES
from harness.stored_strings import RandomStream


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["facebook/dinov2-base", "facebook/vit-mae-base"])
    parser.add_argument("--dataset")
    arguments = parser.parse_args()
    dataset = open_dataset(arguments.dataset)
    if (training_split := dataset.fetch_training_split()) is None:
        raise SystemExit(f"--dataset must have a training split, but {dataset.location} has none.")
    total_image_count = len(training_split.images)
    image_counts = [round(total_image_count / divisor) for divisor in (8, 4, 2, 1)]
    # Each trial's image has a random rank, and a subset is the lowest ranks, so the subsets are nested.
    image_ranks = np.random.default_rng(0).permutation(total_image_count)[training_split.image_indices]
    study_accuracies, rows = {model.repo: SCORE.format_value(model.published[SCORE.name]) for model in STUDY_MODELS}, []
    for name in arguments.models:
        source = open_backbone(name, {})
        test_pairs = source.extract_features(dataset.test, [DOT_FEATURES]).get_dot_pairs()
        training_pairs = source.extract_features(training_split, [DOT_FEATURES]).get_dot_pairs()
        row = [source.name]
        for is_in_subset in (image_ranks < image_count for image_count in image_counts):
            training_arguments = (
                training_pairs[is_in_subset],
                training_split.labels[is_in_subset],
                training_split.image_indices[is_in_subset],
            )
            same_probabilities = predict_same(
                *training_arguments,
                test_pairs,
                create_readout_rng(0, RandomStream.ACCURACY),
                source.device_config.device,
            )
            row.append(SCORE.format_value(estimate_accuracy(dataset.test, same_probabilities)))
        rows.append([*row, study_accuracies.get(source.name, "")])
    print(
        tabulate(rows, ["model", *(f"{image_count} images" for image_count in image_counts), "the study's"], "github")
    )
    print(
        f"\nTrained on subsets of {training_split.info.format_summary()}.\n"
        f"Tested on {dataset.test.info.format_summary()}."
    )


if __name__ == "__main__":
    main()
