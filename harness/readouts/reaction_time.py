"""Predict each trial's mean reaction time from the two dots' features, by nested cross-validation."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from dataset_builder.common.progress import show_progress
from harness.runtime.kernels import apply_linear
from harness.runtime.threads import run_in_thread_pool

from .ensemble import EarlyStopping, MlpEnsemble, compute_mean_and_sd, enable_training, normalize_masks
from .folds import Folds, add_validation_split, create_outer_folds
from .hyperparameters import RtHyperparameters

CPU_CHUNK_SIZE = 20  # members per job: enough for efficient matrix products, and few enough to fit in the CPU cache


def create_rt_folds(groups: NDArray[np.intp], fold_count: int, repeat_count: int, rng: np.random.Generator) -> Folds:
    return add_validation_split(groups, create_outer_folds(groups, fold_count, repeat_count, rng), rng)


def predict_rt(
    dot_pairs: NDArray[np.float32],
    rt_ms: NDArray[np.float64],
    folds: Folds,
    rng: np.random.Generator,
    device: torch.device,
    hyperparameters: RtHyperparameters = RtHyperparameters(),
) -> NDArray[np.float64]:
    """Return each trial's predicted reaction time, averaged over the members that hold the trial out.

    `dot_pairs` has shape (trials, 2, channels). `rt_ms` is NaN for a trial without responses.
    """
    training_masks, validation_masks = folds.training & ~np.isnan(rt_ms), folds.validation & ~np.isnan(rt_ms)
    member_rts = np.broadcast_to(np.nan_to_num(rt_ms), training_masks.shape)
    rt_mean = member_rts.mean(axis=1, where=training_masks, keepdims=True)
    rt_sd = np.maximum(member_rts.std(axis=1, where=training_masks, keepdims=True), 1e-9)
    with enable_training(device):
        inputs = torch.from_numpy(dot_pairs).to(device)
        targets = torch.from_numpy(((member_rts - rt_mean) / rt_sd).astype(np.float32)).to(device)
        mean, sd = compute_mean_and_sd(inputs.flatten(1), training_masks)
        member_tensors = (
            mean,
            sd,
            targets,
            normalize_masks(training_masks, device),
            normalize_masks(validation_masks, device),
        )
        chunks = list(
            zip(*(tensor.split(CPU_CHUNK_SIZE if inputs.is_cpu else 100) for tensor in member_tensors), strict=True)
        )
        dot_features = deduplicate_dot_features(inputs)

        def iter_jobs() -> Iterator[Callable[[], EarlyStopping]]:
            for (mean, sd, *targets_and_weights), penalty in itertools.product(chunks, hyperparameters.penalties):
                with enable_training(device):  # grad mode is thread-local, and a worker thread may run this generator
                    ensemble = MlpEnsemble(mean, sd, hyperparameters.hidden_size, rng, hyperparameters.output_scale)
                yield partial(_train_ensemble, ensemble, dot_features, targets_and_weights, hyperparameters, penalty)

        job_count = len(chunks) * len(hyperparameters.penalties)
        chunk_results: list[EarlyStopping] = []
        job_results = run_in_thread_pool(iter_jobs(), job_count if inputs.is_cpu else 1)
        for job_index, result in enumerate(show_progress(job_results, "RT readout", unit="group", total=job_count)):
            if job_index % len(hyperparameters.penalties):
                chunk_results[-1].update_best(result.loss, result.predictions)
            else:
                chunk_results.append(result)
    predictions = torch.cat([result.predictions for result in chunk_results]).cpu().numpy() * rt_sd + rt_mean
    return (predictions * folds.held_out).sum(axis=0) / folds.held_out.sum(axis=0)


def deduplicate_dot_features(dot_pairs: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """For the center and the peripheral dot, return the unique feature rows and each trial's index into them."""
    if not dot_pairs.is_cpu:  # a GPU sums the gradients of a shared row in nondeterministic order
        return [(features, torch.arange(len(features), device=features.device)) for features in dot_pairs.unbind(1)]
    return [features.unique(dim=0, return_inverse=True) for features in dot_pairs.unbind(1)]


class _HiddenLayer:
    """The ensemble's hidden layer without its bias. It dominates the run time, so its backward pass is handwritten.

    A feature row that several trials share is multiplied once. To center the inputs, each member's mean is prepended
    as an extra row, and its product is subtracted from that member's other products.
    """

    def __init__(self, ensemble: MlpEnsemble, dot_features: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
        self.weights = [weight.contiguous() for weight in ensemble.hidden_weight.detach().chunk(2, dim=2)]
        self._scales, self._row_indices = ensemble.scale.chunk(2, dim=2), [indices for _, indices in dot_features]
        self._inputs = [
            torch.cat([mean, features])
            for mean, (features, _) in zip(ensemble.mean.chunk(2, dim=1), dot_features, strict=True)
        ]
        self._transposed_inputs = [inputs.T.contiguous() for inputs in self._inputs]

    def __call__(self) -> torch.Tensor:
        """Return the preactivations, with shape (trials, members, hidden_size)."""
        dot_outputs = []
        for weight, scale, inputs, row_indices in zip(
            self.weights, self._scales, self._inputs, self._row_indices, strict=True
        ):
            products = apply_linear(inputs, (weight * scale).flatten(0, 1)).unflatten(1, weight.shape[:2])
            dot_outputs.append(products[len(weight) :].sub_(products.diagonal().T).index_select(0, row_indices))
        return dot_outputs[0].add_(dot_outputs[1])

    def set_weight_gradients(self, output_gradient: torch.Tensor) -> None:
        mean_row_gradient = -output_gradient.sum(dim=0).T
        for weight, scale, transposed_inputs, row_indices in zip(
            self.weights, self._scales, self._transposed_inputs, self._row_indices, strict=True
        ):
            row_gradients = output_gradient.new_zeros(transposed_inputs.shape[1], *weight.shape[:2])
            row_gradients.diagonal().copy_(mean_row_gradient)
            row_gradients[len(weight) :].index_add_(0, row_indices, output_gradient)
            weight.grad = (
                apply_linear(row_gradients.flatten(1).T.contiguous(), transposed_inputs).view_as(weight).mul_(scale)
            )


def _train_ensemble(
    ensemble: MlpEnsemble,
    dot_features: list[tuple[torch.Tensor, torch.Tensor]],
    targets_and_weights: list[torch.Tensor],
    hyperparameters: RtHyperparameters,
    penalty: float,
) -> EarlyStopping:
    targets, training_weights, validation_weights = targets_and_weights
    hidden_layer = _HiddenLayer(ensemble, dot_features)
    parameter_groups: list[dict[str, Any]] = [
        {"params": [*hidden_layer.weights, ensemble.output_weight], "weight_decay": penalty},
        {"params": [ensemble.hidden_bias, ensemble.output_bias]},
    ]
    optimizer = torch.optim.Adam(parameter_groups, hyperparameters.learning_rate, fused=True)
    early_stopping = EarlyStopping(len(targets), targets.shape[1], targets.device)
    for step in range(hyperparameters.step_count + 1):
        preactivations = hidden_layer().requires_grad_()
        outputs = ensemble.apply_output_layer(preactivations + ensemble.hidden_bias)
        squared_errors = (outputs - targets).square()
        if step:
            early_stopping.update_best((squared_errors.detach() * validation_weights).sum(dim=1), outputs.detach())
        if step < hyperparameters.step_count:
            optimizer.zero_grad()
            ((squared_errors * training_weights).sum() / 2).backward()
            assert preactivations.grad is not None
            hidden_layer.set_weight_gradients(preactivations.grad)
            optimizer.step()
    return early_stopping
