"""Which tensor is read, at which input size, and which layers precede it."""

import numpy as np
import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F

import harness
from harness.cli import main
from tests.harness.backbones.features.support import IMAGE, assert_features_close, load_backbone
from tests.support import models
from tests.support.models import PatchEmbedder, prepare_input

UPSAMPLERS = {
    "nearest 2": lambda: nn.Upsample(scale_factor=2),
    "nearest 4": lambda: nn.Upsample(scale_factor=4),
    "nearest 16": lambda: nn.Upsample(scale_factor=16),
    "bilinear 4": lambda: nn.Upsample(scale_factor=4, mode="bilinear"),
    "transposed convolution": lambda: nn.ConvTranspose2d(12, 8, 4, 4),
    "pixel shuffle": lambda: nn.Sequential(nn.Conv2d(12, 32, 1), nn.PixelShuffle(2)),
}


@pytest.mark.parametrize("name", UPSAMPLERS)
def test_upsampler_runs_at_native_size(name):
    model, image = nn.Sequential(PatchEmbedder(), UPSAMPLERS[name]()), models.create_image(150, 100)
    backbone = load_backbone(model)
    assert_features_close(backbone.features(image), model(prepare_input(image, 16)))
    assert backbone.grid(image.size).extent == (160, 112) and not backbone.network.assumptions
    with pytest.raises(harness.BackboneError, match="is not aligned with the image"):
        load_backbone(lambda pixels: model(pixels).flip(3))


def test_nearest_neighbor_upsampling_does_not_change_the_auc(small_demo):
    plain_auc, *upsampled_aucs = (
        harness.evaluate(
            nn.Sequential(PatchEmbedder(), nn.Upsample(scale_factor=factor)), dataset=small_demo, scores="AUC"
        ).metrics()["object_centricity"]
        for factor in (1, 2, 4)
    )
    assert upsampled_aucs == pytest.approx([plain_auc] * 2, abs=0.03)


def test_model_that_resizes_its_input_gets_cells_that_cover_the_image():
    embedder = PatchEmbedder()
    backbone = load_backbone(lambda pixels: embedder(F.interpolate(pixels, (384, 384))))
    assert backbone.grid(IMAGE.size).extent == IMAGE.size and "resized to" in backbone.network.assumptions[0]


def test_numpy_output_is_accepted():
    model = PatchEmbedder()
    backbone = load_backbone(lambda pixels: np.asarray(model(pixels).numpy(), np.float64))
    assert_features_close(backbone.features(IMAGE), model(prepare_input(IMAGE, 16)))


def create_stage():
    return nn.Sequential(nn.TransformerEncoderLayer(12, 2, 8, batch_first=True))


class UnorderedStages(nn.Module):
    def __init__(self):
        super().__init__()
        self.late, self.bottleneck, self.unused, self.early = (create_stage() for _ in range(4))
        self.embedder = PatchEmbedder()

    def forward(self, pixels):
        tokens = self.embedder(pixels).flatten(2).mT
        self.unused(tokens)
        return self.late(self.bottleneck(self.early(tokens)))


def test_layers_are_the_blocks_that_compute_the_features_in_execution_order():
    model = UnorderedStages()
    assert load_backbone(model).blocks == [model.early[0], model.bottleneck[0], model.late[0]]


def test_autoencoder_raises_and_its_code_can_be_selected():
    model = nn.Sequential(PatchEmbedder(), nn.ConvTranspose2d(12, 3, 16, 16))
    with pytest.raises(harness.BackboneError, match=r"reconstructed image.*--submodule"):
        load_backbone(model)
    assert_features_close(load_backbone(model, submodule="0").features(IMAGE), model[0](prepare_input(IMAGE, 16)))


class SlotModel(PatchEmbedder):
    def __init__(self, slot_count):
        super().__init__()
        self.slot_count = slot_count

    def forward(self, pixels):
        cells = self.project(pixels)
        masks = torch.einsum("kc,bchw->bkhw", torch.randn(self.slot_count, 12), cells).softmax(1)
        return {"slots": torch.einsum("bkhw,bchw->bkc", masks, cells), "masks": masks}


@pytest.mark.parametrize("slot_count", [6, 16])
def test_several_outputs_require_a_key(slot_count, small_demo):
    model = SlotModel(slot_count)
    with pytest.raises(harness.BackboneError, match=r"slots: shape.*masks: shape.*--output-key"):
        load_backbone(model, check_grid=False)
    with pytest.raises(harness.BackboneError, match=r"is 'mask', but the model returns \[slots"):
        load_backbone(model, output_key="mask")
    torch.manual_seed(0)
    expected = model(prepare_input(IMAGE, 16))["masks"]
    for key in ("masks", 1, -1):
        assert_features_close(load_backbone(model, output_key=key).features(IMAGE), expected)
    result = harness.load_result(
        harness.evaluate(model, output_key="masks", dataset=small_demo, scores="AUC").directory
    )
    assert "output masks" in result.departures() and "seed 0" in result.assumptions[0]


def test_slots_are_not_read_as_a_grid():
    with pytest.raises(harness.BackboneError, match="slots or queries"):
        load_backbone(SlotModel(16), output_key="slots", check_grid=False)


@pytest.mark.parametrize(
    "split_output", [lambda x: x.chunk(2, 1), lambda x: {"student": x.tanh(), "teacher": x.relu()}]
)
def test_two_maps_of_equal_shape_require_a_key(split_output):
    model = PatchEmbedder()
    with pytest.raises(harness.BackboneError, match="--output-key"):
        load_backbone(lambda pixels: split_output(model(pixels)))


def test_any_submodule_of_a_checkpoint_can_be_read(capsys):
    model = models.create_model("detr")
    directory = models.save_model("detr", "detr", model=model)
    expected = model(prepare_input(IMAGE, 32)).encoder_last_hidden_state
    torch.save(model.state_dict(), "detr.pth")
    for source, options in (
        (directory, {}),
        (model, {}),
        (hf.AutoModel.from_pretrained(directory), {}),
        (directory, {"weights": "detr.pth"}),
    ):
        backbone = load_backbone(source, submodule="model.encoder", **options)
        assert_features_close(backbone.features(IMAGE), expected)
        assert backbone.depth == model.config.encoder_layers
    assert "Only the backbone" in load_backbone(directory).network.assumptions[0]
    with pytest.raises(harness.BackboneError, match=r"model\.backbone\.model\.encoder or model\.encoder"):
        load_backbone(directory, submodule="encoder")

    assert main(["layers", directory]) == 0
    rows = {row[1]: row for row in map(str.split, capsys.readouterr().out.splitlines()) if len(row) > 2}
    assert rows["model.encoder"][2:7] == ["7", "×", "7", "×", str(model.config.d_model)]
    assert "model.decoder" not in rows  # its 100 queries are not a 10 × 10 grid


def test_layers_end_at_the_feature_site():
    model = models.create_model("detr").model
    backbone = load_backbone(lambda pixels: model(pixels).encoder_last_hidden_state)
    assert backbone.blocks[-1] is model.encoder.layers[-1]
    with pytest.raises(harness.BackboneError, match="the model's layers are 0 to"):
        load_backbone(lambda pixels: model(pixels).encoder_last_hidden_state, layer=backbone.depth)


def test_layers_command_lists_index_path_shape_and_taps(tiny_vit, small_demo, capsys):
    assert main(["layers", str(tiny_vit), "--format", "csv"]) == 0
    assert ',1,vit.layers.1,14 × 14 × 32,"tokens, query, key, value"' in capsys.readouterr().out
    assert main(["layers", str(tiny_vit), "--dataset", str(small_demo)]) == 0
    assert "readable sites" in (output := capsys.readouterr().out) and "AUC by layer" in output
