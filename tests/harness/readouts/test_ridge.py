import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.preprocessing import StandardScaler

from harness.readouts.folds import create_third_masks, stack_readout_predictions
from harness.readouts.ridge import predict_percentiles, standardize_columns


@pytest.mark.parametrize("channel_count", [5, 200], ids=["fewer channels than trials", "more"])
def test_predictions_match_sklearn_refitted_without_each_image(channel_count):
    rng = np.random.default_rng(0)
    image_indices = np.arange(20).repeat(rng.integers(1, 6, 20))
    features = 50 + rng.normal(size=(len(image_indices), channel_count)) * rng.uniform(1, 3, channel_count)
    percentiles = np.where(rng.random((len(features), 6)) < 0.4, np.nan, rng.random((len(features), 6)))
    percentiles[3] = np.nan
    third_masks = create_third_masks(image_indices)
    held_out, by_third = predict_percentiles(standardize_columns(features), percentiles, image_indices, third_masks, 3)

    inputs, counts = StandardScaler().fit_transform(features) / channel_count**0.5, (~np.isnan(percentiles)).sum(1)
    targets = np.nansum(percentiles, axis=1) / np.maximum(counts, 1)

    def fit_and_predict(mask):
        centered = targets[mask] - np.average(targets[mask], weights=counts[mask])
        return Ridge(3, fit_intercept=False).fit(inputs[mask], centered, counts[mask] / counts.mean()).predict(inputs)

    expected = [fit_and_predict(image_indices != image_index)[index] for index, image_index in enumerate(image_indices)]
    assert held_out == pytest.approx(expected, abs=1e-5)
    assert by_third == pytest.approx(np.array([fit_and_predict(mask) for mask in third_masks]), abs=1e-5)


def test_held_out_times_do_not_reach_their_predictions():
    rng, image_indices = np.random.default_rng(0), np.arange(30).repeat(4)
    inputs, percentiles = standardize_columns(rng.normal(size=(120, 300))), rng.random((120, 6))
    shifted = percentiles + (image_indices == 0)[:, None]
    original, modified = (
        predict_percentiles(inputs, values, image_indices, [], 3)[0] for values in (percentiles, shifted)
    )
    assert original[:4] == pytest.approx(modified[:4], abs=1e-12) and not np.allclose(original[4:], modified[4:])


def test_stacked_predictions_come_from_the_two_thirds_without_the_trial():
    third_masks = create_third_masks(np.array([0, 0, 1, 2, 3]))
    stacked = stack_readout_predictions(np.full(5, 9.0), np.arange(3.0).repeat(5).reshape(3, 5), third_masks)
    assert stacked.tolist() == [[9] * 5, [1, 1, 2, 0, 1], [2, 2, 0, 1, 2]]
