"""Scoring a live model leaves it, and every random number generator, as they were."""

import copy
import random
from types import SimpleNamespace

import loralib
import numpy as np
import peft
import pytest
import timm
import torch
from torch import nn
from torch.ao import quantization
from torch.optim.swa_utils import AveragedModel

import harness
from tests.support import models

IMAGE = models.create_image(160, 112)


def create_stack(*layers):
    return nn.Sequential(nn.Conv2d(3, 8, 16, 16), *layers, nn.Dropout(0.1), nn.Conv2d(8, 8, 1))


class MergingLora(nn.Module):
    """Microsoft's LoRA layers add their update to the weight in `eval`, and subtract it in `train`."""

    def __init__(self):
        super().__init__()
        self.embed, self.lora = nn.Conv2d(3, 8, 16, 16), loralib.Linear(8, 8, r=2)

    def forward_features(self, pixels):
        return self.lora(self.embed(pixels).movedim(1, 3))

    def forward(self, pixels):
        return self.forward_features(pixels)


class StatefulLayer(nn.Module):
    """Writes to a weight, a tensor, containers and generators in every pass, and freezes a weight in `eval`."""

    def __init__(self):
        super().__init__()
        self.gain, self.total = nn.Parameter(torch.ones(8, 1, 1)), torch.zeros(())
        self.rng, self.array, self.config = (
            np.random.default_rng(0),
            np.zeros(1),
            SimpleNamespace(inner=SimpleNamespace(count=0)),
        )
        self.history, self.state, self.generator = [], SimpleNamespace(calls=[]), torch.Generator().manual_seed(0)

    def train(self, mode=True):
        self.gain.requires_grad_(mode)
        return super().train(mode)

    def forward(self, features):
        self.gain.data.clamp_(max=1.001)
        self.total += 1
        self.history.append(1), self.state.calls.append(1)
        noise = torch.rand((), generator=self.generator) + random.random() + np.random.rand()
        self.array += self.rng.random()
        self.config.inner.count += 1
        counts = self.array[0] + self.config.inner.count + self.total + len(self.history) + len(self.state.calls)
        return features * self.gain * (1 + counts / 100 + noise / 100 if self.training else 1)


def create_observed_stack():
    observer = quantization.MovingAveragePerChannelMinMaxObserver
    return create_stack(quantization.FakeQuantize(), quantization.FakeQuantize(observer, ch_axis=1))


def create_distributed_stack():
    return nn.parallel.DistributedDataParallel(create_stack(nn.BatchNorm2d(8)))


MODEL_FACTORIES = {
    "LoRA that merges in eval": MergingLora,
    "PEFT LoRA": lambda: peft.get_peft_model(create_stack(), peft.LoraConfig(r=2, target_modules=["2"])),
    "batch norm": lambda: create_stack(nn.BatchNorm2d(8)),
    "quantization observers": create_observed_stack,
    "spectral norm": lambda: create_stack(nn.utils.parametrizations.spectral_norm(nn.Conv2d(8, 8, 1))),
    "spectral norm hook": lambda: create_stack(nn.utils.spectral_norm(nn.Conv2d(8, 8, 1))),
    "EMA": lambda: create_stack(nn.BatchNorm2d(8)),
    "compiled": lambda: torch.compile(create_stack(nn.BatchNorm2d(8)), backend="eager"),
    "DDP": create_distributed_stack,
    "TorchScript": lambda: torch.jit.script(create_stack(nn.BatchNorm2d(8))),
    "stateful": lambda: create_stack(StatefulLayer()),
    "timm": lambda: timm.create_model("vit_tiny_patch16_224", **models.TIMM_VIT, img_size=64, drop_path_rate=0.2),
}


@pytest.fixture
def process_group(tmp_path):
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/group", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def train_model(name, score_model):
    torch.manual_seed(0), np.random.seed(0), random.seed(0)
    model = MODEL_FACTORIES[name]()
    scored_model = AveragedModel(model, use_buffers=True) if name == "EMA" else model
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for step in range(4):
        loss = (model(torch.rand(2, 3, 64, 64)) - 1).square().mean()
        loss.backward()
        if step % 2:  # between the backward pass and the update, so that the gradients must survive too
            score_model(scored_model)
        optimizer.step(), optimizer.zero_grad()
        if name == "EMA":
            scored_model.update_parameters(model)
    return model.state_dict(), scored_model.state_dict()


@pytest.mark.parametrize("is_function", [False, True], ids=["module", "function"])
@pytest.mark.parametrize("name", MODEL_FACTORIES)
def test_training_gives_identical_weights_with_and_without_scoring(name, is_function, small_demo, process_group):
    scores = []

    def score_model(model):
        scored = (lambda pixels: model(pixels)) if is_function else model
        scores.append(harness.evaluate(scored, dataset=small_demo, scores="AUC", out=None).metrics())

    torch.testing.assert_close(train_model(name, score_model), train_model(name, lambda _: None), rtol=0, atol=0)
    assert scores[0] != scores[1]


def capture_state(model):
    tensors = [(t.data_ptr(), t.dtype, t.requires_grad, t.tolist()) for t in (*model.parameters(), *model.buffers())]
    attributes = [repr({k: v for k, v in vars(module).items() if k != "_modules"}) for module in model.modules()]
    random_states = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
    return tensors, attributes, random_states, len(nn.modules.module._global_forward_pre_hooks)


@pytest.mark.parametrize("error_type", [KeyboardInterrupt, RuntimeError])
@pytest.mark.parametrize("failing_call", [0, 1, 4, 9, 17, 22])
def test_state_is_restored_after_an_interruption_at_any_point(error_type, failing_call, small_demo):
    model = nn.Sequential(MergingLora(), nn.Identity()).bfloat16()
    nn.init.normal_(model[0].lora.lora_B)
    call_indices = iter(range(1000))

    def fail(*_):
        if next(call_indices) >= failing_call:
            raise error_type

    model[1].register_forward_hook(fail)
    initial_state = capture_state(model)
    with pytest.raises((KeyboardInterrupt, harness.BackboneError)):
        harness.evaluate(model, dataset=small_demo, scores="AUC", out=None)
    assert capture_state(model) == initial_state


def test_function_that_calls_a_method_gets_eval_features_and_restores_the_module():
    holder = SimpleNamespace(model=MergingLora())
    nn.init.normal_(holder.model.lora.lora_B)
    initial_state = capture_state(holder.model)
    backbone = harness.load_backbone(lambda x: holder.model.forward_features(x), mean=models.MEAN, std=models.STD)
    expected = copy.deepcopy(holder.model).eval()(models.prepare_input(IMAGE, 16))[0]
    torch.testing.assert_close(backbone.features(IMAGE), expected)
    assert capture_state(holder.model) == initial_state and backbone.network.module is holder.model


def test_function_that_calls_eval_itself_leaves_the_module_unchanged():
    model = MergingLora()
    nn.init.normal_(model.lora.lora_B)
    initial_state = capture_state(model)
    harness.load_backbone(lambda x: model.eval()(x))
    assert capture_state(model) == initial_state


def test_lazy_module_raises_and_stays_usable():
    model = nn.Sequential(nn.LazyConv2d(8, 16, 16))
    with pytest.raises(harness.BackboneError, match="lazy"):
        harness.load_backbone(model)
    assert model(torch.ones(1, 3, 32, 32)).shape == (1, 8, 2, 2)


def test_diffusers_model_is_scored_with_a_fixed_seed_and_keeps_its_config():
    from diffusers import UNet2DModel

    class NoisedUNet(nn.Module):
        def __init__(self):
            super().__init__()
            blocks = {"down_block_types": ("DownBlock2D",) * 3, "up_block_types": ("UpBlock2D",) * 3}
            options = {"layers_per_block": 1, "norm_num_groups": 2, "add_attention": False}
            self.unet = UNet2DModel(block_out_channels=(4, 4, 8), **blocks, **options)

        def forward(self, pixels):
            return self.unet(pixels + 0.1 * torch.randn_like(pixels), 10).sample

    model = NoisedUNet()
    config, initial_state = dict(model.unet.config), capture_state(model)
    with pytest.raises(harness.BackboneError, match=r"reconstructed image.*--submodule"):
        harness.load_backbone(model)
    backbone = harness.load_backbone(model, submodule="unet.mid_block")
    assert backbone.features(IMAGE).shape == (28, 40, 8) and "seed 0" in backbone.network.assumptions[0]
    assert torch.equal(backbone.features(IMAGE), backbone.features(IMAGE))
    assert dict(model.unet.config) == config and capture_state(model) == initial_state
