"""The distance-matched variant, against scikit-learn's AUC of each ring."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from object_centricity_auc import compute, from_features
from object_centricity_auc.matched import compute_matched_auc

ROWS, COLS = np.indices((9, 12))


def compute_by_ring(affinities, anchor, is_inside, is_outside):
    rings, aucs, weights = (ROWS - anchor[0]) ** 2 + (COLS - anchor[1]) ** 2, [], []
    for ring in np.unique(rings):
        labels = is_inside[is_selected := (rings == ring) & (is_inside | is_outside)]
        if weight := min(labels.sum(), (~labels).sum()):
            aucs.append(roc_auc_score(labels, affinities[is_selected]))
            weights.append(weight)
    return np.average(aucs, weights=weights)


@given(st.integers(0, 10_000))
def test_trial_auc_is_the_weighted_mean_of_its_rings(seed):
    rng = np.random.default_rng(seed)
    classes, anchor = rng.integers(3, size=ROWS.shape), (rng.integers(9), rng.integers(12))
    affinities = rng.normal(classes == 0).round()  # with ties. Class 2 is neither inside nor outside
    assert compute_matched_auc(affinities, anchor[0] * 12 + anchor[1], classes == 0, classes == 1) == pytest.approx(
        compute_by_ring(affinities, anchor, classes == 0, classes == 1)
    )


def test_any_function_of_distance_scores_one_half():
    is_inside = (abs(ROWS - 4) < 2) & (COLS < 9)
    for affinities in (-np.hypot(ROWS - 4, COLS - 5), np.sin((ROWS - 4) ** 2 + (COLS - 5) ** 2)):
        assert compute_matched_auc(affinities, 4 * 12 + 5, is_inside, ~is_inside) == pytest.approx(0.5)


def create_scenes(offset=0):
    rng = np.random.default_rng(0)
    cell_masks = [(abs(ROWS - 4) <= index % 3) & (7 + index % 4 > COLS) for index in range(8)]
    features = [offset + rng.normal(size=(9, 12, 6)) + rng.normal(size=(2, 6))[1 * mask] for mask in cell_masks]
    return features, cell_masks, {"masks": [mask.repeat(2, 0).repeat(2, 1) for mask in cell_masks], "stride": 2}


def test_score_is_the_mean_over_objects():
    features, cell_masks, options = create_scenes()
    unit_features = features / np.linalg.norm(features, axis=3, keepdims=True)
    expected = np.mean(
        [
            compute_by_ring(cells @ cells[4, 5], (4, 5), mask, ~mask)
            for cells, mask in zip(unit_features, cell_masks, strict=True)
        ]
    )
    scores = from_features(features, anchors=[(11, 9)] * 8, variant="matched", **options)
    assert scores["auc"] == pytest.approx(expected) and scores["auc_low"] < expected < scores["auc_high"]


@pytest.mark.parametrize("variant", ["pooled", "study", "matched"])
def test_a_large_common_offset_does_not_destroy_the_cosines(variant):
    (features, _, options), (offset_features, _, _) = create_scenes(1_000), create_scenes(10_000)
    expected = from_features(features, variant=variant, **options)["auc"]
    assert from_features(offset_features, variant=variant, **options)["auc"] == pytest.approx(expected, abs=0.003)


def test_unsupported_inputs_raise():
    features, _, options = create_scenes()
    with pytest.raises(ValueError, match=r"anchor's position.*from_features"):
        compute(predictions=[[1, 0]], references=[[1, 0]], variant="matched")
    with pytest.raises(ValueError, match="curve=True"):
        from_features(features, variant="matched", curve=True, **options)
    disc = np.hypot(ROWS - 4, COLS - 5) < 3
    with pytest.raises(ValueError, match="equally far"):
        from_features(features[:1], [disc], [(5, 4)], stride=1, variant="matched")
