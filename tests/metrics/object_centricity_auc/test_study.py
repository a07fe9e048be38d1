"""The study's variant, against a pixel-by-pixel implementation of its description and against scikit-learn."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.metrics import auc, roc_auc_score

import object_centricity_auc
from object_centricity_auc import compute, from_features
from object_centricity_auc.grid import Grid

STRIDE = 4


def create_scenes(seed, image_count=6):
    """Return feature maps, masks and dots of images whose sides are not all multiples of the stride."""
    rng, scenes = np.random.default_rng(seed), []
    for height, width in rng.integers(25, 45, (image_count, 2)):
        x, y = rng.integers(8, 20, 2)
        mask = np.hypot(*np.ogrid[-y : height - y, -x : width - x]) < rng.uniform(3, 12)
        cell_mask = mask[::STRIDE, ::STRIDE]
        scenes.append((rng.normal(size=(*cell_mask.shape, 5)) + 1.5 * cell_mask[..., None], mask, (x, y)))
    return zip(*scenes, strict=True)


def compute_pixel_affinities(features, mask, dot):
    (row_count, col_count, _), (height, width) = features.shape, mask.shape
    anchor_features = features[round(dot[1] / height * row_count), round(dot[0] / width * col_count)]
    affinities = 1 - cdist([anchor_features], features.reshape(row_count * col_count, -1), "cosine")
    return affinities.reshape(row_count, col_count).repeat(STRIDE, 0).repeat(STRIDE, 1)[:height, :width]


@pytest.mark.parametrize("seed", range(4))
def test_area_and_curve_match_the_mean_of_pixelwise_roc_curves(seed):
    features, masks, dots = create_scenes(seed)
    pixel_maps, curves = list(map(compute_pixel_affinities, features, masks, dots)), []
    for affinities, mask in zip(pixel_maps, masks, strict=True):
        scaled = (affinities - affinities.min()) / np.ptp(affinities)
        curves.append(
            [[(scaled[pixels] >= step / 50).mean() for step in range(51, -1, -1)] for pixels in (~mask, mask)]
        )
    fpr, tpr = np.mean(curves, axis=0)
    scores = from_features(features, masks, dots, stride=STRIDE, variant="study", curve=True)
    assert (
        scores["auc"] == pytest.approx(auc(fpr, tpr), abs=1e-6)
        and scores["auc_low"] < scores["auc"] < scores["auc_high"]
    )
    assert np.array([scores["false_positive_rate"], scores["true_positive_rate"]]) == pytest.approx(
        np.array([fpr, tpr])
    )
    from_pixels = compute(predictions=pixel_maps, references=masks, images=range(6), variant="study")
    assert from_pixels == pytest.approx({key: scores[key] for key in ("auc", "trials", "auc_low", "auc_high")})
    assert scores["auc"] != pytest.approx(from_features(features, masks, dots, stride=STRIDE)["auc"], abs=1e-3)


def test_values_on_the_thresholds_give_the_exact_auc():
    rng = np.random.default_rng(0)
    steps = np.r_[0, 50, rng.integers(51, size=500)]
    is_inside = rng.random(len(steps)) < steps / 60
    scores = compute(predictions=[steps], references=[is_inside], variant="study")
    assert scores == {"auc": pytest.approx(roc_auc_score(is_inside, steps)), "trials": 1}


def test_each_map_is_scaled_separately_and_weights_equal_repeats():
    rng = np.random.default_rng(1)
    affinities, is_inside = rng.random((3, 40)), rng.random((3, 40)) < 0.4
    expected = compute(predictions=affinities[[0, 0, 1, 2]], references=is_inside[[0, 0, 1, 2]], variant="study")
    rescaled = affinities * [[1], [8], [0.5]] + [[0], [-3], [2]]
    scores = compute(predictions=rescaled, references=is_inside, sample_weight=[2, 1, 1], variant="study")
    assert scores["auc"] == pytest.approx(expected["auc"])


def test_evaluate_metric_accepts_the_variant():
    import evaluate

    metric = evaluate.load(object_centricity_auc.__path__[0])
    metric.add_batch(predictions=[[0.9, 0.8, 0.7, 0.6]], references=[[1, 1, 0, 0]])
    scores = metric.compute(predictions=[[0.5, 0.2, 0.1, 0.15]], references=[[1, 0, 0, 0]], variant="study")
    assert scores == {"auc": pytest.approx(1), "trials": 2}  # the pooled variant gives 0.75


def test_rounded_cell_is_clipped_to_the_grid():
    dots = np.array([[0, 0], [7, 7], [9, 7], [63, 47]])
    assert Grid(3, 4, 16, 48, 64, 48, 64).locate_rounded_cells(dots).tolist() == [0, 0, 1, 11]


def test_objects_without_inside_or_outside_pixels_are_dropped():
    features, masks, _ = create_scenes(0)
    stacks = [[mask, np.ones_like(mask), np.zeros_like(mask)] for mask in masks]
    expected = from_features(features, masks, stride=STRIDE, variant="study")
    assert from_features(features, stacks, stride=STRIDE, variant="study") == expected | {"left_out": 12}


def test_constant_maps_and_unknown_variants_raise():
    with pytest.raises(ValueError, match="Every affinity map is constant"):
        compute(predictions=[[1, 1], [2, 2]], references=[[1, 0]] * 2, variant="study")
    with pytest.raises(ValueError, match="variant must be one of 'pooled', 'study', 'matched', got 'paper'"):
        compute(predictions=[[1, 0]], references=[[1, 0]], variant="paper")
    with pytest.raises(ValueError, match="variant must be"):
        from_features(*create_scenes(0), stride=STRIDE, variant=None)
