"""Compare the scores and speed of reduced precision with float32, and print the scores' std over five seeds."""

import argparse
from typing import Any

import numpy as np
from tabulate import tabulate

import harness
from benchmarks.support.measurement import describe_hardware, measure_seconds
from dataset_builder.images import decode_image
from harness.backbones.backbone import Batch
from harness.data.locate import open_dataset

MODELS = ["facebook/dinov2-small", "google/vit-base-patch16-224", "facebook/vit-mae-base"]
SCORE_NAMES = ("object_centricity", "rt_alignment_trialwise", "grouping_accuracy_cv")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--dataset")
    parser.add_argument("--dtypes", nargs="*", default=["bfloat16", "int8"])
    parser.add_argument("--out", default="results/precision")
    arguments = parser.parse_args()
    dataset, rows = open_dataset(arguments.dataset), []
    images = [decode_image(image_bytes) for image_bytes in dataset.test.iter_image_bytes(dataset.test.images[:3])]

    def compute_scores(model: Any, **options: Any) -> Any:
        result = harness.evaluate(model, dataset=dataset, quick=True, out=arguments.out, **options)
        return np.array([result.scores[name].value for name in SCORE_NAMES])

    def measure_forward_passes(name: str, dtype: str) -> float:
        backbone = harness.load_backbone(name, dtype=dtype)
        batches = [Batch.from_images([image], backbone.geometry) for image in images]
        with backbone.use_inference_state():
            return measure_seconds(
                lambda: [
                    backbone.compute_feature_maps(batch, [backbone.site])[backbone.site].cpu() for batch in batches
                ],
                3,
            )

    for name in arguments.models:
        scores_by_seed = np.array([compute_scores(name, dtype="float32", seed=seed) for seed in range(5)])
        seed_stds = scores_by_seed.std(axis=0, ddof=1)
        rows.append(
            [
                name,
                "float32, five seeds",
                "",
                *(f"{mean:.4f} ± {std:.4f}" for mean, std in zip(scores_by_seed.mean(0), seed_stds, strict=True)),
                "",
            ]
        )
        float32_seconds = measure_forward_passes(name, "float32") if arguments.dtypes else 0
        for dtype in arguments.dtypes:
            differences = compute_scores(name, dtype=dtype) - scores_by_seed[0]
            is_within_tolerance = abs(differences[0]) <= 0.005 and (abs(differences[1:]) <= 2 * seed_stds[1:]).all()
            rows.append(
                [
                    name,
                    dtype,
                    f"{float32_seconds / measure_forward_passes(name, dtype):.2f}×",
                    *(f"{difference:+.4f}" for difference in differences),
                    "yes" if is_within_tolerance else "no",
                ]
            )
    header = ("model", "precision", "speed", *SCORE_NAMES, "holds")
    print(f"{tabulate(rows, header, 'github', disable_numparse=True)}\n\n{describe_hardware()}")


if __name__ == "__main__":
    main()
