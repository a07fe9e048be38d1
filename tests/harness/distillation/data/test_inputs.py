import io
import json
import pickle
import random
import shutil
from functools import partial
from pathlib import Path

import datasets
import pytest
import timm
import torch
import transformers

import harness
from harness.backbones.checkpoints.discovery import find_checkpoint
from harness.data.split import Dataset
from harness.distillation.data import images as images_module
from harness.distillation.data.class_names import match_classes
from harness.distillation.data.images import load_images, read_image_bytes
from harness.distillation.student import load_student
from harness.runtime.device_config import resolve_device_config
from tests.support import models

LABEL_DIRECTORY = Path(timm.data.__file__).parent / "_info"
WORDNET_IDS = (LABEL_DIRECTORY / "imagenet_synsets.txt").read_text().split()
LEMMAS = dict(line.split("\t") for line in (LABEL_DIRECTORY / "imagenet_synset_to_lemma.txt").read_text().splitlines())
# All 1,000 equal the id2label of google/vit-base-patch16-224 and of microsoft/resnet-50.
MODEL_NAMES = [LEMMAS[wordnet_id] for wordnet_id in WORDNET_IDS]
DATASET_NAMES = [*MODEL_NAMES[:517], "crane2", *MODEL_NAMES[518:]]  # as in ILSVRC/imagenet-1k
SHORT_NAMES = [name.split(",")[0].replace(" ", "_").lower() for name in MODEL_NAMES]


@pytest.mark.parametrize(
    ("directories", "expected_classes"),
    [
        (["train/cat", "train/dog", "Val/cat"], ["cat", "dog"]),
        (["train", "boat"], ["boat", "train"]),
        (["images"], []),
        (["train/cat", "train/dog", "unlabeled"], None),
        (["train2017", "val2017"], None),
    ],
)
def test_split_directories_are_not_parsed_as_classes(directories, expected_classes, class_directory, small_demo):
    for directory in directories:
        shutil.copytree(class_directory / "red", Path("data", directory))
    load_data = partial(
        load_images, "data", Dataset.from_directory(small_demo).test, streaming=False, always_hold_out=False, seed=0
    )
    if expected_classes is None:
        with pytest.raises(harness.HarnessError, match="splits or classes"):
            load_data()
    else:
        assert load_data().classes == expected_classes


@pytest.mark.parametrize("head_classes", [WORDNET_IDS, MODEL_NAMES, DATASET_NAMES, ["background", *MODEL_NAMES]])
def test_imagenet_classes_match_by_wordnet_id_or_full_name(head_classes):
    assert MODEL_NAMES[0] == "tench, Tinca tinca" and MODEL_NAMES[134] == MODEL_NAMES[517] == "crane"
    offset = len(head_classes) - 1000
    shuffled_indices = random.Random(0).sample(range(1000), 1000)
    underscore_names = [name.replace(" ", "_") for name in DATASET_NAMES]
    name_lists = WORDNET_IDS, MODEL_NAMES, DATASET_NAMES, underscore_names
    cases = [(names, indices) for names in name_lists for indices in (range(1000), [1, 0, *range(2, 1000)], [7, 3])]
    cases.append((DATASET_NAMES, shuffled_indices))
    for names, indices in [*cases, (WORDNET_IDS, shuffled_indices), (WORDNET_IDS, [517, 134, 638])]:
        assert match_classes([names[index] for index in indices], head_classes) == [offset + index for index in indices]


@pytest.mark.parametrize(
    "classes",
    [
        ["crane", "tench"],
        ["crane", MODEL_NAMES[0]],
        SHORT_NAMES,
        ["kite", "balloon"],  # ImageNet's "kite" is a bird
        ["mouse", "hamster"],  # ImageNet's "mouse" is a computer mouse
        ["tench", "n01440764"],
        [*MODEL_NAMES[:999], "my dog"],
        sorted(MODEL_NAMES),  # only the standard order distinguishes the two "crane" classes
        [str(i) for i in range(1000)],
    ],
)
def test_ambiguous_class_names_do_not_match(classes):
    assert [match_classes(classes, head_classes) for head_classes in (WORDNET_IDS, MODEL_NAMES, DATASET_NAMES)] == [
        None
    ] * 3


def test_non_imagenet_classes_match_by_name():
    assert match_classes(["Cat", "dog"], ["dog", "bird", "cat"]) == [2, 0]
    assert match_classes(["cat", "dog"], ["a", "b"]) is None
    assert match_classes(["cat", "dog"], ["dog", "cat", "cat"]) is None


@pytest.mark.parametrize(
    ("head_classes_or_size", "classes", "expected_indices"),
    [
        (MODEL_NAMES, WORDNET_IDS, list(range(1000))),
        (MODEL_NAMES, DATASET_NAMES, list(range(1000))),
        (1000, DATASET_NAMES, list(range(1000))),
        (1000, [WORDNET_IDS[217], WORDNET_IDS[0]], [217, 0]),
        (["cat", "dog"], ["blue", "red"], None),
        (2, ["0", "1"], None),
    ],
)
def test_head_weights_are_retained_only_if_all_classes_match(head_classes_or_size, classes, expected_indices, capsys):
    """`head_classes_or_size` is the class names of a transformers head, or the size of an unnamed timm head."""
    if isinstance(head_classes_or_size, int):
        family, head_attribute, model = "timm-vit", "head", models.create_model("timm-vit", 0)
        model.reset_classifier(head_classes_or_size)
    else:
        family, head_attribute = "vit", "classifier"
        config = transformers.ViTConfig(**models.VIT, id2label=dict(enumerate(head_classes_or_size)))
        model = transformers.ViTForImageClassification(config)
    directory = models.save_model(family, Path("student"), model=model)
    assert (
        isinstance(head_classes_or_size, list)
        or json.loads((directory / "config.json").read_text())["num_classes"] == head_classes_or_size
    )
    student = load_student(find_checkpoint(directory), classes, resolve_device_config("cpu", None), False)
    is_retained = expected_indices is not None
    assert (
        torch.equal(getattr(student.model, head_attribute).weight, getattr(model, head_attribute).weight) == is_retained
    )
    assert student.has_new_head != is_retained and student.head_indices == (expected_indices or [0, 1])
    assert ("replaced by a new one" in capsys.readouterr().err) != is_retained


@pytest.fixture
def load_data(small_demo):
    return partial(
        load_images, "data", Dataset.from_directory(small_demo).test, streaming=False, always_hold_out=False, seed=0
    )


def write_parquet(name, seeds, is_labeled=True, corrupt_seed=None):
    encoded_images = []
    for seed in seeds:
        models.create_image(40, 40, seed).save(buffer := io.BytesIO(), "PNG")
        encoded_images.append({"bytes": buffer.getvalue()[: 60 if seed == corrupt_seed else None]})
    dataset = datasets.Dataset.from_dict({"image": encoded_images}, datasets.Features(image=datasets.Image()))
    if is_labeled:
        dataset = dataset.add_column(
            "label", [seed % 2 for seed in seeds], feature=datasets.ClassLabel(names=["a", "b"])
        )
    dataset.to_parquet(f"data/{name}.parquet")
    return {image["bytes"] for image in encoded_images}


@pytest.mark.parametrize(("is_labeled", "limit", "expected_count"), [(True, 12, 12), (False, 99, 4)])
def test_held_out_stream_images_are_excluded_in_every_worker(is_labeled, limit, expected_count, load_data, monkeypatch):
    monkeypatch.setattr(images_module, "STREAM_HELD_OUT_COUNT", limit)
    monkeypatch.setattr(datasets.config, "SLEEP_TIME_ON_THREADS_SHUTDOWN", 0, raising=False)
    all_images = set().union(
        *(
            write_parquet(f"train-{shard_index:02}", [2 * shard_index, 2 * shard_index + 1], is_labeled)
            for shard_index in range(20)
        )
    )
    splits = load_data(streaming=True, always_hold_out=not is_labeled)
    held_out = {read_image_bytes(row["image"]) for row in splits.held_out}
    assert len(held_out) == expected_count
    # Simulate the transfer to a spawned worker. A real one would take seconds to import its modules.
    unpickled_stream = pickle.loads(pickle.dumps(splits.train))
    loader = torch.utils.data.DataLoader(unpickled_stream, None, num_workers=2)
    assert sorted(read_image_bytes(row["image"]) for row in loader) == sorted(all_images - held_out)


def test_every_file_is_loaded_or_logged_as_skipped(class_directory, load_data, capsys):
    for split in ("train", "val", "test"):
        shutil.copytree(class_directory, Path("data", split))
    shutil.copytree(class_directory / "red", "data/val/green")
    shutil.copy(class_directory / "red/0.JPG", "data/val/loose.jpg")
    for index, suffix in enumerate(("heic", "avif", "jfif", "gif", "ppm")):
        models.create_image(64, 64, 50 + index).save(f"data/train/red/extra.{suffix}")
    for name in ("a.cr2", "b.CR2", "notes", ".hidden.jpg"):
        Path("data/train/red", name).touch()
    splits, stderr = load_data(), capsys.readouterr().err
    assert len(splits.train) == 25
    assert [splits.classes[row["label"]] for row in splits.held_out] == [
        Path(row["image"]["path"]).parent.name for row in splits.held_out
    ]
    assert [Path(row["image"]["path"]).parts[-3] for row in splits.held_out] == ["val"] * 20
    for expected_text in (
        "missing from train/ (green: 10)",
        "no label (1)",
        ".cr2: 2, no suffix: 1",
        "hidden files (1)",
        "not used: test",
    ):
        assert expected_text in stderr


@pytest.mark.parametrize("suffix", ["jpg", "heic", "avif"])
def test_corrupt_held_out_file_raises_with_its_path_before_training(suffix, class_directory, load_data):
    for split in ("train", "val"):
        shutil.copytree(class_directory, Path("data", split))
    models.create_image(90, 70, 50).save(path := Path(f"data/val/red/cut.{suffix}"))
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(harness.HarnessError, match=f"cut.{suffix} is not a readable image"):
        load_data()


@pytest.mark.parametrize(("split", "streaming"), [("validation", False), ("validation", True), ("train", True)])
def test_corrupt_held_out_row_raises_with_its_index_before_training(split, streaming, load_data):
    write_parquet("train", range(10, 14))
    write_parquet(split, range(4), corrupt_seed=2)
    with pytest.raises(harness.HarnessError, match=f"Row 2 of the {split} split of data is not a readable image"):
        load_data(streaming=streaming)
