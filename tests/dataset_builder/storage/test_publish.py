import io
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import yaml
from huggingface_hub import DatasetCard, constants

import harness
from dataset_builder.build import build
from dataset_builder.common.text import escape_markdown
from dataset_builder.errors import DatasetError
from dataset_builder.storage.publish import publish_dataset
from harness.cli import main
from tests.support.hub import REPO_ID, serve_hub
from tests.support.models import PatchEmbedder
from tests.support.servers import serve_files
from tests.support.study import TEST_IDS, TRAIN_IDS


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serve_hub() as server:
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", server.url)
        monkeypatch.setenv("HF_TOKEN", "hf_loopback")
        yield server


@pytest.fixture
def coco_server(study, monkeypatch):
    paths = map(study.get_image_path, [*TEST_IDS, *TRAIN_IDS])
    with serve_files({f"/{path.parent.name}/{path.name}": path for path in paths}) as server:
        monkeypatch.setenv("TWO_DOT_COCO_URL", server.url)
        yield server


def evaluate_on(dataset, **options):
    return harness.evaluate(PatchEmbedder(), dataset=dataset, out=None, **{"scores": "AUC"} | options)


def test_upload_is_private_and_includes_only_built_files(hub, dataset):
    dataset_copy = Path(shutil.copytree(dataset, "copy"))
    (dataset_copy / "secret.txt").write_text("mine")
    assert publish_dataset(dataset_copy, REPO_ID).endswith("(private)") and hub.is_private
    expected_files = {path.relative_to(dataset).as_posix(): path.read_bytes() for path in dataset.rglob("*.*")}
    assert hub.files == expected_files | {"two-dot.json": hub.files["two-dot.json"]}


def test_a_second_upload_deletes_outdated_data_files_but_no_split(hub, dataset, small_demo):
    publish_dataset(small_demo, REPO_ID)
    publish_dataset(dataset, REPO_ID)
    with pytest.raises(DatasetError, match="has a training split"):
        publish_dataset(small_demo, REPO_ID)
    assert set(hub.files) == {path.relative_to(dataset).as_posix() for path in dataset.rglob("*.*")}


def test_card_edits_on_the_hub_survive_later_uploads_and_local_deletions_apply(hub, small_demo):
    card_path = Path(shutil.copytree(small_demo, "copy"), "README.md")
    card_path.write_text((original_text := card_path.read_text("utf-8")) + "A local draft.\n", "utf-8")
    publish_dataset("copy", REPO_ID)
    hub.files["README.md"], hub.commit = hub.files["README.md"].replace(b"## Use", b"On the Hub.\n\n## Use"), "1" * 40
    card_path.write_text(original_text, "utf-8")
    for _ in range(2):
        publish_dataset("copy", REPO_ID)
        assert hub.files["README.md"].count(b"On the Hub.") == 1 and b"draft" not in hub.files["README.md"]


def test_images_are_not_added_to_a_repository_without_images(hub, dataset):
    publish_dataset(dataset, REPO_ID, without_images=True)
    with pytest.raises(DatasetError, match="was published with --without-images"):
        publish_dataset(dataset, REPO_ID)


@pytest.mark.parametrize(
    ("is_private", "files", "expected_message"),
    [(False, {}, "is public"), (True, {"a.csv": b"1"}, "not a two-dot dataset")],
)
def test_upload_to_a_public_or_unrelated_repository_is_rejected(hub, dataset, is_private, files, expected_message):
    hub.is_private, hub.files = is_private, dict(files)
    with pytest.raises(DatasetError, match=expected_message):
        publish_dataset(dataset, REPO_ID)
    assert hub.files == files


def test_a_dry_run_lists_the_files_and_sends_nothing(hub, dataset, capsys):
    shutil.copytree(dataset, "two-dot-grouping")
    assert main(["publish", REPO_ID, "--without-images", "--dry-run"]) == 0 and not hub.requests
    listed_paths = {line.split()[-1] for line in capsys.readouterr().out.splitlines()[1:]}
    publish_dataset(dataset, REPO_ID, without_images=True)
    assert listed_paths == set(hub.files)


def test_a_dataset_without_images_is_completed_from_coco_and_scores_identically(hub, dataset, coco_server):
    publish_dataset(dataset, REPO_ID, without_images=True)
    for name in (name for name in hub.files if name.startswith(("data/test", "data/train"))):
        assert not any(pq.read_table(io.BytesIO(hub.files[name]))["image"].to_pylist())
    assert evaluate_on(REPO_ID).dataset.location == REPO_ID
    assert not any("train2017" in path for path, _ in coco_server.requests)
    actual, expected = (evaluate_on(source, scores=["AUC", "grouping_accuracy"]) for source in (REPO_ID, dataset))
    assert actual.metrics() == expected.metrics() and actual.test_hash == expected.test_hash
    assert harness.load_dataset(dataset=REPO_ID, split="test")[0]["image"].mode == "RGB"


def test_completion_rejects_a_different_image(hub, dataset, study, coco_server):
    publish_dataset(dataset, REPO_ID, without_images=True)
    path = study.get_image_path(TEST_IDS[0])
    coco_server.files[f"/val2017/{path.name}"] = path.read_bytes() + b"changed"
    with pytest.raises(DatasetError, match="not the image that the dataset was built with"):
        evaluate_on(REPO_ID)


def test_images_cannot_be_withdrawn_from_a_repository_or_omitted_if_coco_lacks_them(hub, dataset, small_demo):
    publish_dataset(dataset, REPO_ID)
    with pytest.raises(DatasetError, match="history would still serve"):
        publish_dataset(dataset, REPO_ID, without_images=True)
    with pytest.raises(DatasetError, match="requires COCO's images"):
        publish_dataset(small_demo, REPO_ID, without_images=True, dry_run=True)


def test_model_index_names_the_published_configuration_and_commit(hub, dataset, small_demo):
    publish_dataset(dataset, REPO_ID)
    [entry] = yaml.safe_load(harness.model_index(evaluate_on(dataset), REPO_ID))["model-index"][0]["results"]
    assert (entry["dataset"]["type"], entry["dataset"]["revision"]) == (REPO_ID, hub.commit)
    configurations = DatasetCard(hub.files["README.md"].decode()).data.configs
    assert entry["dataset"]["config"] in [configuration["config_name"] for configuration in configurations]
    with pytest.raises(harness.HarnessError, match="other test trials"):
        harness.model_index(evaluate_on(small_demo), REPO_ID)


@pytest.mark.parametrize("format_version", [1, 3])
def test_card_edits_survive_rebuilds(study, format_version):
    options = {"tables": study.tables, "coco": study.coco}
    if format_version == 1:
        shutil.copytree(Path(__file__).parents[2] / "stored/v1/dataset", "built")
    else:
        build("built", train=False, **options)
    card = DatasetCard.load(path := Path("built/README.md"))
    card.data.license, card.data.language = "cc-by-nc-4.0", ["en"]
    card.text = card.text.replace("## Fields", "Our licence notes.\n\n## Fields") + "\nA closing note.\n"
    path.write_text(str(card).replace("---\n", "---\n# A comment.\n", 1), "utf-8")
    for _ in range(2):
        card = DatasetCard.load(build("built", **options) / "README.md")
        assert (card.data.license, card.data.language) == ("cc-by-nc-4.0", ["en"])
        for text in ("Our licence notes.", "A closing note.", "| train |", "| test |", "## Use", "## Fields"):
            assert card.text.count(text) == 1, text
    assert harness.load_dataset(dataset="built")["train"].info.license == "cc-by-nc-4.0"
    assert path.read_text("utf-8").count("# A comment.") == 1


def test_card_parses_and_identifies_a_demo_dataset(dataset, small_demo):
    card = DatasetCard.load(dataset / "README.md")
    assert card.data.license == "other"
    assert all(f"## {heading}" in card.text for heading in ("The experiment", "Fields", "Credit", "Limits", "Citation"))
    assert card.data.license_name and "@inproceedings" in card.text and "load_dataset(" in card.text
    demo_text = DatasetCard.load(small_demo / "README.md").text
    assert "This is a demo" in demo_text and "72 people" not in demo_text


def test_escape_markdown_escapes_metacharacters_and_joins_lines():
    assert escape_markdown("a|b\n<img> [x](y)") == r"a\|b \<img\> \[x\](y)"
