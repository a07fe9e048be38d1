import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from sklearn.metrics import roc_auc_score

from object_centricity_auc import from_features
from object_centricity_auc.grid import Grid
from object_centricity_auc.objects import choose_default_anchor_cell


def create_scenes(seed, image_count=5):
    """Return feature maps at stride 4, 30 × 45 instance ID maps with two boxes each, and an anchor in each box."""
    rng = np.random.default_rng(seed)
    features, id_maps = [], []
    for _ in range(image_count):
        id_map = np.zeros((30, 45), np.uint8)
        id_map[rng.integers(5) : rng.integers(12, 30), rng.integers(5) : rng.integers(12, 20)] = 3
        id_map[rng.integers(8) : 30, rng.integers(22, 33) : 45] = 7
        features.append(rng.normal(size=(8, 6))[id_map[::4, ::4]] + rng.normal(size=(8, 12, 6)))
        id_maps.append(id_map)
    return features, id_maps, [[(6, 9), (40, 20)]] * image_count


@pytest.mark.parametrize("seed", range(3))
def test_auc_matches_scikit_learn_on_brute_force_cell_labels(seed):
    features, id_maps, anchors = create_scenes(seed)
    trials = []
    for feature_map, id_map, points in zip(features, id_maps, anchors, strict=True):
        for instance_id, (x, y) in zip((3, 7), points, strict=True):
            other_cells = [(row, col) for row, col in np.ndindex(8, 12) if (row, col) != (y // 4, x // 4)]
            is_inside = np.array(
                [
                    (id_map[4 * row : 4 * row + 4, 4 * col : 4 * col + 4] == instance_id).mean() >= 0.5
                    for row, col in other_cells
                ]
            )
            similarities = (
                1 - cdist([feature_map[y // 4, x // 4]], [feature_map[cell] for cell in other_cells], "cosine")[0]
            )
            trials.append((is_inside, similarities, np.where(is_inside, 1 / is_inside.sum(), 1 / (~is_inside).sum())))
    is_inside, similarities, weights = np.concatenate(trials, axis=1)
    scores = from_features(features, id_maps, anchors=anchors, stride=4)
    assert scores["auc"] == pytest.approx(roc_auc_score(is_inside, similarities, sample_weight=weights), abs=1e-5)
    assert (scores["trials"], scores["left_out"]) == (10, 0) and scores["auc_low"] < scores["auc"] < scores["auc_high"]


FEATURES, ID_MAPS, ANCHORS = create_scenes(0)
MASK_STACKS = [np.stack([id_map == 3, id_map == 7]) for id_map in ID_MAPS]


def test_equivalent_input_formats_give_equal_scores():
    expected = from_features(FEATURES, ID_MAPS, ANCHORS, stride=4)
    tensors = (torch.tensor(feature_map, requires_grad=True) for feature_map in FEATURES)
    assert from_features(tensors, torch.tensor(np.array(MASK_STACKS)), iter(ANCHORS), stride=4) == expected
    assert from_features(FEATURES, 255 * np.array(MASK_STACKS, np.uint8), ANCHORS, stride=4) == expected
    maps_with_unlabeled = [np.where(id_map, id_map, 255) for id_map in ID_MAPS]
    assert from_features(FEATURES, maps_with_unlabeled, ANCHORS, stride=4, background=[0, 255]) == expected
    upscaled_maps = [id_map.repeat(2, 0).repeat(2, 1) for id_map in ID_MAPS]
    assert from_features(FEATURES, upscaled_maps, 2 * np.array(ANCHORS), stride=4, input_size=(30, 45)) == expected
    per_object_inputs = np.repeat(FEATURES, 2, axis=0), np.concatenate(MASK_STACKS), np.concatenate(ANCHORS)
    assert from_features(*per_object_inputs, stride=4, images=list("eeddccbbaa")) == expected


def test_small_and_empty_objects_are_dropped_and_counted():
    unscorable_masks = np.zeros((2, 30, 45), bool)
    unscorable_masks[0, :4, :4] = True
    scores = from_features(FEATURES, [[*stack, *unscorable_masks] for stack in MASK_STACKS], stride=4)
    assert scores == from_features(FEATURES, ID_MAPS, stride=4) | {"left_out": 10}


def test_default_anchor_is_nearest_covered_cell_to_centroid():
    grid, mask = Grid(7, 9, 2, 14, 18, 14, 18), np.zeros((14, 18), bool)
    mask[2:12, 4:14] = True
    assert divmod(choose_default_anchor_cell(grid, mask), 9) == (3, 4)
    mask[4:10, 6:12] = False  # a ring, whose centroid is outside the mask
    assert divmod(choose_default_anchor_cell(grid, mask), 9) == (1, 4)


def test_confidence_interval_is_nan_for_one_image():
    scores = from_features(FEATURES[:1], ID_MAPS[:1], stride=4)
    assert scores["auc"] > 0.5 and np.isnan([scores["auc_low"], scores["auc_high"]]).all()


@pytest.mark.parametrize(
    ("overrides", "message_pattern"),
    [
        ({"features": np.moveaxis(FEATURES, 3, 1)}, "appears to be channels-first"),
        ({"features": np.swapaxes(FEATURES, 1, 2)}, "swapped"),
        ({"features": np.reshape(FEATURES, (5, 96, 6))}, "class and register"),
        ({"features": np.array(FEATURES) * np.nan}, "features contains NaN or infinite"),
        ({"features": iter(FEATURES[:4])}, "features ends after 4"),
        ({"stride": 5}, "Check the stride"),
        ({"stride": 0}, "positive integer"),
        ({"masks": np.array(ID_MAPS)[:, ::2, ::2]}, "Check the stride"),
        ({"masks": np.array(MASK_STACKS) * 0.9}, "soft mask"),
        ({"masks": np.where(ID_MAPS, ID_MAPS, 255)}, "background="),
        ({"masks": np.array(ID_MAPS, int) - 1}, "background="),
        ({"anchors": np.flip(ANCHORS, 2)}, "Image 0: .* inside as y, x"),
        ({"anchors": np.array(ANCHORS)[:, 0]}, "each of the 2 objects"),
        ({"masks": np.zeros((5, 30, 45), bool), "anchors": None}, "No object"),
    ],
)
def test_invalid_input_raises_specific_error(overrides, message_pattern):
    with pytest.raises(ValueError, match=message_pattern):
        from_features(**{"features": FEATURES, "masks": ID_MAPS, "anchors": ANCHORS, "stride": 4} | overrides)
