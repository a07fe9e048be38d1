"""The distance readout: classify a trial by the distance between its two dots' features in a learned projection."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional as F

from harness.runtime.kernels import apply_linear

from .ensemble import (
    apply_dropout,
    compute_mean_and_sd,
    create_generator,
    create_normal_parameter,
    enable_training,
    normalize_masks,
)
from .folds import Masks
from .hyperparameters import DistanceHyperparameters


def predict_same_cv(
    dot_pairs: NDArray[np.float32],
    labels: NDArray[np.int64],
    held_out: Masks,
    rng: np.random.Generator,
    device: torch.device,
    hyperparameters: DistanceHyperparameters = DistanceHyperparameters(),
) -> NDArray[np.float64]:
    """Return the probability of "same" as (folds, trials), from a readout for each row of `held_out`."""
    with enable_training(device):
        features = torch.from_numpy(dot_pairs).to(device)
        fold_count, channel_count = len(held_out), features.shape[2]
        _, sd = compute_mean_and_sd(features.flatten(0, 1), np.repeat(~held_out, 2, axis=1))
        differences = features[:, 0] - features[:, 1]
        targets = torch.from_numpy(labels.astype(np.float32)).to(device).expand(fold_count, -1)
        training_weights = normalize_masks(~held_out, device)
        projection = create_normal_parameter(
            (fold_count, hyperparameters.rank, channel_count),
            hyperparameters.initial_scale / channel_count**0.5,
            rng,
            device,
        )
        radius = torch.ones(fold_count, 1, device=device, dtype=torch.float32, requires_grad=True)

        def compute_logits(inputs: torch.Tensor) -> torch.Tensor:
            projected = apply_linear(inputs, (projection / sd[:, None]).flatten(0, 1)).unflatten(1, (fold_count, -1))
            return 4 * radius - projected.norm(dim=2).T

        optimizer = torch.optim.Adam([projection, radius], hyperparameters.learning_rate, fused=True)
        generator = create_generator(rng, device)
        for _ in range(hyperparameters.step_count):
            logits = compute_logits(apply_dropout(differences, hyperparameters.dropout, generator))
            loss = F.binary_cross_entropy_with_logits(logits, targets, training_weights, reduction="sum")
            optimizer.zero_grad()
            (loss + hyperparameters.penalty * projection.square().sum()).backward()
            optimizer.step()
        probabilities = compute_logits(differences).detach().sigmoid().cpu().numpy()
    return probabilities.astype(np.float64)
