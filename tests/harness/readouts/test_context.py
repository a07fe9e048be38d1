import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.linear_model import LogisticRegression

from harness.data.grid import InputGeometry
from harness.data.split import ImageRecord
from harness.readouts.context import compute_neighborhood_features, compute_trial_features, gate_segment_features
from harness.readouts.folds import create_outer_folds
from harness.readouts.segments import compute_segment_features
from harness.sources.reducers import FeatureMap


def test_geometry_is_gated_by_sklearns_held_out_probability():
    rng, labels = np.random.default_rng(0), np.tile([1, 0], 120)
    trial_features, segment_features = (rng.normal(0.5 * labels[:, None], size=(240, count)) for count in (3, 4))
    held_out = create_outer_folds(np.arange(60).repeat(4), 5, 1, rng)
    inputs, p_same = np.c_[stats.zscore(np.c_[trial_features, segment_features]), np.ones(240)], np.zeros((240, 1))
    for mask in held_out:
        logistic = LogisticRegression(C=1 / 3, fit_intercept=False, tol=1e-9).fit(inputs[~mask], labels[~mask])
        p_same[mask] = logistic.predict_proba(inputs[mask])[:, 1:]
    geometry = stats.zscore(segment_features)  # four measures with a total variance of 4
    expected = np.c_[geometry * p_same, geometry * (1 - p_same), stats.zscore(p_same)]
    design_matrix = gate_segment_features(trial_features, segment_features, labels, held_out)
    assert design_matrix == pytest.approx(expected - expected.mean(axis=0), abs=1e-5)


def create_feature_map(features, dots, stride=16):
    size = (features.shape[1] * stride, features.shape[0] * stride)
    image_record = ImageRecord(
        0, "", size, 0, len(dots) - 1, np.array(dots), np.array([[0, index] for index in range(1, len(dots))])
    )
    grid = InputGeometry(stride).create_grid(size, stride)
    return FeatureMap(image_record, grid, features, torch.from_numpy(grid.locate_cells(image_record.dots)))


def test_context_features_of_two_uniform_objects():
    features = torch.tensor([3.0, 1]).repeat(8, 12, 1)
    features[:, 6:, 1] = -1
    feature_map = create_feature_map(features, [(40, 72), (8, 72), (168, 72)])
    same_object, different_objects = compute_trial_features(feature_map).numpy()
    assert same_object == pytest.approx([1, 1, np.log(3e-6), 1, 1, 1, 1, 1, np.log(48), np.log(48), 32], abs=2e-3)
    assert different_objects == pytest.approx(
        [-1, -1, np.log(4), -1, -1 / 9, 1, 1, 1, np.log(48), np.log(48), 128], abs=2e-3
    )
    assert compute_neighborhood_features(feature_map).numpy() == pytest.approx(
        np.array([[0, 1], [0, 1], [0, -1]]), abs=1e-5
    )


def test_segment_features_measure_a_narrow_part():
    def measure_dumbbell(bar_row_count):
        """Return the measures of two 7 × 7 squares that a bar joins, with a dot at the center of each."""
        is_inside = np.zeros((45, 45), bool)
        is_inside[19:26, 5:12] = is_inside[19:26, 20:27] = True
        is_inside[22 - bar_row_count // 2 : 23 + bar_row_count // 2, 12:20] = True
        feature_map = create_feature_map(torch.eye(2)[1 * is_inside], [(8 * 16 + 8, 360), (23 * 16 + 8, 360)])
        return compute_segment_features(feature_map)[0].numpy(), is_inside.mean()

    (narrow, area), (wide, _) = measure_dumbbell(1), measure_dumbbell(7)
    assert np.exp(narrow[[0, 1, 2, 4, 5, 6]]) == pytest.approx([1.5, 4.5, 4.5, 1.5, area, area], abs=0.15)
    assert narrow[7:] == pytest.approx([1, 0, 1, 0, 240])
    assert np.exp(wide[[0, 3]]) == pytest.approx([4.5, 15 / 4.3], abs=0.01) and narrow[3] > wide[3] + 0.5


def test_high_resolution_feature_map_is_average_pooled():
    features = torch.randn(30, 41, 3, generator=torch.Generator().manual_seed(0))
    coarsened = create_feature_map(features, [(81, 10), (3, 59)], stride=2).coarsened
    assert coarsened.features.shape == (8, 11, 3) and coarsened.dot_cell_indices.tolist() == [21, 77]
    torch.testing.assert_close(coarsened.dot_features[0], features[4:8, 40:].mean((0, 1)))
