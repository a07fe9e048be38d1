from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from PIL import Image

import harness
from harness.cli import main
from harness.data.split import Dataset
from tests.support.models import PatchEmbedder


def create_upright_image():
    """Return a portrait image at phone camera resolution: blue, with a red block at the lower left."""
    image = Image.new("RGB", (1500, 2000), "blue")
    image.paste("red", (0, 1500, 500, 2000))
    return image


@pytest.mark.parametrize("name", ["phone.jpg", "phone.heic"])
def test_dot_coordinates_refer_to_the_exif_rotated_image(name):
    pillow_heif.register_heif_opener()
    exif = Image.Exif()
    exif[274] = 6
    create_upright_image().transpose(Image.Transpose.ROTATE_90).save(name, exif=exif.tobytes())
    explanation = harness.explain(PatchEmbedder(), name, dot=(200, 1800), out="figure.png")
    expected = np.zeros((40, 30), bool)
    expected[30:, :10] = True
    assert np.array_equal(explanation.affinity > 0.9, expected)
    np.testing.assert_allclose(explanation.gram[36 * 30 + 4], explanation.affinity.ravel(), atol=1e-5)
    assert Image.open("figure.png").width > 1000


def test_the_command_never_overwrites_and_reports_invalid_input(tiny_vit, capsys):
    create_upright_image().resize((150, 200)).save("photo.png")
    Path("notes.txt").write_text("text")
    base_arguments = ["explain", str(tiny_vit)]
    assert [main([*base_arguments, "photo.png", "--dot", "10,20"]) for _ in range(2)] == [0, 0]
    assert len(list(Path().glob("photo_*.png"))) == 2
    for arguments, cause in (
        (["photo.png", "--out", "photo.png"], "already exists and was not modified"),
        (["photo.png", "--dot", "160,20"], "outside the image"),
        (["notes.txt"], "cannot be read as an image"),
    ):
        assert main([*base_arguments, *arguments]) == 1 and cause in capsys.readouterr().err


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_the_color_of_transparent_pixels_is_ignored(mode):
    transparent_image = Image.new("RGBA", (160, 112), (0, 0, 0, 0))
    flattened_image = Image.new("RGB", (160, 112), "white")
    transparent_image.paste((200, 200, 200, 0), (0, 0, 160, 30))
    for image in (transparent_image, flattened_image):
        image.paste("black", (48, 48, 112, 96))
    transparent_image.convert(mode).save("cut-out.png")
    expected = harness.explain(PatchEmbedder(), flattened_image).affinity
    np.testing.assert_allclose(harness.explain(PatchEmbedder(), "cut-out.png").affinity, expected, atol=1e-5)


def test_the_step_count_to_a_second_dot_matches_the_spread_score(dataset):
    split = Dataset.from_directory(dataset).test
    spread_steps = harness.evaluate(PatchEmbedder(), dataset=dataset, scores="rt_alignment_spread").trials[
        "spread_steps"
    ]
    trial_index = int(np.flatnonzero((spread_steps > 0) & (spread_steps < 4))[0])
    image = split.images[split.image_indices[trial_index]]
    Path("scene.jpg").write_bytes(next(split.iter_image_bytes([image])))
    first_dot, second_dot = image.dots[image.trial_dot_indices[trial_index - image.trial_start]]
    explanation = harness.explain(PatchEmbedder(), "scene.jpg", dot=first_dot, second_dot=second_dot)
    assert (
        explanation.steps == spread_steps[trial_index] == explanation.spread[second_dot[1] // 16, second_dot[0] // 16]
    )
    assert [axes.get_title() for axes in explanation.figure.subfigs[1].axes] == [
        f"step {step}" for step in range(explanation.steps + 1)
    ]
