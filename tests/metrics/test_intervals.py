from pathlib import Path

import numpy as np
import pytest

import noise_normalized_spearman
import object_centricity_auc
from object_centricity_auc.bootstrap import draw_image_counts


@pytest.mark.parametrize("file_name", ["app.py", "batches.py", "inputs.py", "bootstrap.py"])
def test_shared_files_are_identical_in_both_metrics(file_name):
    spearman_path, auc_path = (
        Path(package.__path__[0], file_name) for package in (noise_normalized_spearman, object_centricity_auc)
    )
    assert spearman_path.read_bytes() == auc_path.read_bytes()


def test_spearman_interval_matches_a_bootstrap_that_recomputes_every_sample():
    rng = np.random.default_rng(0)
    true_means, images = rng.normal(size=200), np.arange(200) // 4
    inputs = {"predictions": rng.normal(true_means), "references": rng.normal(true_means[:, None], 2, (200, 12))}
    replicates = [
        noise_normalized_spearman.compute(
            **{name: values.repeat(counts.astype(int), axis=0) for name, values in inputs.items()}, real=True, splits=4
        )["noise_normalized_spearman"]
        for counts in draw_image_counts(50)[images, 1:].T
    ]
    scores = noise_normalized_spearman.compute(**inputs, images=99 - images, splits=4)
    assert [scores["noise_normalized_spearman_low"], scores["noise_normalized_spearman_high"]] == pytest.approx(
        np.percentile(replicates, [2.5, 97.5]), abs=0.025
    )


def test_spearman_interval_widens_if_participants_differ_in_the_predicted_effect():
    def measure_width(slope_sd):
        rng = np.random.default_rng(0)
        predictions, shared_effects = rng.normal(size=(2, 400, 1))
        references = rng.normal(shared_effects + predictions * rng.normal(0.5, slope_sd, 20), 1)
        scores = noise_normalized_spearman.compute(predictions=predictions, references=references, images=range(400))
        return scores["noise_normalized_spearman_high"] - scores["noise_normalized_spearman_low"]

    assert measure_width(1) > 2 * measure_width(0)


@pytest.mark.parametrize("cell_count", [4, 49])
def test_auc_interval_and_curve_match_pair_counting(cell_count):
    rng = np.random.default_rng(cell_count)
    is_inside = np.c_[np.zeros(20), np.ones(20), rng.random((20, cell_count - 2)) < 0.4] > 0
    affinities, images = rng.normal(is_inside + rng.normal(size=(20, 1))), np.arange(20) // 2
    affinities[:, ::7] -= 9  # makes the subsampled thresholds too coarse, which forces the fallback to all cells
    is_inside[:, ::7] = False
    trials = list(zip(affinities, is_inside, strict=True))
    pairwise_aucs = np.array(
        [
            [
                (first_affinities[first_mask][:, None] > second_affinities[~second_mask]).mean()
                for second_affinities, second_mask in trials
            ]
            for first_affinities, first_mask in trials
        ]
    )
    replicates = [counts @ pairwise_aucs @ counts / counts.sum() ** 2 for counts in draw_image_counts(10)[images, 1:].T]
    scores = object_centricity_auc.compute(predictions=affinities, references=is_inside, images=images, curve=True)
    assert [scores["auc_low"], scores["auc_high"]] == pytest.approx(np.percentile(replicates, [2.5, 97.5]), abs=1e-4)
    scores_without_images = object_centricity_auc.compute(predictions=affinities, references=is_inside, curve=True)
    for result in (scores, scores_without_images):
        assert np.trapezoid(result["true_positive_rate"], result["false_positive_rate"]) == pytest.approx(
            pairwise_aucs.mean()
        )


@pytest.mark.parametrize("images", [["a"], ["a", None], [1, np.nan], "ab"])
def test_images_must_have_one_id_per_trial(images):
    with pytest.raises(ValueError, match="images"):
        object_centricity_auc.compute(predictions=[[2, 1]] * 2, references=[[1, 0]] * 2, images=images)
