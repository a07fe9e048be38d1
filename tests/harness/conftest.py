import pytest

import harness
from dataset_builder.build import build
from dataset_builder.study import splits
from dataset_builder.study.tables import read_table
from tests.support.models import PatchEmbedder
from tests.support.study import TEST_IDS, TEST_TABLE

# A model name with CSV formula, HTML, Markdown and LaTeX syntax, which every output format must escape.
INJECTION_NAME = '=1+1</script><img src=x onerror="window.hacked=1">|$\\frac$_&'


@pytest.fixture(scope="session")
def injection_name():
    return INJECTION_NAME


@pytest.fixture(scope="session")
def results(dataset, tiny_vit, tmp_path_factory):
    """A directory with the results of four models, one of them named INJECTION_NAME, and one model's layer curves."""
    output_directory = tmp_path_factory.mktemp("results")
    options = {"dataset": dataset, "out": output_directory, "quick": True, "folds": 3, "ensemble": 1}
    harness.evaluate(tiny_vit, **options)
    for seed, name in enumerate((INJECTION_NAME, "narrow", "wide")):
        harness.evaluate(PatchEmbedder(seed, (8, 2, 40)[seed]), name=name, **options)
    harness.layer_curves(tiny_vit, dataset=dataset, out=output_directory)
    return output_directory


@pytest.fixture(scope="session")
def study_dataset(study, tmp_path_factory):
    """The synthetic dataset, built as if its test table were the published one and one image were missing."""
    study = study.copy_to(tmp_path_factory.mktemp("published") / "study")
    study.get_image_path(TEST_IDS[0]).unlink()
    with pytest.MonkeyPatch.context() as patch:
        table_hash = read_table(study.tables / TEST_TABLE, has_responses=True).compute_content_hash()
        patch.setattr(splits, "TEST_TABLE_HASH", table_hash)
        train_from = study.get_annotations_path("train2017"), study.coco / "train2017"
        options = {"tables": study.tables, "coco": study.coco, "train_from": train_from, "placements": 1}
        return build(study.root.parent / "dataset", allow_partial=True, **options)
