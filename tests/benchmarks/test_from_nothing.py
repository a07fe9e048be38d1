"""The end-to-end benchmark, with a small mirror."""

import sys

import pytest

from benchmarks.from_nothing import run_benchmark
from tests.support.study import TEST_TABLE


@pytest.mark.skipif(sys.platform != "linux", reason="reads memory use from /proc")
def test_killed_run_resumes_without_refetching_and_scores_grouping_accuracy(study, cache):
    mirror_size = {"training_images": 120, "annotated_images": 100, "archive_bytes": 20_000_000}
    measurements = run_benchmark(cache, study.tables / TEST_TABLE, ["--folds", "3", "--ensemble", "1"], **mirror_size)
    assert "grouping_accuracy" in measurements.scores and not measurements.refetched_files
    assert measurements.row_counts == {"test": 96, "train": 476} and measurements.usable_row_count == 476
    assert measurements.first_score_mb < 6 and measurements.peak_gb < 3
