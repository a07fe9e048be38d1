import json
import shutil
from pathlib import Path

import pytest
import torch

import harness
from tests.support import models

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
FAST_OPTIONS = {"folds": 3, "ensemble": 1, "out": None}


@pytest.mark.parametrize("family", ["vit", "mae", "siglip2", "dinov3-vit", "resnet", "swin", "timm-vit"])
def test_cuda_is_the_default_device_and_matches_the_cpu(family, dataset):
    directory = models.save_model(family, Path(family))
    cpu_result, float32_result, default_result = (
        harness.evaluate(directory, dataset=dataset, quick=True, **options, **FAST_OPTIONS)
        for options in ({"device": "cpu"}, {"dtype": "float32"}, {})
    )
    assert (default_result.run.device, default_result.run.dtype) == ("cuda", "bfloat16")
    assert float32_result.records["object_centricity"].affinity_maps.values == pytest.approx(
        cpu_result.records["object_centricity"].affinity_maps.values, abs=1e-4
    )
    assert default_result.scores["object_centricity"].value == pytest.approx(
        cpu_result.scores["object_centricity"].value, abs=0.005
    )


def test_resumed_run_reproduces_the_scores(dataset, tiny_vit, cache):
    expected = harness.evaluate(tiny_vit, dataset=dataset, **FAST_OPTIONS)
    for entry in sorted(cache.glob("two-dot-features/*/*"))[::9]:
        entry.unlink()
    assert harness.evaluate(tiny_vit, dataset=dataset, **FAST_OPTIONS).scores == expected.scores


def test_in_memory_module_is_restored_to_its_device(small_demo):
    model = models.create_model("vit")
    assert harness.evaluate(model, dataset=small_demo, device="cuda").run.device == "cuda"
    assert not any(parameter.is_cuda for parameter in model.parameters())
    assert harness.evaluate(model.cuda(), dataset=small_demo, device="cpu").run.device == "cpu"
    assert all(parameter.is_cuda for parameter in model.parameters())


@pytest.mark.parametrize("objective", ["gram", "class-token"])
def test_mixed_precision_distillation_reduces_the_loss(objective, study, tiny_vit, small_demo):
    teacher = models.save_model("dinov2", Path("teacher"))
    image_directory = shutil.copytree(study.coco / "train2017", "data")
    options = {"objective": objective, "self_label": True, "max_steps": 30, "learning_rate": 1e-3, "workers": 2}
    harness.distill(
        tiny_vit, teacher=teacher, data=image_directory, out="out", dataset=small_demo, evaluate=True, **options
    )
    first_log_entry, *_, last_log_entry = json.loads(Path("out/distillation.json").read_text())["log"]
    assert last_log_entry[objective] < first_log_entry[objective]
