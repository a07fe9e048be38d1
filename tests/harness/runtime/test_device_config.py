import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import harness
from harness.runtime.device_config import resolve_device_config
from tests.support import models


@pytest.mark.parametrize(
    "setup_code", ["pass", "torch.backends.fp32_precision = 'tf32'", "torch.set_float32_matmul_precision('high')"]
)
def test_cuda_kernels_disable_tf32_and_restore_global_settings(setup_code):
    code = f"""
import torch
from harness.runtime.device_config import DeviceConfig
{setup_code}
cudnn = torch.backends.cudnn
def get_state(): return cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision, cudnn.deterministic
initial_state = get_state()
with DeviceConfig(torch.device("cuda"), "float32").use_fast_kernels():
    assert "tf32" not in get_state() and cudnn.deterministic
assert get_state() == initial_state
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("has_cuda", "has_mps", "expected"),
    [(True, False, "cuda bfloat16"), (False, True, "mps float32"), (False, False, "cpu float32")],
)
def test_default_device_and_dtype_follow_the_hardware(has_cuda, has_mps, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_cuda)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: has_mps)
    monkeypatch.setattr(torch, "empty", lambda _, device: SimpleNamespace(device=torch.device(device)))
    device_config = resolve_device_config(None, None)
    assert f"{device_config.device.type} {device_config.dtype}" == expected


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
@pytest.mark.parametrize("family", ["dinov2", "swin", "timm-vit"])
def test_reduced_precision_approximates_float32_and_tracks_weight_updates(family, dtype):
    model, image = models.create_model(family), models.create_image(160, 112)
    float32_backbone, reduced_backbone = (
        harness.load_backbone(model, dtype=dtype_name) for dtype_name in ("float32", dtype)
    )
    for _ in range(2):
        expected = float32_backbone.features(image)
        assert 0 < (reduced_backbone.features(image) - expected).norm() < 0.03 * expected.norm()
        for parameter in model.parameters():
            parameter.data.add_(0.02 * torch.randn_like(parameter))


def test_unsupported_gpu_error_names_the_gpu_and_the_workaround(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "sm_120", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "GTX 1080")
    monkeypatch.setattr(torch, "empty", lambda _, device: SimpleNamespace(device=torch.device(device)))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (6, 1))
    with pytest.raises(harness.HarnessError, match=r"GTX 1080 is too old.* 6\.1.* 7\.5 or more.*--device cpu"):
        resolve_device_config("cuda:0", None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    assert resolve_device_config("cuda:0", None).dtype == "float32"
