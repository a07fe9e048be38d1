import json
from pathlib import Path

import datasets
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from dataset_builder.build import build
from dataset_builder.coco.annotations import Annotations
from dataset_builder.coco.masks import RunLengthMask, parse_run_lengths
from dataset_builder.errors import DatasetError
from dataset_builder.storage.manifest import read_manifest
from harness.data.split import Dataset
from tests.support.study import encode_rle


@pytest.fixture
def study_copy(study, tmp_path):
    return study.copy_to(tmp_path / "study")


def build_generated_split(study, **options):
    source = study.get_annotations_path("train2017"), study.coco / "train2017"
    return read_manifest(build("out", tables=study.tables, coco=study.coco, train_from=source, **options))["train"]


def update_annotations(study, modify):
    coco = json.loads(study.get_annotations_path("train2017").read_text())
    modify(coco)
    study.get_annotations_path("train2017").write_text(json.dumps(coco))


def test_trials_are_balanced_seeded_and_lie_in_their_masks(study, tmp_path):
    train_info = build_generated_split(study, placements=3)
    rows = datasets.load_dataset("out", cache_dir=str(tmp_path))["train"]
    assert (
        train_info.image_count + train_info.dropped_counts.get("images with no valid placement", 0) == 13
        and train_info.image_count > 10
    )
    assert (train_info.origin, train_info.trial_count, sum(rows["label"])) == (
        "generated",
        12 * train_info.image_count,
        6 * train_info.image_count,
    )
    assert all(row["center_mask" if row["label"] else "other_mask"].getpixel(row["peripheral_xy"]) for row in rows)
    assert build_generated_split(study, placements=3).content_hash == train_info.content_hash
    assert build_generated_split(study, placements=3, seed=1).content_hash != train_info.content_hash


def test_renamed_and_transformed_test_images_are_dropped(study_copy):
    study_copy.get_image_path(2000).write_bytes(study_copy.get_image_path(1000).read_bytes())
    Image.open(study_copy.get_image_path(1001)).resize((200, 150)).resize((448, 336)).save(
        study_copy.get_image_path(2001), quality=30
    )
    ImageOps.mirror(Image.open(study_copy.get_image_path(1002))).convert("L").save(
        study_copy.get_image_path(2002), "PNG"
    )
    # Image 1003 is then missing from the test split.
    study_copy.get_image_path(1003).rename(study_copy.get_image_path(2003).with_name("COCO_val2014_000000001003.jpg"))
    update_annotations(study_copy, lambda coco: coco["images"][3].update(file_name="COCO_val2014_000000001003.jpg"))
    train_info = build_generated_split(study_copy, allow_partial=True)
    assert train_info.dropped_counts["test photographs"] == 4
    assert min(image.image_id for image in Dataset.from_directory(Path("out")).train.images) > 2003


@pytest.mark.parametrize(
    ("modify", "message_pattern"),
    [
        (lambda coco: coco.pop("annotations"), 'instances_train2017.json has no "annotations"'),
        (lambda coco: coco["images"][2].pop("width"), '"width" in entry 2 of "images" must be'),
        (lambda coco: coco["images"][2].update(id=2000), "two images have the ID 2000"),
        (lambda coco: coco["images"][2].update(file_name="missing.jpg"), "1 of the 13 .* missing.jpg"),
        (lambda coco: coco["images"][2].update(file_name="../val2017/000000001000.jpg"), "outside the image directory"),
        (lambda coco: coco["annotations"][0].update(segmentation=7), "annotation 9000 of 000000002000.jpg"),
        (lambda coco: coco["annotations"][0].update(segmentation=[[1, 2, 3]]), "x, y pairs"),
        (lambda coco: coco["annotations"][0]["segmentation"].update(counts="11"), "run lengths that sum to"),
        (lambda coco: coco["annotations"][0]["segmentation"].pop("size"), 'requires "size"'),
        (lambda coco: coco["annotations"][0].update(segmentation=[[0.1, 0.1, 0.9, 0.1, 0.5, 0.8]]), "fractions"),
        (lambda coco: coco["annotations"][0].update(iscrowd="maybe"), "must be 0 or 1"),
        (lambda coco: coco["annotations"][0].update(image_id=5), "image 5"),
    ],
)
def test_malformed_annotations_raise_a_specific_error(study_copy, modify, message_pattern):
    update_annotations(study_copy, modify)
    with pytest.raises(DatasetError, match=message_pattern):
        build_generated_split(study_copy)


def test_errors_name_a_corrupt_image_and_a_truncated_json_file(study_copy):
    study_copy.get_image_path(2004).write_bytes(b"not an image")
    with pytest.raises(DatasetError, match=r"000000002004\.jpg"):
        build_generated_split(study_copy)
    study_copy.get_annotations_path("train2017").write_text(
        study_copy.get_annotations_path("train2017").read_text()[:-40]
    )
    with pytest.raises(DatasetError, match=r"instances_train2017\.json cannot be read"):
        build_generated_split(study_copy)


def test_crowds_degenerate_polygons_and_a_byte_order_mark_are_parsed():
    segmentations = [{"size": [4, 6], "counts": [4, 8, 12]}, [[0, 0, 5, 3]], [[0, 0, 5, 3], [0, 0, 2, 0, 2, 2, 0, 2]]]
    annotations = [
        {"image_id": 1, "segmentation": segmentation, "iscrowd": int(index == 0)}
        for index, segmentation in enumerate(segmentations)
    ]
    coco = {"annotations": annotations, "images": [{"id": 1, "file_name": "é.jpg", "width": 6, "height": 4}]}
    Path("a.json").write_text(json.dumps(coco, ensure_ascii=False), encoding="utf-8-sig")
    masks = Annotations(Path("a.json")).read_image(1).masks
    assert [(mask.area, mask.is_crowd) for mask in masks] == [(8, True), (0, False), (4, False)]
    assert masks[0].decode_mask()[:, 1:3].all()


@given(st.integers(0, 10_000), st.floats(0, 1))
def test_rle_masks_round_trip_and_resize_at_pixel_centers(seed, density):
    mask = np.random.default_rng(seed).random((9, 14)).repeat(9, axis=0) < density
    rle_mask = RunLengthMask(parse_run_lengths(encode_rle(mask), (14, 81)), (14, 81), is_crowd=False)
    assert np.array_equal(rle_mask.decode_mask(), mask) and rle_mask.area == mask.sum()
    assert np.array_equal(rle_mask.resize_to((28, 27)).decode_mask(), mask[1::3].repeat(2, axis=1))
