"""The published rows beside a user's results: in the printed result, the comparison and the report."""

import html
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import harness
import object_centricity_auc
from dataset_builder.images import decode_image
from harness.data.split import Dataset, decode_mask
from harness.data.study_models import PUBLISHED_CORRELATION, STUDY_MODELS, compute_study_rank
from harness.scores.catalog import get_score
from tests.support.models import PatchEmbedder

AUC, ACCURACY, RT = STUDY_SCORES = ["object_centricity_study", "grouping_accuracy", "rt_alignment_trialwise"]


@pytest.fixture(scope="module")
def result(study_dataset, injection_name, tmp_path_factory):
    options = {"dataset": study_dataset, "out": tmp_path_factory.mktemp("results"), "name": injection_name}
    return harness.evaluate(PatchEmbedder(), scores=["study", "AUC"], **options)


def replace_estimate(result, name, **fields):
    record = replace(result.records[name], estimate=replace(result.scores[name], **fields))
    return replace(result, records=result.records | {name: record})


def get_study_rows(results, **options):
    table = harness.compare(results, **options).create_tables()[-1]
    assert table.title.startswith("Beside the study's nine")
    return [dict(zip(table.header, cells, strict=True)) for cells in table.format_cells()]


def test_published_values_reproduce_the_published_correlation():
    aucs, alignments = ([model.published[name] for model in STUDY_MODELS] for name in (AUC, RT))
    # The supervised ViTs' alignments tie once rounded. The offset orders them.
    assert stats.spearmanr(aucs, np.array(alignments) + 1e-6 * np.arange(9))[0] == pytest.approx(PUBLISHED_CORRELATION)


@pytest.mark.parametrize(
    ("score_name", "value", "expected_rank"),
    [(AUC, 0.9, 1), (AUC, 0.863, 2), (AUC, 0.853, 2), (AUC, 0.851, 3), (AUC, 0.5, 10), (RT, 0.587, 6), (RT, 0.58, 8)],
)
def test_rank_ties_within_the_published_precision(score_name, value, expected_rank):
    assert compute_study_rank(score_name, value) == expected_rank


def test_score_set_selects_the_three_scores_and_quick_omits_the_trained_one(result, study_dataset):
    assert list(result.scores) == [*STUDY_SCORES, "object_centricity"]
    options = {"dataset": study_dataset, "quick": True, "folds": 2, "ensemble": 1}
    assert list(harness.evaluate(PatchEmbedder(), scores="Study", **options).scores) == [AUC, RT]
    with pytest.raises(harness.HarnessError, match="needs the training split"):
        harness.evaluate(PatchEmbedder(), scores="study,grouping_accuracy", **options)


def test_study_auc_equals_the_metric_on_the_whole_feature_maps(result, study_dataset):
    split, backbone = Dataset.from_directory(study_dataset).test, harness.load_backbone(PatchEmbedder())
    expected = object_centricity_auc.from_features(
        (backbone.features(decode_image(image_bytes)) for image_bytes in split.iter_image_bytes(split.images)),
        [decode_mask(split.masks[image.trial_start][0]) for image in split.images],
        [image.dots[0] for image in split.images],
        stride=backbone.geometry.stride,
        variant="study",
    )
    estimate = result.scores[AUC]
    assert [estimate.value, estimate.low, estimate.high] == pytest.approx(
        [expected[key] for key in ("auc", "auc_low", "auc_high")], abs=1e-4
    )


def test_printed_result_leads_with_the_study_scores_and_their_ranks(result):
    result = replace_estimate(result, AUC, value=0.863, low=0.84, high=0.88)
    lines = str(result).splitlines()
    assert "partial test split" in lines[0] and lines[3].startswith(AUC) and result.study_ranks[AUC] == 2
    assert lines[4].strip() == "rank 2 of 10 among the study's nine (2 to 3 within the interval)"
    assert lines[10].startswith("Other scores") and lines[11].startswith("object_centricity ")


def test_table_sorts_the_result_among_the_labelled_published_rows(result):
    rows = get_study_rows(replace_estimate(result, AUC, value=0.863))
    assert [row["source"] for row in rows] == [
        "the study's",
        "measured, partial test split, self-generated training trials",
        *["the study's"] * 8,
    ]
    assert list(rows[2].values()) == ["DINOv2 ViT-B", "the study's", "–", "0.854", "89.0%", "0.77"]
    assert rows[1]["rank"] == "2" and "AUC" not in rows[1]
    rows = get_study_rows(result, score=RT, columns="AUC")
    assert list(rows[0]) == ["model", "source", "rank", "RT, folds by trial"]
    assert "measured, partial test split" in [row["source"] for row in rows]


@pytest.mark.parametrize("output_format", ["text", "markdown", "latex", "html"])
def test_every_display_format_has_the_published_rows_and_their_source(result, output_format):
    text = harness.compare(result).render(output_format)
    assert all(model.title in text for model in STUDY_MODELS) and "0.895" in text and "poster" in text
    assert output_format != "text" or max(map(len, text.splitlines())) <= 100
    assert output_format not in ("html", "latex") or "<img" not in text


def test_report_has_the_published_rows_only_for_comparable_results(result, results):
    page = harness.report(result.directory.parent, out="study.html").read_text("utf-8")
    assert 'id="study"' in page and "DINOv3 ViT-B" in page and "<img src=x" not in page
    assert "DINOv3 ViT-B" not in harness.report(results, out="other.html").read_text("utf-8")


def test_published_values_never_appear_beside_another_definition(result, study_dataset, dataset):
    options = {"dataset": study_dataset, "out": None}
    trial_ids = Dataset.from_directory(study_dataset).test.read_column("trial_id")
    other_results = [
        result.select_scores(["object_centricity"]),
        harness.evaluate(PatchEmbedder(), scores=AUC, anchor="peripheral", **options),
        harness.evaluate(PatchEmbedder(), scores=RT, folds=3, ensemble=1, **options),
        harness.evaluate(PatchEmbedder(), scores=AUC, dataset=dataset, out=None),  # an edited table
        harness.score(pd.DataFrame({"trial_id": trial_ids, "same": 1}), **options),
    ]
    for other_result in other_results:
        assert not other_result.study_ranks and "nine" not in f"{other_result} {harness.compare(other_result)}"
    assert "DINOv3" not in str(harness.compare(result, score="object_centricity"))
    assert "DINOv3" not in harness.compare(result).render("csv")
    assert len(get_study_rows([result, *other_results])) == 10


def test_default_ranking_includes_results_that_lack_the_study_auc(result, study_dataset):
    earlier_result = harness.evaluate(PatchEmbedder(1), scores="AUC", dataset=study_dataset, out=None)
    assert harness.compare(result).rankings[0].score_name == AUC
    [ranking] = harness.compare([result, earlier_result]).rankings
    assert (ranking.score_name, len(ranking.ranked)) == ("object_centricity", 2)
    earlier_seeds = [replace(earlier_result, run=replace(earlier_result.run, seed=seed)) for seed in range(3)]
    assert harness.compare([result.select_scores([AUC]), *earlier_seeds]).rankings[0].score_name == AUC
    with pytest.raises(harness.HarnessError, match=f"None of these results has {AUC}"):
        harness.compare(earlier_result, columns="study")


def test_rows_with_different_training_splits_each_show_their_accuracy(result):
    train_split = replace(result.dataset.splits["train"], origin="study", content_hash="published")
    other_result = replace(result, model=replace(result.model, name="other", revision="other", fingerprint=None))
    other_result = other_result.replace_training_split(train_split).add_record(
        get_score(ACCURACY), estimate=replace(result.scores[ACCURACY], value=0.987)
    )
    rows = {row["source"]: row["grouping accuracy"] for row in get_study_rows([result, other_result], columns="study")}
    assert rows["measured, partial test split"].startswith("98.7%")
    assert rows["measured, partial test split, self-generated training trials"] == get_score(ACCURACY).format_value(
        result.scores[ACCURACY]
    )


def test_report_summary_names_only_the_study_scores_and_their_deviations(result, study_dataset):
    page = harness.report(result.directory, dataset=study_dataset, out="report.html").read_text("utf-8")
    note = html.unescape(page.partition('<p class="paper">')[2].partition("</p>")[0])
    assert all(f"“{get_score(name).title}”" in note for name in STUDY_SCORES) and "“AUC”" not in note
    assert "partial test split" in note and "<small>compares with the paper</small>" in page
