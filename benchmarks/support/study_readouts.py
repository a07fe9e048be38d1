"""The study's readouts as its supplement describes them, in plain torch. They are the reference for the faster ones.

The supplement does not give the size of the learning-rate drop or the early-stopping patience, so those are assumed.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.nn import functional as F

from dataset_builder.common.progress import show_progress
from harness.readouts.folds import add_validation_split, create_outer_folds

LEARNING_RATE_DROP = 0.1  # applied after half of the epochs
PATIENCE = 10  # epochs
FOLD_COUNT = MEMBER_COUNT = 10


@dataclass(frozen=True)
class Schedule:
    learning_rate: float
    epoch_count: int
    batch_size: int  # the study sums the gradients of this many trials


ACCURACY_SCHEDULE, RT_SCHEDULE = Schedule(5e-4, 30, 32), Schedule(1e-5, 80, 8)


def create_network(channel_count: int, output_count: int, rng: np.random.Generator) -> nn.Sequential:
    torch.manual_seed(int(rng.integers(2**62)))
    return nn.Sequential(
        nn.Linear(2 * channel_count, channel_count),
        nn.ReLU(),
        nn.Linear(channel_count, channel_count),
        nn.ReLU(),
        nn.Linear(channel_count, output_count),
    )


def iter_training_epochs(
    network: nn.Sequential,
    inputs: torch.Tensor,
    targets: torch.Tensor,
    compute_loss: Callable[..., torch.Tensor],
    schedule: Schedule,
    rng: np.random.Generator,
) -> Iterator[int]:
    """Train `network` in place, and yield the index of each completed epoch."""
    optimizer = torch.optim.Adam(network.parameters(), schedule.learning_rate, fused=True)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, schedule.epoch_count // 2, LEARNING_RATE_DROP)
    for epoch_index in range(schedule.epoch_count):
        for indices in torch.from_numpy(rng.permutation(len(inputs))).split(schedule.batch_size):
            optimizer.zero_grad()
            compute_loss(network(inputs[indices]), targets[indices], reduction="sum").backward()
            optimizer.step()
        scheduler.step()
        yield epoch_index


def predict_same(
    dot_pairs: NDArray[np.float32],
    labels: NDArray[np.int64],
    test_dot_pairs: NDArray[np.float32],
    rng: np.random.Generator,
    schedule: Schedule = ACCURACY_SCHEDULE,
) -> NDArray[np.float64]:
    network = create_network(dot_pairs.shape[2], 2, rng)
    inputs, test_inputs = (torch.from_numpy(array).flatten(1) for array in (dot_pairs, test_dot_pairs))
    list(iter_training_epochs(network, inputs, torch.from_numpy(labels), F.cross_entropy, schedule, rng))
    return network(test_inputs).detach().softmax(dim=1)[:, 1].double().numpy()


def predict_rt(
    dot_pairs: NDArray[np.float32], rt_ms: NDArray[np.float64], rng: np.random.Generator
) -> NDArray[np.float64]:
    """Return each trial's prediction, averaged over the `MEMBER_COUNT` networks of the fold that holds it out."""
    inputs, trial_indices, predictions = (
        torch.from_numpy(dot_pairs).flatten(1),
        np.arange(len(rt_ms)),
        np.zeros(len(rt_ms)),
    )
    held_out_masks = np.tile(create_outer_folds(trial_indices, FOLD_COUNT, 1, rng), (MEMBER_COUNT, 1))
    folds = add_validation_split(trial_indices, held_out_masks, rng)
    for index in show_progress(range(len(held_out_masks)), "The study's RT readout", unit="network"):
        training, validation, held_out = folds.training[index], folds.validation[index], folds.held_out[index]
        mean, sd = rt_ms[training].mean(), rt_ms[training].std()
        targets = torch.from_numpy((rt_ms[:, None] - mean) / sd).float()
        network, best_loss, best_epoch = create_network(dot_pairs.shape[2], 1, rng), np.inf, 0
        for epoch in iter_training_epochs(
            network, inputs[training], targets[training], F.smooth_l1_loss, RT_SCHEDULE, rng
        ):
            with torch.no_grad():
                if (loss := F.smooth_l1_loss(network(inputs[validation]), targets[validation]).item()) < best_loss:
                    best_loss, best_epoch, best_outputs = loss, epoch, network(inputs[held_out])[:, 0].numpy()
            if epoch - best_epoch >= PATIENCE:
                break
        predictions[held_out] += (best_outputs * sd + mean) / MEMBER_COUNT
    return predictions
