import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.support.study_method import compute_trial_spread
from harness.readouts.spread import count_spread_steps, find_min_cosine, iter_segments


def create_smooth_features(seed, height=9, width=13):
    """Return a spatially smooth, L2-normalized feature map."""
    rng = np.random.default_rng(seed)
    upsampled = torch.nn.functional.interpolate(
        torch.from_numpy(rng.normal(size=(1, 6, 3, 4))), (height, width), mode="bilinear"
    )
    return torch.nn.functional.normalize(
        upsampled[0].permute(1, 2, 0) + 0.3 * torch.from_numpy(rng.normal(size=(height, width, 6))), dim=2
    )


@given(st.integers(0, 10_000))
def test_step_counts_match_full_affinity_matrix_implementation(seed):
    unit_features, cell_pairs = create_smooth_features(seed), np.random.default_rng(seed).integers(0, 9 * 13, (6, 2))
    cell_pairs[:3, 0] = cell_pairs[0, 0]
    assert count_spread_steps(unit_features, cell_pairs).tolist() == [
        compute_trial_spread(unit_features, *pair) for pair in cell_pairs
    ]


@given(st.integers(0, 10_000), st.sampled_from([0, 0.02, 0.1, 3]), st.sampled_from([0, 1, 30]))
def test_min_cosine_is_exact_for_any_amount_of_pruning(seed, noise_sd, offset):
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(600, 6)) @ rng.normal(size=(6, 160)) + noise_sd * rng.normal(size=(600, 160)) + offset
    features[rng.integers(600)] *= seed % 2  # even seeds give one cell a zero vector
    features = torch.nn.functional.normalize(torch.from_numpy(features).float(), dim=1)
    assert find_min_cosine(features) == pytest.approx(float((features @ features.T).min()), abs=1e-6)


def test_segment_grows_only_through_4_connected_cells():
    unit_features = torch.tensor([1.0, 0]).repeat(5, 5, 1)
    unit_features[range(5), range(5)] *= -1  # a diagonal barrier; its two sides are 8-connected but not 4-connected
    assert count_spread_steps(unit_features, np.array([[5, 20], [5, 1]])).tolist() == [0, 21]
    assert all(segment.sum() == 10 for segment in iter_segments(unit_features, 5, -1.0))
