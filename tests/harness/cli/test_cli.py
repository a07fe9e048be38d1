import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from harness.backbones.libraries import vision_tower
from harness.cli import main
from tests.support.commands import run_cli
from tests.support.servers import find_closed_port, serve_files


def test_help_imports_neither_torch_nor_numpy():
    code = "import sys, harness.cli; harness.cli.build_parser(); assert not {'torch', 'numpy'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert "evaluate" in run_cli("--help").stdout


def test_evaluate_continues_after_a_failed_model(study, tiny_vit, capsys):
    assert main(["build", "--tables", str(study.tables), "--coco", str(study.coco), "--no-train"]) == 0
    transformers.BertConfig().save_pretrained("text")
    capsys.readouterr()
    assert main(["evaluate", str(tiny_vit), "text", str(tiny_vit), "--json", "--ensemble", "1"]) == 1
    stdout, stderr = capsys.readouterr()
    records = [json.loads(line) for line in stdout.splitlines()]
    assert len(records) == 2 and {"value", "low", "high"} <= records[0]["scores"]["rt_alignment"].keys()
    assert "not a vision model" in stderr and "1 of 3 models failed" in stderr and "Traceback" not in stderr


def test_a_hub_rejection_prints_one_message(small_demo):
    with serve_files({}) as hub:
        for repo, status, error_code in (
            ("facebook/dinov3-vitb16-pretrain-lvd1689m/resolve/main", 401, "GatedRepo"),
            ("facebook/dinvo2/resolve/main", 401, "RepoNotFound"),
            ("lab/model/resolve/v9", 404, "RevisionNotFound"),
        ):
            hub.injected_responses[f"/{repo}/config.json"] = [(status, {"X-Error-Code": error_code})] * 9
        model_names = ["facebook/dinov3-vitb16", "facebook/dinvo2", "lab/model@v9"]
        process = run_cli("evaluate", *model_names, "--dataset", small_demo, HF_ENDPOINT=hub.url, HF_HOME="hub")
    gated_message, unknown_repo_message, revision_message, _ = process.stderr.splitlines()
    assert (
        "https://huggingface.co/facebook/dinov3-vitb16-pretrain-lvd1689m" in gated_message
        and "hf auth login" in gated_message
    )
    assert (
        "Check the spelling" in unknown_repo_message
        and "no such revision" in revision_message
        and process.returncode == 1
    )


def test_an_unreachable_hub_prints_one_message(small_demo):
    offline_environment = {"HF_ENDPOINT": f"http://127.0.0.1:{find_closed_port()}", "HF_HOME": "hub"}
    process = run_cli("evaluate", "facebook/dinov2-small", "--dataset", small_demo, **offline_environment)
    assert process.returncode == 1 and process.stderr.splitlines() == [
        "error: facebook/dinov2-small is not downloaded, and the Hub cannot be reached. Check the network, or pass a "
        "local directory."
    ]


def test_out_of_memory_prints_one_message(small_demo, tiny_vit, monkeypatch, capsys):
    monkeypatch.setattr(vision_tower, "run_model", lambda *_: torch.empty(1 << 50))
    assert main(["evaluate", str(tiny_vit), "--dataset", str(small_demo)]) == 1
    [message] = capsys.readouterr().err.splitlines()
    assert "out of memory" in message


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--dataset", "nowhere"], "two-dot build"),
        (["--dataset", "."], "not a dataset"),
        (["--device", "cuda:99"], "not available"),
        (["--size", "9999"], "2048"),
        (["--mean", "1", "1", "1"], "together"),
        (["--folds", "1"], "folds must be"),
        (["--out", "file"], "Cannot write"),
    ],
)
def test_invalid_options_print_their_cause(small_demo, tiny_vit, options, cause, capsys):
    Path("file").touch()
    assert main(["evaluate", str(tiny_vit), "--dataset", str(small_demo), *options]) == 1
    stderr = capsys.readouterr().err
    assert cause in stderr and "Traceback" not in stderr


def test_models_lists_the_nine_study_models(capsys):
    assert main(["models"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 2 + 9


def test_cache_lists_and_clears_entries_and_preserves_other_files(small_demo, tiny_vit, cache, capsys):
    main(["evaluate", str(tiny_vit), "--dataset", str(small_demo)])
    (cache / "features").mkdir()
    capsys.readouterr()
    assert main(["cache"]) == 0 and "tiny-vit" in capsys.readouterr().out
    assert main(["cache", "--clear-all"]) == 0 and "tiny-vit" not in capsys.readouterr().out
    assert (cache / "features").exists() and main(["report", "results"]) == 0
