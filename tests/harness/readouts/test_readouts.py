import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import spearmanr
from sklearn.neural_network import MLPRegressor
from sklearn.preprocessing import StandardScaler

from harness.readouts.accuracy import predict_same
from harness.readouts.distance import predict_same_cv
from harness.readouts.ensemble import MlpEnsemble, compute_mean_and_sd
from harness.readouts.folds import create_outer_folds
from harness.readouts.hyperparameters import AccuracyHyperparameters, RtHyperparameters
from harness.readouts.reaction_time import _train_ensemble, create_rt_folds, deduplicate_dot_features, predict_rt
from harness.runtime.kernels import apply_linear

CPU = torch.device("cpu")
SMALL_HYPERPARAMETERS = AccuracyHyperparameters(hidden_size=64, batch_size=128)


def simulate_trials(image_count=150, channel_count=16, seed=0):
    """Simulate 4 trials per image. "Same" dots have similar features, and the RT depends on the peripheral dot."""
    rng = np.random.default_rng(seed)
    groups, labels = np.arange(image_count).repeat(4), np.tile([1, 0], 2 * image_count)
    center = rng.normal(size=(image_count, channel_count))[groups]
    peripheral = np.where(labels[:, None], center, rng.normal(size=center.shape)) + 0.2 * rng.normal(size=center.shape)
    rt_ms = 900 + 80 * peripheral[:, 0] + rng.normal(0, 20, len(groups))
    return (5 + 3 * np.stack([center, peripheral], axis=1)).astype(np.float32), labels, rt_ms, groups


def run_rt_readout(dot_pairs, rt_ms, groups, repeat_count=2):
    rng = np.random.default_rng(0)
    folds = create_rt_folds(groups, 5, repeat_count, rng)
    return predict_rt(dot_pairs, rt_ms, folds, rng, CPU), folds.held_out


def run_distance_readout(dot_pairs, labels, groups):
    rng = np.random.default_rng(0)
    held_out = create_outer_folds(groups, 5, 1, rng)
    return (predict_same_cv(dot_pairs, labels, held_out, rng, CPU) * held_out).sum(axis=0), held_out


@given(st.integers(0, 1000), st.integers(2, 10), st.integers(20, 60))
def test_folds_never_split_an_image_and_hold_it_out_once_per_repeat(seed, fold_count, image_count):
    groups = np.arange(image_count).repeat(np.random.default_rng(seed).integers(1, 5, image_count))
    folds = create_rt_folds(groups, fold_count, 3, np.random.default_rng(seed))
    subset_masks = np.stack([folds.training, folds.validation, folds.held_out])
    assert (subset_masks.sum(axis=0) == 1).all() and subset_masks.any(axis=2).all()
    assert (subset_masks == subset_masks[:, :, np.searchsorted(groups, groups)]).all()
    assert (folds.held_out.reshape(3, fold_count, -1).sum(axis=1) == 1).all()


def test_held_out_images_do_not_leak_into_training_scaling_or_early_stopping():
    """Corrupt a fold's targets, and the features of all but one image. That image's predictions must not change."""
    dot_pairs, labels, rt_ms, groups = simulate_trials()
    for predict, targets in (
        (lambda *args: run_rt_readout(*args, repeat_count=1), rt_ms),
        (run_distance_readout, labels),
    ):
        original_predictions, held_out = predict(dot_pairs, targets, groups)
        for fold_mask in held_out[:2]:
            is_unmodified_image = groups == groups[fold_mask][0]
            corrupted_pairs = np.where(
                (fold_mask & ~is_unmodified_image)[:, None, None], 40 * dot_pairs[::-1], dot_pairs
            )
            new_predictions, _ = predict(corrupted_pairs, np.where(fold_mask, 1 - targets, targets), groups)
            assert np.array_equal(new_predictions[is_unmodified_image], original_predictions[is_unmodified_image])
            assert not np.array_equal(new_predictions[~fold_mask], original_predictions[~fold_mask])


def test_accuracy_readout_does_not_fit_on_test_trials():
    dot_pairs, labels, _, groups = simulate_trials(40)
    test_dot_pairs = simulate_trials(10, seed=1)[0]
    original_predictions, new_predictions = (
        predict_same(dot_pairs, labels, groups, test_inputs, np.random.default_rng(0), CPU, SMALL_HYPERPARAMETERS)
        for test_inputs in (test_dot_pairs, np.concatenate([test_dot_pairs[:4], 40 * test_dot_pairs[4:]]))
    )
    assert np.array_equal(original_predictions[:4], new_predictions[:4])


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_true_targets_are_learned_and_shuffled_targets_score_at_chance(is_shuffled):
    dot_pairs, labels, rt_ms, groups = simulate_trials(300)
    test_dot_pairs, test_labels, _, _ = simulate_trials(300, seed=1)
    if is_shuffled:
        rng = np.random.default_rng(1)
        labels, rt_ms, test_labels = rng.permutation(labels), rng.permutation(rt_ms), rng.permutation(test_labels)
    correlation = spearmanr(run_rt_readout(dot_pairs, rt_ms, groups)[0], rt_ms).statistic
    cv_accuracy = ((run_distance_readout(dot_pairs, labels, groups)[0] > 0.5) == labels).mean()
    p_same = predict_same(
        dot_pairs, labels, groups, test_dot_pairs, np.random.default_rng(0), CPU, SMALL_HYPERPARAMETERS
    )
    accuracy = ((p_same > 0.5) == test_labels).mean()
    if is_shuffled:
        assert abs(correlation) < 0.1 and abs(cv_accuracy - 0.5) < 0.05 and abs(accuracy - 0.5) < 0.05
    else:
        assert correlation > 0.8 and cv_accuracy > 0.95 and accuracy > 0.85


def test_trial_without_responses_is_predicted_but_excluded_from_training():
    dot_pairs, _, rt_ms, groups = simulate_trials()
    predictions, _ = run_rt_readout(dot_pairs, np.where(np.arange(len(rt_ms)) % 7, rt_ms, np.nan), groups)
    assert np.isfinite(predictions).all() and abs(predictions.mean() - rt_ms.mean()) < 15


def test_batched_members_match_sklearn_mlps_with_the_same_initialization():
    dot_pairs, _, rt_ms, groups = simulate_trials(50)
    dot_pairs[:, 0] = dot_pairs[np.searchsorted(groups, groups), 0]  # an image's trials share their center dot
    inputs, targets = dot_pairs.reshape(len(dot_pairs), -1), ((rt_ms - rt_ms.mean()) / rt_ms.std()).astype(np.float32)
    training_masks = create_rt_folds(groups, 3, 1, np.random.default_rng(0)).training
    hyperparameters = RtHyperparameters(step_count=10)
    ensemble = MlpEnsemble(
        *compute_mean_and_sd(torch.tensor(inputs), training_masks),
        hyperparameters.hidden_size,
        np.random.default_rng(0),
    )
    initial = [parameter.detach().numpy().astype(float) for parameter in ensemble.parameters]
    weights = torch.tensor(training_masks / training_masks.sum(axis=1, keepdims=True)).float()
    dot_features = deduplicate_dot_features(torch.tensor(dot_pairs))
    targets_and_weights = [torch.tensor(targets).expand(3, -1), weights, weights]
    assert [len(features) for features, _ in dot_features] == [50, len(dot_pairs)]
    # The validation loss equals the training loss, which decreases, so early stopping selects the last step.
    predictions = _train_ensemble(ensemble, dot_features, targets_and_weights, hyperparameters, penalty=0.2).predictions

    for member_index, training_mask in enumerate(training_masks):
        hidden_weight, hidden_bias, output_weight, output_bias = (parameter[member_index] for parameter in initial)

        class PreinitializedRegressor(MLPRegressor):
            def _init_coef(
                self, fan_in, fan_out, dtype, initial=(hidden_weight, hidden_bias, output_weight, output_bias)
            ):
                return (
                    (initial[0].T.copy(), initial[1].copy())
                    if fan_out > 1
                    else (initial[2][:, None].copy(), np.r_[initial[3]])
                )

        scaled = StandardScaler().fit(inputs[training_mask]).transform(inputs).astype(float)
        training_count = int(training_mask.sum())
        model = PreinitializedRegressor(
            hidden_layer_sizes=hyperparameters.hidden_size,
            alpha=0.2 * training_count,
            batch_size=training_count,
            learning_rate_init=hyperparameters.learning_rate,
        )
        for _ in range(hyperparameters.step_count):
            model.partial_fit(scaled[training_mask], targets[training_mask])
        np.testing.assert_allclose(predictions[member_index], model.predict(scaled), atol=2e-3)


def test_apply_linear_matches_matrix_product():
    inputs, weight, bias = torch.randn(2, 700, 64), torch.randn(48, 64), torch.randn(48)
    torch.testing.assert_close(apply_linear(inputs, weight, bias), inputs @ weight.T + bias, atol=1e-4, rtol=1e-4)
