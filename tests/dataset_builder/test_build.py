import hashlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import datasets
import numpy as np
import pytest
from PIL import Image

import harness
from dataset_builder.build import build
from dataset_builder.errors import DatasetError
from dataset_builder.storage import directory, parquet
from dataset_builder.storage.manifest import read_manifest, verify_files
from dataset_builder.study import published_files
from dataset_builder.study.splits import UNPUBLISHED_ANNOTATIONS
from tests.support import models
from tests.support.commands import kill_when
from tests.support.models import PatchEmbedder
from tests.support.study import TEST_TABLE, TRAIN_TABLE, write_xls


@pytest.fixture
def study_copy(study, tmp_path):
    return study.copy_to(tmp_path / "study")


def build_and_read_manifest(study, output_directory="two-dot-grouping", **options):
    return read_manifest(build(output_directory, tables=study.tables, coco=study.coco, **options))


def read_all_files(root):
    return {path.relative_to(root): path.read_bytes() for path in Path(root).rglob("*") if path.is_file()}


def test_load_dataset_works_without_importing_this_project(dataset, tmp_path):
    code = (
        "import sys, datasets; d = datasets.load_dataset('two-dot-grouping', cache_dir=sys.argv[1]);"
        "assert d.num_rows == {'test': 96, 'train': 208} and d['test'][0]['image'].size == (448, 336);"
        "assert not {'dataset_builder', 'harness'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], cwd=dataset.parent, check=True)


def test_rows_contain_the_table_values_and_the_original_image_bytes(study, dataset, tmp_path):
    splits = datasets.load_dataset(str(dataset), cache_dir=str(tmp_path))
    test_split = splits["test"].cast_column("image", datasets.Image(decode=False))
    for row, cells in zip(test_split, study.test_rows[1:], strict=True):
        assert row["image"]["bytes"] == study.get_image_path(cells[1]).read_bytes()
        assert (row["image_id"], row["label"], row["distance"]) == (cells[1], cells[3] == "same", cells[4])
        assert row["rt_mean_ms"] == pytest.approx(np.mean([rt_ms for rt_ms in cells[13::2] if rt_ms != -1]))
        assert row["center_mask"].getpixel(row["center_xy"])
        assert row["center_mask" if row["label"] else "other_mask"].getpixel(row["peripheral_xy"])
        assert row["license"] == "Test licence"
    assert [splits["train"][0][name] for name in ("rt_ms", "rt_mean_ms", "center_mask", "license")] == [None] * 4
    assert "| test | 96 | 24 | 0 |" in (dataset / "README.md").read_text()


def test_every_image_is_stored_once(study, dataset):
    image_byte_count = sum(path.stat().st_size for path in study.coco.rglob("*.jpg"))
    assert sum(map(len, read_all_files(dataset).values())) < 1.2 * image_byte_count


def test_the_content_hash_is_independent_of_sharding(study, dataset, monkeypatch, tmp_path):
    monkeypatch.setattr(parquet, "ROW_GROUP_BYTES", 1)
    monkeypatch.setattr(parquet, "ROW_GROUPS_PER_FILE", 5)
    info = build_and_read_manifest(study, train=False)["test"]
    assert len(info.file_checksums) == 5 and info.content_hash == read_manifest(dataset)["test"].content_hash
    assert datasets.load_dataset("two-dot-grouping", cache_dir=str(tmp_path))["test"]["trial_id"] == list(range(96))


def test_missing_images_stop_the_build_or_make_it_partial(study_copy):
    for image_id in (1001, 1002):
        study_copy.get_image_path(image_id).unlink()
    with pytest.raises(DatasetError, match=r"2 of the 24 images are missing.*--allow-partial"):
        build_and_read_manifest(study_copy, train=False)
    assert not list(Path().iterdir())
    info = build_and_read_manifest(study_copy, train=False, allow_partial=True)["test"]
    assert (info.trial_count, info.missing_image_count) == (88, 2)
    assert "This dataset is partial" in Path("two-dot-grouping/README.md").read_text()


def resize_image(study_copy):
    Image.open(study_copy.get_image_path(1020)).resize((400, 300)).save(study_copy.get_image_path(1020))


def truncate_image(study_copy):
    study_copy.get_image_path(1020).write_bytes(study_copy.get_image_path(1020).read_bytes()[:9000])


def reorder_annotations(study_copy):
    annotations = json.loads(study_copy.get_annotations_path().read_text())
    study_copy.get_annotations_path().write_text(
        json.dumps(annotations | {"annotations": annotations["annotations"][::-1]})
    )


def write_invalid_row(study_copy):
    study_copy.test_rows[7][4] = "middling"
    write_xls(study_copy.tables / TEST_TABLE, study_copy.test_rows)


@pytest.mark.parametrize(
    ("corrupt_input", "expected_message"),
    [
        (resize_image, "1020.jpg.*400 × 300"),
        (truncate_image, "1020.jpg"),
        (reorder_annotations, "outside its"),
        (write_invalid_row, "row 8"),
    ],
)
def test_a_failed_build_names_its_cause_and_preserves_the_previous_dataset(
    study_copy, dataset, corrupt_input, expected_message
):
    shutil.copytree(dataset, "two-dot-grouping")
    corrupt_input(study_copy)
    with pytest.raises(DatasetError, match=expected_message):
        build_and_read_manifest(study_copy)
    assert read_all_files("two-dot-grouping") == read_all_files(dataset)
    assert [path.name for path in Path().iterdir()] == ["two-dot-grouping"]


def test_a_killed_build_preserves_the_previous_dataset_and_the_next_one_cleans_up(study, dataset):
    shutil.copytree(dataset, "out")
    code = (
        "import sys, time; from dataset_builder import build; from dataset_builder.storage import directory; "
        "directory.write_manifest = lambda *_: time.sleep(99);"
        "build.build('out', tables=sys.argv[1], coco=sys.argv[2])"
    )
    kill_when(
        lambda: any(Path().glob(".out.building/*/data/*")), [sys.executable, "-c", code, study.tables, study.coco]
    )
    assert read_all_files("out") == read_all_files(dataset)
    Path("out/notes.txt").write_text("mine")
    assert list(build_and_read_manifest(study, "out")) == ["test", "train"]
    assert [path.name for path in Path().iterdir()] == ["out"] and len(list(Path("out/data").iterdir())) == 4
    assert Path("out/notes.txt").read_text() == "mine"


@pytest.mark.parametrize("move_count", [0, 1, 2])
def test_an_interruption_while_replacing_leaves_a_complete_dataset(
    study_copy, dataset, move_count, monkeypatch, tmp_path
):
    shutil.copytree(dataset, "out")
    study_copy.get_image_path(1001).unlink()
    original_replace, moved_paths = Path.replace, []

    def replace_or_interrupt(source, target):
        if len(moved_paths) == move_count:
            raise KeyboardInterrupt
        moved_paths.append(original_replace(source, target))

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(directory.Path, "replace", replace_or_interrupt)
        build_and_read_manifest(study_copy, "out", allow_partial=True)
    for info in read_manifest(Path("out")).values():
        verify_files(Path("out"), info)
    assert datasets.load_dataset("out", cache_dir=str(tmp_path))["test"].num_rows in (92, 96)


def test_existing_directory_without_a_manifest_is_not_overwritten(study):
    Path("mine").mkdir()
    Path("mine/README.md").write_text("my notes")
    with pytest.raises(DatasetError, match="already exists and was not modified"):
        build_and_read_manifest(study, "mine")
    assert read_all_files("mine") == {Path("README.md"): b"my notes"}


def test_invalid_training_rows_are_dropped_up_to_one_percent(study_copy):
    study_copy.train_rows[3][6] = "[448, 1]"
    study_copy.train_rows[40][7] = "[-3, 5]"
    study_copy.train_rows[50][7] = "[20.5, 31.0]"
    write_xls(study_copy.tables / TRAIN_TABLE, study_copy.train_rows)
    info = build_and_read_manifest(study_copy)["train"]
    assert (info.trial_count, info.dropped_counts) == (
        206,
        {"invalid rows": 1, "rows with a dot outside the photograph": 1},
    )
    study_copy.train_rows[90][4] = ""
    write_xls(study_copy.tables / TRAIN_TABLE, study_copy.train_rows)
    with pytest.raises(DatasetError, match="3 of the 208 training rows"):
        build_and_read_manifest(study_copy)


def test_training_sizes_are_the_stored_image_sizes(study_copy, tmp_path):
    assert "img_shape" not in study_copy.train_rows[0]
    exif = Image.Exif()
    exif[274] = 6
    Image.open(study_copy.get_image_path(2000)).save(study_copy.get_image_path(2000), exif=exif)
    Image.open(study_copy.get_image_path(2001)).convert("CMYK").resize((500, 375)).save(study_copy.get_image_path(2001))
    # Append duplicates of the first image's rows, so that its rows are not adjacent.
    write_xls(study_copy.tables / TRAIN_TABLE, study_copy.train_rows + study_copy.train_rows[1:5])
    assert build_and_read_manifest(study_copy)["train"].trial_count == 212
    rows = datasets.load_dataset("two-dot-grouping", cache_dir=str(tmp_path))["train"]
    assert rows["image_id"][:21] == [2000] * 20 + [2001]
    for row, size in ((rows[0], (448, 336)), (rows[20], (500, 375))):
        stored_image = Image.open(study_copy.get_image_path(row["image_id"]))
        assert (row["width"], row["height"]) == size and np.array_equal(row["image"], stored_image.convert("RGB"))


def test_upscaled_training_images_are_rejected(study_copy):
    Image.open(study_copy.get_image_path(2001)).resize((896, 672)).save(study_copy.get_image_path(2001))
    with pytest.raises(DatasetError, match=r"2001\.jpg: the image size is 896 × 672"):
        build_and_read_manifest(study_copy)


def test_unpublished_annotations_are_recorded_as_a_deviation(study, dataset, monkeypatch):
    assert read_manifest(dataset)["test"].deviations == [UNPUBLISHED_ANNOTATIONS]
    assert UNPUBLISHED_ANNOTATIONS in (dataset / "README.md").read_text()
    assert (
        UNPUBLISHED_ANNOTATIONS in harness.evaluate(PatchEmbedder(), dataset=dataset, quick=True, folds=13).departures()
    )
    monkeypatch.setattr(
        published_files, "ANNOTATIONS_MD5", hashlib.md5(study.get_annotations_path().read_bytes()).hexdigest()
    )
    assert build_and_read_manifest(study, train=False)["test"].deviations == []


def test_tilde_is_expanded_in_every_path(study_copy, monkeypatch):
    monkeypatch.setenv("HOME", str(study_copy.root))
    train_from = "~/coco/annotations/instances_train2017.json", "~/coco/train2017"
    build("~/ds", tables="~/tables", coco="~/coco", train_from=train_from)
    models.save_model("vit", study_copy.root / "model")
    result = harness.evaluate("~/model", dataset="~/ds", out="~/results", quick=True, folds=13)
    modified_time_ns = (result.directory / "result.json").stat().st_mtime_ns
    harness.evaluate("~/model", dataset="~/ds", out="~/results", quick=True, folds=13)
    assert (result.directory / "result.json").stat().st_mtime_ns == modified_time_ns
    assert harness.report("~/results") == study_copy.root / "results/report.html"
    harness.report("~/results", out="~/r.html", dataset="~/ds", figures="~/figures")
    harness.explain("~/model", "~/coco/val2017/000000001000.jpg", out="~/map.png")
    assert all((study_copy.root / name).exists() for name in ("r.html", "figures/roc.pdf", "map.png"))
    assert not list(Path().iterdir())


def test_a_newer_format_and_changed_files_are_rejected(dataset):
    dataset_copy = Path(shutil.copytree(dataset, "copy"))
    info = read_manifest(dataset_copy)["test"]
    (dataset_copy / next(iter(info.file_checksums))).write_bytes(b"other")
    with pytest.raises(DatasetError, match="has changed"):
        verify_files(dataset_copy, info)
    (dataset_copy / "two-dot.json").write_text('{"format_version": 99}')
    with pytest.raises(DatasetError, match="Upgrade"):
        read_manifest(dataset_copy)
