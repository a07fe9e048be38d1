"""Check the study's tables, COCO's images and real checkpoints against reference values."""

import numpy as np
import pytest
from PIL import Image, ImageOps
from sklearn.metrics import roc_curve

import harness
import noise_normalized_spearman
from dataset_builder.build import build
from dataset_builder.near_duplicates import CroppedDuplicateIndex, NearDuplicateIndex, decode_preview
from dataset_builder.storage.manifest import read_manifest
from dataset_builder.study.published_files import TABLE_FILE_NAMES, is_published_table
from dataset_builder.study.raw_log import read_correctness
from dataset_builder.study.tables import read_table
from harness.analysis.diagnosis import diagnose_split
from harness.data.split import Dataset

RAW_LOG = "raw/trial_v3_tosubj77.xls"


@pytest.fixture(scope="module")
def dataset_directory(real_data, tmp_path_factory):
    train_from = real_data / "pool/instances.json", real_data / "pool/images"
    output_directory = tmp_path_factory.mktemp("real") / "two-dot-grouping"
    return build(
        output_directory,
        tables=real_data / "tables",
        coco=real_data / "coco",
        raw_log=real_data / RAW_LOG,
        train_from=train_from,
        allow_partial=True,
    )


def test_complete_test_table_matches_the_reference_statistics(real_data):
    path = real_data / "tables" / TABLE_FILE_NAMES["test"]
    table = read_table(path, has_responses=True)
    trials = [row.trial for row in table.rows]
    rts_ms = np.array([trial.rt_ms for trial in trials], float)
    response_counts = (~np.isnan(rts_ms)).sum(axis=1)
    assert is_published_table(path, "test") and rts_ms.shape == (1020, 72) and len(table.group_by_image()) == 255
    assert (
        response_counts.sum(),
        response_counts.min(),
        response_counts.max(),
        np.nanmin(rts_ms),
        np.nanmax(rts_ms),
    ) == (15480, 3, 26, 5, 4623)
    condition_means_ms = [
        np.nanmean(rts_ms[[(trial.is_same, trial.distance) == (is_same, distance) for trial in trials]], axis=1).mean()
        for is_same in (True, False)
        for distance in ("close", "far")
    ]
    assert condition_means_ms == pytest.approx([841.74, 873.82, 921.88, 922.24], abs=0.005)
    scores = noise_normalized_spearman.compute(predictions=[not trial.is_same for trial in trials], references=rts_ms)
    assert scores["noise_ceiling"] == pytest.approx(0.417, abs=0.007)
    assert scores["noise_normalized_spearman"] == pytest.approx(0.59, abs=0.015)
    within_scores = noise_normalized_spearman.compute(
        predictions=[not trial.is_same for trial in trials], references=rts_ms, within_participant=True
    )
    assert within_scores["noise_ceiling"] == pytest.approx(0.56, abs=0.007)


def test_the_raw_log_agrees_with_the_test_table(real_data):
    table = read_table(real_data / "tables" / TABLE_FILE_NAMES["test"], has_responses=True)
    correct = np.array(list(read_correctness(real_data / RAW_LOG, table).values()), float)
    has_answer = ~np.isnan(correct)
    assert (has_answer.any(axis=0).sum(), has_answer.sum(), (correct == 0).sum()) == (31, 7442, 624)


def test_trial_properties_and_errors_match_the_reference_values(dataset_directory):
    diagnosis = diagnose_split([], Dataset.from_directory(dataset_directory).test)
    for name, expected_values in {
        "narrowest_part": [-0.42],
        "center_edge_distance": [-0.37, -0.14],
        "peripheral_edge_distance": [-0.17, -0.20],
        "same_category": [0.05, -0.15],
        "strongest_edge": [0.15, -0.09],
        "color_difference": [0.12, 0.02],
    }.items():
        values = [value for (key, _), value in diagnosis.time_correlations.items() if key == name]
        assert values == pytest.approx(expected_values, abs=0.05), name
    accuracies = [
        entry.estimate.value
        for entry in diagnosis.estimates
        if (entry.group.property, entry.group.label, entry.measure) == ("same_category", "different", "accuracy")
    ]
    assert accuracies == pytest.approx([0.93, 0.90], abs=0.005)


def test_training_table_reader_accepts_the_published_format(real_data):
    table = read_table(real_data / "tables/test_data_grouping.xls", has_responses=False)
    assert (len(table.rows), table.row_errors) == (1020, [])


def test_test_split_has_the_expected_counts_and_file_size(real_data, dataset_directory):
    info = read_manifest(dataset_directory)["test"]
    assert (info.origin, info.trial_count, info.image_count, info.missing_image_count) == ("study", 880, 220, 35)
    image_byte_count = sum(path.stat().st_size for path in (real_data / "coco/val2017").iterdir())
    assert sum((dataset_directory / name).stat().st_size for name in info.file_checksums) < 1.2 * image_byte_count


def test_generated_trials_are_balanced_and_distance_does_not_predict_the_label(dataset_directory):
    split = Dataset.from_directory(dataset_directory).train
    assert len(split.images) > 470 and len(set(np.bincount(split.condition_indices))) == 1
    assert "test photographs" not in split.info.dropped_counts
    false_positive_rates, true_positive_rates, _ = roc_curve(split.labels, split.read_column("distance_px"))
    assert 0.5 + np.abs(true_positive_rates - false_positive_rates).max() / 2 < 0.52


def test_every_test_image_is_matched_after_downscaling_and_recompression(real_data, tmp_path):
    paths = sorted((real_data / "coco/val2017").iterdir())
    duplicate_index = NearDuplicateIndex(decode_preview(path.read_bytes()) for path in paths)
    for path in paths:
        Image.open(path).resize((160, 160)).save(tmp_path / "copy.jpg", quality=40)
        assert decode_preview((tmp_path / "copy.jpg").read_bytes()) in duplicate_index, path


def test_cropped_and_letterboxed_test_images_are_matched_and_other_images_are_not(real_data):
    images = [decode_preview(path.read_bytes()) for path in sorted((real_data / "coco/val2017").iterdir())]
    duplicate_index = CroppedDuplicateIndex(images[:110])
    for index, image in enumerate(images):
        square = ImageOps.fit(image, (256, 256))
        for copy in (square, square.crop((16, 16, 240, 240)), ImageOps.pad(image, (256, 256))):
            assert (copy in duplicate_index) == (index < 110)


def test_dinov2_small_reaches_the_reference_values(dataset_directory):
    scores = harness.evaluate("facebook/dinov2-small", dataset=dataset_directory, quick=True, dtype="float32").scores
    assert scores["object_centricity"].value == pytest.approx(0.8840, abs=0.002)
    assert scores["grouping_accuracy_cv"].value >= 0.83
    assert scores["object_centricity_matched"].value == pytest.approx(0.835, abs=0.003)
    assert scores["rt_alignment"].value == pytest.approx(0.52, abs=0.02)
    assert scores["rt_alignment_context"].value >= 0.74


@pytest.mark.parametrize(
    ("model_id", "shape", "normalization_mean"),
    [
        ("facebook/dinov2-base", (10, 15, 768), 0.485),
        ("facebook/vit-mae-base", (9, 13, 768), 0.485),
        ("google/vit-base-patch16-224", (9, 13, 768), 0.5),
        ("microsoft/resnet-50", (9, 13, 2048), 0.485),
        ("timm/resnet18.a1_in1k", (9, 13, 512), 0.485),
        ("facebook/detr-resnet-50", (9, 13, 2048), 0.485),
    ],
)
def test_real_checkpoints_pass_the_self_check(real_data, model_id, shape, normalization_mean):
    backbone = harness.load_backbone(model_id)
    grayscale_image = Image.open(real_data / "coco/val2017/000000431848.jpg").resize((203, 140))
    assert (
        backbone.features(grayscale_image).shape == shape
        and backbone.network.normalization.mean[0] == normalization_mean
    )
