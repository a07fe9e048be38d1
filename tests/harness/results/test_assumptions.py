"""A result says what was read and what was assumed, wherever its numbers are shown."""

import html
import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import timm
import torch
from torch.nn import functional as F

import harness
from tests.support import models
from tests.support.models import PatchEmbedder

AUC = "object_centricity"


def test_assumptions_are_stored_and_shown_in_every_format(small_demo):
    model = timm.create_model("vit_tiny_patch16_224", **models.TIMM_VIT)
    result = harness.evaluate(model, dataset=small_demo, scores=AUC)
    [assumption] = harness.load_result(result.directory).assumptions
    assert "[0.5, 0.5, 0.5]" in assumption and f"Assumed: {assumption}" in repr(result)
    assert json.loads((result.directory / "result.json").read_text())["assumptions"] == [assumption]
    assert harness.to_dataframe("results").assumptions.tolist() == [assumption]
    assert assumption in html.unescape(harness.report("results").read_text("utf-8"))
    for output_format in ("text", "markdown", "csv", "latex"):
        assert "does not record what it was trained with" in " ".join(
            harness.compare("results").render(output_format).split()
        )
    assert assumption in " ".join(repr(harness.layer_curves(model, dataset=small_demo)).split())

    given_result = harness.evaluate(model, dataset=small_demo, scores=AUC, mean=models.MEAN, std=models.STD)
    assert given_result.assumptions == [] and given_result.departures() == ["demo"]


@pytest.mark.parametrize(
    ("family", "options", "expected"),
    [
        ("vit", {}, ("layernorm", 2, 3, True, 32, 16, 1)),
        ("vit", {"layer": 1, "size": 64}, ("layers.1", 1, 3, False, 32, 16, None)),
        ("timm-resnet", {}, ("layer4", 3, 4, False, 32, 32, 2)),
    ],
)
def test_result_says_what_was_read(family, options, expected, small_demo, tmp_path):
    result = harness.evaluate(models.save_model(family, tmp_path / "model"), dataset=small_demo, scores=AUC, **options)
    keys = "module", "layer", "layer_count", "final_norm", "channels", "stride", "scale"
    assert harness.load_result(result.directory).to_dict()["model"]["features"] == dict(
        zip(keys, expected, strict=True)
    )
    assert f"of {expected[0]}, layer {expected[1]} of {expected[2]}" in repr(result) and result.assumptions == []


GLOBAL_SETTINGS = {}


class LocalContext(PatchEmbedder):
    """Its radius has no effect on a grid of up to 9 × 9 cells."""

    def __init__(self, radius, location):
        super().__init__()
        self.location, self.radius = location, radius if location == "attribute" else None
        self.config = SimpleNamespace(attention=SimpleNamespace(radius=radius if location == "config" else None))
        GLOBAL_SETTINGS["radius"] = radius

    def forward(self, pixels):
        radius, cells = self.radius or self.config.attention.radius or GLOBAL_SETTINGS["radius"], self.project(pixels)
        return cells - F.avg_pool2d(F.pad(cells, (radius,) * 4), 2 * radius + 1, 1, divisor_override=400)


@pytest.mark.parametrize("location", ["attribute", "config", "global"])
def test_setting_that_affects_only_large_images_makes_another_model(location, small_demo):
    results = [harness.evaluate(LocalContext(radius, location), dataset=small_demo, scores=AUC) for radius in (8, 40)]
    uncached_model = LocalContext(40, location)
    uncached_result = harness.evaluate(lambda x: uncached_model(x), dataset=small_demo, scores=AUC, out=None)
    assert results[0].metrics() != results[1].metrics() == uncached_result.metrics()
    [ranking] = harness.compare([*results, uncached_result]).rankings
    assert len(ranking.ranked) == 2 and len(ranking.group.reruns) == 1


def test_score_that_lost_trials_is_ranked_apart(study_dataset):
    results = [harness.evaluate(PatchEmbedder(seed), dataset=study_dataset, scores=AUC) for seed in range(3)]
    record = results[0].records[AUC]
    estimate = replace(record.estimate, details={"trials": 5})
    results[0] = replace(results[0], records={AUC: replace(record, estimate=estimate)})
    comparison = harness.compare(results)
    assert [len(ranking.ranked) for ranking in comparison.rankings] == [2, 1]
    assert "only 5 trials" in results[0].departures() and "uses 5 of the trials" in comparison.render("markdown")


def test_step_and_run_from_a_path_are_assumed_unless_given(small_demo):
    torch.save(PatchEmbedder().state_dict(), "step_7.pt")
    options = {"weights": "step_7.pt", "dataset": small_demo, "scores": AUC, "mean": models.MEAN, "std": models.STD}
    step_assumption, run_assumption = harness.evaluate(PatchEmbedder(), **options).assumptions
    assert "--step" in step_assumption and "--run" in run_assumption
    assert harness.evaluate(PatchEmbedder(), step=7, run="mine", **options).assumptions == []
