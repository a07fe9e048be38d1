import hashlib
import json
import shutil
import ssl
import subprocess
import sys
import time
from email.utils import formatdate
from pathlib import Path

import huggingface_hub
import pytest
import trustme
from huggingface_hub.utils import httpx

import harness
from dataset_builder.build import build
from dataset_builder.download import downloader, transfer
from dataset_builder.errors import DatasetError
from dataset_builder.storage.manifest import read_manifest
from dataset_builder.study import published_files
from harness.cli import main
from tests.support import models
from tests.support.commands import kill_when
from tests.support.mirror import ARCHIVE, COCO, TABLES, write_archive
from tests.support.models import PatchEmbedder
from tests.support.servers import run_socks_proxy, serve_files
from tests.support.study import RAW_LOG, TEST_TABLE, TRAIN_TABLE, create_log_rows, write_xls

TABLE_PATH, TEST_IMAGE_PATH = f"{TABLES}/{TEST_TABLE}", f"{COCO}/val2017/000000001003.jpg"
TRAINING_IMAGE_PATH = f"{COCO}/train2017/000000002003.jpg"
FAST_OPTIONS = {"ensemble": 1, "folds": 3}


@pytest.fixture
def files(study, tmp_path, monkeypatch):
    """Return the synthetic files by URL path, and patch the pinned checksums to accept them."""
    tables = shutil.copytree(study.tables, tmp_path / "tables")
    write_xls(tables / RAW_LOG, create_log_rows(study))
    files = {f"{TABLES}/{path.name}": path.read_bytes() for path in tables.iterdir()}
    files |= {f"{COCO}/{path.parent.name}/{path.name}": path.read_bytes() for path in study.coco.rglob("*.jpg")}
    annotations = study.get_annotations_path().read_bytes()
    files[ARCHIVE] = write_archive(tmp_path / "archive.zip", annotations, 3_000_000).read_bytes()
    blob_ids = {split: compute_blob_id(tables / name) for split, name in published_files.TABLE_FILE_NAMES.items()}
    monkeypatch.setattr(published_files, "BLOB_IDS", blob_ids)
    monkeypatch.setattr(published_files, "ANNOTATIONS_MD5", hashlib.md5(annotations).hexdigest())
    monkeypatch.setattr(transfer, "BACKOFF_S", 0.0002)
    monkeypatch.setattr(transfer, "TIMEOUT", httpx.Timeout(1))
    monkeypatch.setattr(downloader, "ARCHIVE_BLOCK_SIZE", 100_000)
    huggingface_hub.close_session()  # the next session reads the environment variables again
    yield files | {f"{COCO}/val2017/000000000001.jpg": b"unused"}
    huggingface_hub.close_session()


def set_download_urls(server, monkeypatch):
    monkeypatch.setenv("TWO_DOT_TABLES_URL", server.url + TABLES)
    monkeypatch.setenv("TWO_DOT_COCO_URL", server.url + COCO)


@pytest.fixture
def server(files, monkeypatch):
    with serve_files(files) as file_server:
        set_download_urls(file_server, monkeypatch)
        yield file_server


@pytest.fixture
def relaxed_drop_limit(monkeypatch):
    """Raise `MAX_DROPPED_FRACTION`, so that one of the 13 synthetic training images may be dropped."""
    for module_name in ("study.splits", "build"):
        monkeypatch.setattr(f"dataset_builder.{module_name}.MAX_DROPPED_FRACTION", 0.1)


def compute_blob_id(path):
    return subprocess.check_output(["git", "hash-object", "--no-filters", path], text=True).strip()


def read_content_hashes(directory):
    return {name: info.content_hash for name, info in read_manifest(Path(directory)).items()}


def test_build_with_an_empty_cache_fetches_every_required_file_once(server, dataset, capsys):
    assert read_content_hashes(build()) == read_content_hashes(dataset)
    assert "24 images of val2017, about 4 MB" in capsys.readouterr().err
    requested_paths = [path for path, _ in server.requests if path != ARCHIVE]
    assert len(requested_paths) == len(set(requested_paths)) == 3 + 37
    assert False in harness.load_dataset("trials", split="test").to_pandas().correct.explode().tolist()
    assert sum(size for path, size in server.response_sizes if path == ARCHIVE) < len(server.files[ARCHIVE]) / 10
    server.requests.clear()
    assert read_manifest(build("again"))["train"].origin == "study" and not server.requests


def test_a_build_continues_without_the_raw_log(server, capsys):
    del server.files[f"{TABLES}/{RAW_LOG}"]
    build(train=False)
    assert "Building without the participants' errors" in capsys.readouterr().err


@pytest.mark.parametrize(
    "injected_responses",
    [[500, 503, 429], ["cut", "cut"], ["cut", "no-range"], ["drop"], ["stall"], ["html"], ["short"]],
)
def test_transient_errors_are_retried(server, dataset, injected_responses):
    for path in (TABLE_PATH, ARCHIVE, TEST_IMAGE_PATH):
        server.injected_responses[path] = list(injected_responses)
    assert read_content_hashes(build(train=False))["test"] == read_content_hashes(dataset)["test"]
    assert not any(server.injected_responses.values())


def test_repeatedly_interrupted_download_resumes_while_it_makes_progress(server):
    server.injected_responses[TEST_IMAGE_PATH] = ["cut"] * 8
    server.injected_responses[ARCHIVE] = ["cut", "cut", None] * 6
    build(train=False)
    offsets = [offset for path, offset in server.requests if path == TEST_IMAGE_PATH]
    assert len(offsets) == 9 and offsets == sorted(set(offsets))


def test_without_range_support_the_archive_is_downloaded_and_then_deleted(server, cache, dataset):
    server.injected_responses[ARCHIVE] = ["no-range"] * 9
    assert read_content_hashes(build(train=False))["test"] == read_content_hashes(dataset)["test"] and not list(
        cache.rglob("*.zip*")
    )


def test_user_provided_archive_is_read_without_requests(server, study, dataset):
    shutil.copytree(study.coco / "val2017", "coco/val2017")
    Path("coco/annotations_trainval2017.zip").write_bytes(server.files[ARCHIVE])
    assert (
        read_content_hashes(build(tables=study.tables, coco="coco", train=False))["test"]
        == read_content_hashes(dataset)["test"]
    )
    assert not server.requests


@pytest.mark.parametrize("create_header", [lambda: "2", lambda: formatdate(time.time() + 3, usegmt=True)])
def test_retry_after_delay_is_respected_and_logged(server, create_header, capsys):
    server.injected_responses[TABLE_PATH], start_time = [(429, {"Retry-After": create_header()})], time.monotonic()
    assert published_files.find_table("test", None).exists() and time.monotonic() - start_time >= 1.9
    assert "is busy (HTTP 429) and requests a delay of" in capsys.readouterr().err


def test_retry_after_delay_above_the_limit_raises(server):
    server.injected_responses[TEST_IMAGE_PATH] = [(429, {"Retry-After": "7200"})]
    with pytest.raises(DatasetError, match=r"delay of 7,200 s\. Run the command again"):
        build(train=False)


def test_unpinned_table_is_marked_edited_from_a_mirror_and_rejected_from_the_default_url(server, monkeypatch):
    monkeypatch.setattr(published_files, "BLOB_IDS", dict.fromkeys(published_files.BLOB_IDS, "0"))
    assert read_manifest(build())["train"].origin == "edited"
    monkeypatch.setattr(published_files, "TABLES_URL", server.url + TABLES)
    with pytest.raises(DatasetError, match="not the pinned table"):
        build()


def test_a_socks_proxy_is_used_and_can_be_bypassed(server, monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    with run_socks_proxy(server) as proxy:
        monkeypatch.setenv("ALL_PROXY", proxy.url)
        monkeypatch.setenv("NO_PROXY", "[::1]")
        assert published_files.find_annotations(None).exists() and (connection_count := len(proxy.connections))
        huggingface_hub.close_session()
        monkeypatch.setenv("NO_PROXY", "[::1],127.0.0.1")
        assert published_files.find_table("test", None).exists() and len(proxy.connections) == connection_count
    huggingface_hub.close_session()
    monkeypatch.setenv("ALL_PROXY", "socks4://127.0.0.1:1")
    with pytest.raises(DatasetError, match="proxy or certificate settings"):
        published_files.find_table("train", None)


def test_downloads_trust_the_certificate_authorities_of_the_hub_client(files, monkeypatch):
    authority, server_context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(server_context)
    authority.configure_trust(client_context := ssl.create_default_context())
    with serve_files(files, tls=server_context) as server:
        set_download_urls(server, monkeypatch)
        with pytest.raises(DatasetError, match=r"Cannot reach 127.0.0.1.*CERTIFICATE"):
            published_files.find_table("test", None)
        monkeypatch.setattr("huggingface_hub.utils._http._GLOBAL_CLIENT", httpx.Client(verify=client_context))
        assert published_files.find_table("test", None).exists() and published_files.find_annotations(None).exists()


@pytest.mark.parametrize(
    ("injected_response", "expected_message"), [(404, "HTTP 404"), (503, "HTTP 503"), ("html", "content is not")]
)
@pytest.mark.parametrize("path", [TABLE_PATH, ARCHIVE, TEST_IMAGE_PATH])
def test_persistent_errors_stop_the_build_and_leave_no_invalid_file(
    server, cache, path, injected_response, expected_message
):
    server.injected_responses[path] = [injected_response] * 50
    with pytest.raises(DatasetError, match=f"{Path(path).name}: .*{expected_message}"):
        build(train=False)
    assert not list(cache.rglob(Path(path).name)) and not Path("two-dot-grouping").exists()
    attempt_count = {
        404: 1,
        503: transfer.MAX_BUSY_ATTEMPTS,
        "html": transfer.MAX_ATTEMPTS + (1 if path == ARCHIVE else 0),
    }[injected_response]
    assert sum(requested_path == path for requested_path, _ in server.requests) == attempt_count


def test_missing_remote_image_gives_a_partial_dataset_with_allow_partial(server):
    del server.files[TEST_IMAGE_PATH]
    assert read_manifest(build(train=False, allow_partial=True))["test"].missing_image_count == 1


@pytest.mark.parametrize("injected_response", [404, 403, "short"])
def test_rows_of_a_missing_or_corrupt_remote_image_are_counted_as_dropped(server, request, injected_response):
    server.injected_responses[TRAINING_IMAGE_PATH] = [injected_response] * 50
    with pytest.raises(DatasetError, match=r"16 of the 208 training rows.*2003.jpg"):
        build()
    request.getfixturevalue("relaxed_drop_limit")
    info = read_manifest(build())["train"]
    assert (info.trial_count, list(info.dropped_counts.values()), info.is_partial) == (192, [16], False)


def test_failed_download_makes_the_training_split_partial_until_a_later_run_fetches_it(server, relaxed_drop_limit):
    server.injected_responses[TRAINING_IMAGE_PATH], model = [500] * transfer.MAX_ATTEMPTS, PatchEmbedder()
    first_result, second_result = (harness.evaluate(model, **FAST_OPTIONS) for _ in range(2))
    assert "partial train split" in first_result.departures("grouping_accuracy")
    assert "partial train split" not in second_result.departures() and first_result.directory != second_result.directory


def test_consecutive_failures_abort_the_download(server, monkeypatch):
    monkeypatch.setattr(downloader, "MAX_CONSECUTIVE_FAILURES", 4)
    server.injected_responses.update({path: [503] * 50 for path in server.files if path.endswith(".jpg")})
    with pytest.raises(DatasetError, match="4 consecutive downloads failed"):
        build(allow_partial=True)


def test_corrupt_files_in_the_cache_are_fetched_again(server, cache, dataset):
    build(train=False)
    for name in (TEST_TABLE, "instances_val2017.json", Path(TEST_IMAGE_PATH).name):
        path = next(cache.rglob(name))
        path.write_bytes(path.read_bytes()[:-500])
    server.requests.clear()
    assert read_content_hashes(build(train=False))["test"] == read_content_hashes(dataset)["test"]
    assert {path for path, _ in server.requests} == {TABLE_PATH, ARCHIVE, TEST_IMAGE_PATH}


def test_a_killed_build_resumes(server, study, cache, dataset):
    server.injected_responses[TEST_IMAGE_PATH] = ["stall"]
    code = "import sys; from dataset_builder.build import build; build(tables=sys.argv[1], train=False)"

    def is_last_image_in_progress():
        return len(list(cache.rglob("*.jpg"))) == 23 and any(
            path.stat().st_size for path in cache.rglob("*1003.jpg.part")
        )

    kill_when(is_last_image_in_progress, [sys.executable, "-c", code, study.tables])
    server.requests.clear()
    assert read_content_hashes(build(tables=study.tables, train=False))["test"] == read_content_hashes(dataset)["test"]
    [(path, offset)] = server.requests
    assert path == TEST_IMAGE_PATH and offset > 0


def test_files_in_the_coco_directory_are_neither_downloaded_nor_modified(server, study):
    coco_directory = Path(shutil.copytree(study.coco, "coco"))
    (coco_directory / "val2017" / Path(TEST_IMAGE_PATH).name).unlink()
    original_paths = sorted(coco_directory.rglob("*"))
    build(tables=study.tables, coco=coco_directory)
    assert server.requests == [(TEST_IMAGE_PATH, 0)] and sorted(coco_directory.rglob("*")) == original_paths


def test_network_error_names_the_offline_flags_and_the_demo():
    with pytest.raises(DatasetError, match=r"Cannot reach 127.0.0.1.*--tables DIR --coco DIR.*demo"):
        build()


def test_evaluate_builds_in_the_cache_and_quick_fetches_no_training_image(server, cache, capsys):
    model, options = PatchEmbedder(), {"ensemble": 1, "folds": 3}
    harness.evaluate(model, quick=True, **options)
    assert str(cache / "two-dot-datasets") in capsys.readouterr().err
    assert not any("train" in Path(path).parent.name or "train_data" in path for path, _ in server.requests)
    assert "grouping_accuracy" in harness.evaluate(model, **options).scores
    build(train=False)
    assert list(harness.load_dataset()) == ["test"]  # ./two-dot-grouping takes precedence over the cache


@pytest.mark.parametrize("failing_path", [f"{TABLES}/{TRAIN_TABLE}", TRAINING_IMAGE_PATH])
def test_test_scores_are_saved_when_the_training_split_fails(server, tiny_vit, failing_path, capsys):
    server.injected_responses[failing_path] = [404]
    command = ["evaluate", str(tiny_vit), "--json", "--folds", "3", "--ensemble", "1"]
    assert main(command) == 1
    stdout, stderr = capsys.readouterr()
    [saved_result] = harness.load_results("results")
    assert json.loads(stdout)["scores"].keys() == saved_result.scores.keys() > {"object_centricity", "rt_alignment"}
    assert (
        stderr.index("rt_alignment")
        < stderr.index(TRAIN_TABLE)
        < stderr.index("HTTP 404")
        < stderr.index("--quick (quick")
    )
    assert "Traceback" not in stderr

    assert main(command) == 0
    [finished_result] = harness.load_results("results")
    assert finished_result.scores == saved_result.scores | {
        "grouping_accuracy": finished_result.scores["grouping_accuracy"]
    }
    assert "13 images, about 2 MB to download and then about 0:00:0" in capsys.readouterr().err


def test_unfinished_error_contains_the_test_scores(server):
    server.injected_responses[TRAINING_IMAGE_PATH] = [404]
    with pytest.raises(harness.Unfinished) as exception_info:
        harness.evaluate(PatchEmbedder(), out=None, **FAST_OPTIONS)
    assert "rt_alignment" in exception_info.value.result.scores


def test_test_scores_of_all_models_are_logged_before_the_training_split_is_fetched(server, tiny_vit, capsys):
    second_model_path = models.save_model("vit", Path("other"), seed=1)
    assert main(["evaluate", str(tiny_vit), str(second_model_path), "--folds", "3", "--ensemble", "1"]) == 0
    stdout, stderr = capsys.readouterr()
    assert stderr.index("other (not the benchmark") < stderr.index(TRAIN_TABLE) and stdout.count("was trained on") == 3
