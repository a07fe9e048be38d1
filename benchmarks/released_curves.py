"""Reproduce the authors' released ROC curves for DINOv2 ViT-B with this project's backbone and dataset code.

The curves come from the 2023 variant of the score, which docs/method.md describes.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import harness
from dataset_builder.common.progress import show_progress
from dataset_builder.images import decode_image
from harness.data.locate import open_dataset
from harness.data.split import decode_mask

THRESHOLDS = 1 - np.arange(21) / 20
AUC_TOLERANCE = 0.003


def compute_roc_curve(
    features: torch.Tensor, dot: list[int], mask: NDArray[np.bool_], stride: int
) -> NDArray[np.float64]:
    """Return one trial's true and false positive rates, with shape (2, thresholds)."""
    (row_count, col_count), (height, width) = features.shape[:2], mask.shape
    anchor_features = features[
        min(round(dot[1] / height * row_count), row_count - 1), min(round(dot[0] / width * col_count), col_count - 1)
    ]
    affinity = torch.cosine_similarity(features, anchor_features, dim=2).cpu().numpy()
    affinity = (affinity - affinity.min()) / np.ptp(affinity)
    pixel_affinity = affinity.repeat(stride, axis=0).repeat(stride, axis=1)[:height, :width]
    return np.array(
        [
            (class_affinity > THRESHOLDS[:, None]).mean(axis=1)
            for class_affinity in (pixel_affinity[mask], pixel_affinity[~mask])
        ]
    )


def compute_mean_curve_area(curves: Any) -> float:
    tpr, fpr = np.mean(curves, axis=0)
    return float(np.trapezoid(np.r_[tpr, 1], np.r_[fpr, 1]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("curves", type=Path, help="the authors' dinov2_vitb14_test_14_q.npy")
    parser.add_argument("--dataset")
    arguments = parser.parse_args()
    split = open_dataset(arguments.dataset).test
    released_curves = np.load(arguments.curves)[split.read_column("trial_id")]
    dots = split.read_column("peripheral_xy")
    computed_curves = []
    backbone = harness.load_backbone("facebook/dinov2-base", tap="query", dtype="float32")
    for image, image_bytes in zip(
        show_progress(split.images, "Images", unit="image"), split.iter_image_bytes(split.images), strict=True
    ):
        features = backbone.features(decode_image(image_bytes))
        for trial_index in range(image.trial_start, image.trial_stop):
            mask = decode_mask(split.get_object_masks(trial_index, "peripheral")[0] or b"")
            computed_curves.append(compute_roc_curve(features, dots[trial_index], mask, backbone.geometry.stride))
    trial_correlation = np.corrcoef(
        [[compute_mean_curve_area([curve]) for curve in curves] for curves in (computed_curves, released_curves)]
    )[0, 1]
    computed_auc, released_auc = compute_mean_curve_area(computed_curves), compute_mean_curve_area(released_curves)
    print(split.info.format_summary())
    print(
        f"AUC {computed_auc:.4f}, the authors' {released_auc:.4f}; "
        f"the trials' own AUCs correlate at {trial_correlation:.3f}"
    )
    if abs(computed_auc - released_auc) > AUC_TOLERANCE:
        raise SystemExit(f"The computed and the released AUC differ by more than {AUC_TOLERANCE}.")


if __name__ == "__main__":
    main()
