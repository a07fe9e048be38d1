import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st

import harness
from harness.data.grid import InputGeometry
from harness.results.directory import load_result, read_checksummed_json, write_checksummed_json
from tests.support import models
from tests.support.models import GRID_MISALIGNMENTS


def create_feature_function(family):
    model = models.create_model(family, **{"dynamic_img_size": True} if family == "timm-vit" else {})
    return lambda pixels: model.forward_intermediates(pixels, 1, intermediates_only=True)[0]


@pytest.mark.parametrize("family", ["timm-vit", "timm-convnext", "timm-resnet"])
def test_misalignments_injected_into_a_function_are_detected(family):
    compute_features = create_feature_function(family)
    harness.load_backbone(compute_features)
    for name, misalign in GRID_MISALIGNMENTS.items():
        with pytest.raises(harness.BackboneError, match="is not aligned with the image"):
            harness.load_backbone(lambda pixels, misalign=misalign: misalign(compute_features(pixels)))
            pytest.fail(f"{name} passed")


@pytest.mark.parametrize(
    ("corrupt_output", "message_pattern"),
    [
        (lambda x: x / 0, "not finite"),
        (lambda x: x + 0.01 * np.random.default_rng().random(), "not deterministic"),
        (torch.ones_like, "does not depend on the input"),
        (lambda x: float(x.sum()), "not a grid"),
        (lambda x: "features", "returned a str"),
        (lambda x: x[5], "fails on the probe image"),
    ],
)
def test_invalid_outputs_raise_with_and_without_grid_check(corrupt_output, message_pattern):
    model = models.PatchEmbedder()
    with pytest.raises(harness.BackboneError, match=message_pattern):
        harness.load_backbone(lambda pixels: corrupt_output(model(pixels)))
    with pytest.raises(harness.BackboneError, match=message_pattern):
        harness.load_backbone(lambda pixels: corrupt_output(model(pixels)), check_grid=False)


@pytest.mark.parametrize("name", ["resnet18", "efficientnet_b0", "tf_efficientnet_b0", "pvt_v2_b0", "regnety_002"])
def test_networks_with_corner_centered_cells_pass(name):
    torch.manual_seed(0)
    backbone = harness.load_backbone(timm.create_model(name))
    assert backbone.features(models.create_image(203, 140)).shape[:2] == (9, 13) and backbone.depth > 4


@pytest.mark.parametrize("family", ["timm-vit", "timm-resnet"])
@pytest.mark.parametrize("shift", [(1, 1), (-1, 1), (1, 2), (-1, 2)])
def test_shift_inside_library_model_is_detected(family, shift):
    model = models.create_model(family)
    last_module, axis = (model.norm, 1) if family == "timm-vit" else (model.layer4, 1 + shift[1])
    last_module.register_forward_hook(lambda _, __, output: output.roll(shift[0], axis))
    with pytest.raises(harness.BackboneError, match="is not aligned with the image"):
        harness.load_backbone(model)


def test_center_crop_is_detected():
    model = models.PatchEmbedder()
    with pytest.raises(harness.BackboneError, match="is not aligned with the image"):
        harness.load_backbone(lambda x: model(torch.nn.functional.interpolate(x[..., 32:-32, 32:-32], x.shape[2:])))


def test_disabled_grid_check_accepts_misaligned_module_and_records_deviation(small_demo):
    model = models.PatchEmbedder()
    model.register_forward_hook(lambda _, __, output: output.flip(3))
    options = {"dataset": small_demo, "quick": True}
    with pytest.raises(harness.BackboneError, match=r"--no-grid-check \(check_grid=False\)"):
        harness.evaluate(model, **options)
    result = harness.evaluate(model, check_grid=False, **options)
    assert load_result(result.directory).departures() == ["demo", "grid not checked"]
    assert "grid not checked" in repr(result) and result.to_dict()["model"]["grid_checked"] is False
    assert harness.evaluate(harness.load_backbone(model, check_grid=False), **options).id == result.id
    with pytest.raises(harness.BackboneError, match="True or False"):
        harness.load_backbone(model, check_grid="no")


def test_unchecked_result_is_not_reused_when_grid_check_is_enabled(tiny_vit, small_demo, monkeypatch):
    options = {"dataset": small_demo, "quick": True}
    with monkeypatch.context() as patch:
        patch.setattr(torch.nn.LayerNorm, "forward", lambda _, tokens: tokens.roll(1, 1))
        unchecked_result = harness.evaluate(tiny_vit, check_grid=False, **options)
        with pytest.raises(harness.BackboneError, match="is not aligned with the image"):
            harness.evaluate(tiny_vit, **options)
    checked_result = harness.evaluate(tiny_vit, **options)
    assert checked_result.directory != unchecked_result.directory and checked_result.departures() == ["demo"]

    # Results that were stored before `check_grid` existed have no "grid_checked" key.
    stored_record = read_checksummed_json(checked_result.directory / "result.json")
    del stored_record["model"]["grid_checked"]
    write_checksummed_json(checked_result.directory / "result.json", stored_record)
    assert load_result(checked_result.directory).model == checked_result.model


@given(st.sampled_from([14, 16, 32]), st.sampled_from([None, (64, 100)]), st.integers(40, 90), st.integers(40, 90))
def test_dots_and_masks_use_the_same_pixel_to_cell_mapping(stride, size, width, height):
    grid = InputGeometry(stride, size).create_grid((width, height), stride)
    mask = np.random.default_rng(width).random((height, width)) < 0.5
    y, x = np.mgrid[:height, :width]
    cell_indices = grid.locate_cells(np.stack([x, y], axis=-1))
    if size is None:
        assert np.array_equal(cell_indices, y // min(stride, 16) * grid.cols + x // min(stride, 16))
    expected = [
        mask[cell_indices == cell_index].mean() if (cell_indices == cell_index).any() else np.nan
        for cell_index in range(grid.rows * grid.cols)
    ]
    np.testing.assert_allclose(grid.compute_coverage(mask).ravel(), expected)
