import io
import struct
from pathlib import Path

import datasets
import numpy as np
import pytest
from PIL import Image, ImageOps

import harness
from dataset_builder.images import align_to_annotations, decode_image
from harness.distillation.data.collator import CropCollator
from harness.errors import HarnessError
from tests.support.models import PatchEmbedder

SOURCE_IMAGE = Image.fromarray(np.random.default_rng(0).integers(0, 255, (48, 64, 3), np.uint8))
# (tag, type, count, value): XResolution as text, Make as a float, and a ResolutionUnit that overflows its type.
MISTYPED_TAGS = [(282, 2, 3, b"72\0\0"), (271, 11, 1, struct.pack("<f", 1.5)), (296, 4, 1, struct.pack("<I", 70_000))]


def encode_exif(orientation, *tags):
    entries = sorted([(274, 3, 1, struct.pack("<I", orientation)), *tags])
    body = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + body + bytes(4)


def encode_source_image(image_format, **options):
    buffer = io.BytesIO()
    SOURCE_IMAGE.save(buffer, image_format, **options)
    return buffer.getvalue()


def assert_both_decoders_return(image_bytes, expected_image):
    assert np.array_equal(decode_image(image_bytes), expected_image)
    assert np.array_equal(datasets.Image().decode_example({"bytes": image_bytes, "path": None}), expected_image)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_pixels_stay_aligned_with_annotations_for_every_exif_orientation(image_format, orientation):
    image_bytes = encode_source_image(image_format, exif=encode_exif(orientation))
    stored_image = decode_image(encode_source_image(image_format))
    assert_both_decoders_return(image_bytes, ImageOps.exif_transpose(Image.open(io.BytesIO(image_bytes))))
    assert_both_decoders_return(align_to_annotations(image_bytes, (64, 48), is_stored_frame=True), stored_image)
    if orientation > 4:
        assert align_to_annotations(image_bytes, (48, 64), is_stored_frame=False) == image_bytes
    else:
        assert align_to_annotations(image_bytes, (64, 48), is_stored_frame=False) == (
            image_bytes if orientation == 1 else None
        )


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("tag", MISTYPED_TAGS)
def test_both_decoders_accept_an_aligned_image_with_a_mistyped_tag(image_format, tag):
    image_bytes = encode_source_image(image_format, exif=encode_exif(6, tag))
    stored_image = decode_image(encode_source_image(image_format))
    displayed_image = stored_image.transpose(Image.Transpose.ROTATE_270)
    assert np.array_equal(decode_image(image_bytes), displayed_image)
    for expected_image in (stored_image, displayed_image):
        assert_both_decoders_return(
            align_to_annotations(image_bytes, expected_image.size, is_stored_frame=False), expected_image
        )


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
def test_unreadable_exif_is_ignored(image_format):
    image_bytes = encode_source_image(image_format, exif=b"Exif\0\0not a directory", dpi=(72, 72))
    assert_both_decoders_return(
        align_to_annotations(image_bytes, (64, 48), is_stored_frame=False),
        decode_image(encode_source_image(image_format)),
    )


def test_explain_and_distillation_read_a_mistyped_tag_and_name_a_corrupt_file():
    Path("phone.jpg").write_bytes(encode_source_image("JPEG", exif=encode_exif(6, MISTYPED_TAGS[0])))
    assert harness.explain(PatchEmbedder(), "phone.jpg").affinity.shape == (4, 3)
    assert CropCollator(32)([{"image": {"bytes": None, "path": "phone.jpg"}}])["pixels"].shape == (1, 3, 32, 32)
    with pytest.raises(HarnessError, match=r"bad\.jpg is not a readable image: the file is corrupt"):
        CropCollator(32)([{"image": {"bytes": b"text", "path": "bad.jpg"}}])


def test_explain_does_not_modify_the_input_image():
    image = Image.new("RGB", (700, 100), "red")
    harness.explain(PatchEmbedder(), image)
    assert image.size == (700, 100)
