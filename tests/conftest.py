import os
from pathlib import Path

import pytest
from hypothesis import settings

from dataset_builder.build import build
from dataset_builder.demo import build_demo
from tests.support import models
from tests.support.servers import find_closed_port
from tests.support.study import write_study

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    """Start the slow real-data tests first, so that the other workers run the rest in parallel."""
    items.sort(key=lambda item: item.path.parent.name != "real_data")


@pytest.fixture(scope="session", autouse=True)
def _no_publishers(tmp_path_factory):
    """Point the download URLs at a closed loopback port, and the cache at a temporary directory."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("TWO_DOT_TABLES_URL", "TWO_DOT_COCO_URL"):
            patch.setenv(name, f"http://127.0.0.1:{find_closed_port()}")
        patch.setenv("TWO_DOT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Give each test an empty working directory and an empty cache."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("TWO_DOT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def study(tmp_path_factory):
    """Return synthetic files in the study's formats, with simulated reaction times."""
    return write_study(tmp_path_factory.mktemp("study"))


@pytest.fixture(scope="session")
def dataset(study, tmp_path_factory):
    return build(tmp_path_factory.mktemp("built") / "two-dot-grouping", tables=study.tables, coco=study.coco)


@pytest.fixture(scope="session")
def small_demo(tmp_path_factory):
    return build_demo(tmp_path_factory.mktemp("demo") / "demo", test_images=6, train_images=0)


@pytest.fixture(scope="session")
def tiny_vit(tmp_path_factory):
    return models.save_model("vit", tmp_path_factory.mktemp("models") / "tiny-vit")


@pytest.fixture(scope="session")
def real_data():
    if not (directory := os.environ.get("TWO_DOT_TEST_DATA")):
        pytest.skip("needs the study's data and Hub checkpoints: set TWO_DOT_TEST_DATA (see docs/development.md)")
    assert Path(directory, "tables").is_dir(), f"TWO_DOT_TEST_DATA={directory} has no tables/"
    return Path(directory)
