"""Stored files are not lost, and those that are meant to be shared contain no directory names."""

import os
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

import harness
from dataset_builder.build import build
from dataset_builder.errors import DatasetError
from harness.cli import main
from tests.support import models
from tests.support.models import PatchEmbedder


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def save_weights(path, seed, time=None, **metadata):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    torch.save({"model": models.create_model("vit", seed).state_dict(), **metadata}, path)
    os.utime(path, time and (time, time))
    return str(path)


@pytest.fixture
def evaluate_weights(tiny_vit, small_demo):
    def evaluate(*paths):
        arguments = ["--dataset", str(small_demo), "--scores", "AUC", "--weights", *paths]
        assert main(["evaluate", str(tiny_vit), *arguments]) == 0
        return harness.to_dataframe("results")

    return evaluate


@pytest.mark.parametrize("damage", ["deleted file", "edited name"])
def test_a_damaged_result_is_not_overwritten(small_demo, damage):
    first = harness.evaluate(PatchEmbedder(), name="mine", dataset=small_demo, scores="object_centricity")
    if damage == "deleted file":
        (first.directory / "affinity.npz").unlink()
    else:
        (path := first.directory / "result.json").write_text(path.read_text().replace('"mine"', '"other"'))
    files = read_files(first.directory)
    second = harness.evaluate(PatchEmbedder(), name="mine", dataset=small_demo, scores="object_centricity_study")
    assert second.directory != first.directory and read_files(first.directory) == files


def test_score_names_the_columns_that_it_does_not_use(dataset, capsys):
    result = harness.score(
        pd.DataFrame({"trial_id": range(96), "rt": range(96), "same": [0.2, 0.7] * 48}), dataset=dataset
    )
    assert "not scored: rt" in str(result) and "not scored: rt" in capsys.readouterr().err


def test_a_build_without_training_split_does_not_delete_an_existing_one(dataset, study):
    files = read_files(shutil.copytree(dataset, "two-dot-grouping"))
    with pytest.raises(DatasetError, match="would delete"):
        build(tables=study.tables, coco=study.coco, train=False)
    assert read_files("two-dot-grouping") == files


def test_a_build_into_the_working_directory_keeps_that_directory(study):
    build(".", tables=study.tables, coco=study.coco, train=False)
    assert Path("two-dot.json").is_file() and Path.cwd().is_dir()


def test_a_linked_cache_section_is_cleared(small_demo, cache, tmp_path):
    harness.evaluate(PatchEmbedder(), dataset=small_demo, scores="AUC")
    [section] = cache.glob("*features*")
    section.symlink_to(section.rename(tmp_path / "disk"))
    assert main(["cache", "--clear"]) == 0 and section.is_symlink() and not any(section.iterdir())


def test_a_figure_export_leaves_no_stale_figure_and_keeps_edited_captions(results, small_demo):
    assert main(["report", str(results), "--out", "first.html", "--figures", "figures"]) == 0
    earlier_names = {path.name for path in Path("figures").iterdir()}
    (captions := Path("figures/captions.txt")).write_text(edited_text := captions.read_text() + "My caption.\n")
    Path("figures/mine.pdf").write_text("mine")
    harness.layer_curves(models.create_model("vit"), dataset=small_demo, out="other")
    assert main(["report", "other", "--figures", "figures"]) == 0
    names = {path.name for path in Path("figures").iterdir()} - {"captions.txt", "captions-edited-1.txt", "mine.pdf"}
    assert names < earlier_names - {"captions.txt"} and names <= set(captions.read_text().splitlines())
    assert Path("figures/captions-edited-1.txt").read_text() == edited_text and Path("figures/mine.pdf").exists()


@pytest.mark.parametrize("metadata", [{}, {"epoch": 3}])
def test_a_result_contains_no_directory_name_and_still_finds_its_dataset(small_demo, tiny_vit, metadata):
    directory = shutil.copytree(small_demo, "users/alice/secret-study/trials")
    weights = save_weights("alice/checkpoints/last.pth", 1, **metadata)
    result = harness.evaluate(tiny_vit, weights=weights, dataset=directory, scores="AUC")
    for path, content in read_files(result.directory).items():
        assert not any(
            name.encode() in bytes(path.relative_to(path.parents[1])) + content for name in ("alice", "secret")
        )
    assert main(["report", "results"]) == 0 and "was not found" not in Path("results/report.html").read_text("utf-8")


def test_a_last_checkpoint_joins_the_run_of_its_directory(evaluate_weights):
    table = evaluate_weights(
        save_weights("a/checkpoint1.pth", 1),
        save_weights("a/last.pth", 2, epoch=2),
        save_weights("b/last.pth", 3, epoch=2),
    )
    assert dict(zip(table.model, table.run, strict=True)) == {
        "a/checkpoint1.pth": "a",
        "a/last.pth": "a",
        "b/last.pth": "run",
    }


def test_a_second_training_in_the_directory_of_a_deleted_one_is_another_run(evaluate_weights):
    evaluate_weights(*(save_weights(f"a/step_{step}.pth", step, time=step) for step in (10, 50)))
    shutil.rmtree("a")
    evaluate_weights(save_weights("a/step_15.pth", 15, time=115))
    Path("a/step_15.pth").unlink()  # as with save_total_limit
    table = evaluate_weights(save_weights("a/step_30.pth", 30, time=130))
    assert table.groupby("run").step.agg(list).to_dict() == {"a #1": [10, 50], "a #2": [15, 30]}


def test_checkpoints_that_were_copied_in_any_order_are_one_run(evaluate_weights):
    evaluate_weights(save_weights("a/step_50.pth", 50, time=1))
    assert set(evaluate_weights(save_weights("a/step_10.pth", 10, time=2)).run) == {"a"}
