"""Row order, supplied predictions, cautions and LaTeX escaping in the ranking tables."""

import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import torch

import harness
from benchmarks.many_results import create_perturbed_copy
from harness.reporting.table import Table
from harness.scores.catalog import get_score


@pytest.fixture(scope="module")
def stored_results(results):
    return harness.load_results(results)


@pytest.mark.parametrize("output_format", ["text", "latex"])
def test_training_run_among_other_models_has_its_own_table(stored_results, output_format):
    copies = [create_perturbed_copy(stored_results[0], index) for index in range(4)]
    checkpoints = [
        replace(result, model=replace(result.model, training_run="mine", step=step))
        for result, step in zip(copies, (30, 10, 20), strict=False)
    ]
    comparison = harness.compare([*checkpoints, copies[3]])
    ranking_table, run_table = comparison.create_tables(output_format)
    assert [row[0] for row in ranking_table.rows] == ["1", "2", "3", "4"]
    assert f"is {ranking_table.rows[0][1]}, at" in ranking_table.notes[0]
    assert run_table.title == "The run mine, in order of step"
    assert [row[2] for row in run_table.rows] == ["10", "20", "30"]
    assert len(comparison.render("csv").splitlines()) == 5


def test_supplied_times_have_the_same_values_in_every_ranking(stored_results, dataset):
    trials = stored_results[0].trials
    table = pd.DataFrame({"trial_id": trials["trial_id"], "time": trials["predicted_rt_ms"]})
    all_results = [*stored_results, harness.score(table, name="mine", dataset=dataset)]
    titles, rows = [get_score(name).title for name in stored_results[0].scores], []
    for score_name in stored_results[0].scores:
        [table] = harness.compare(all_results, score=score_name).create_tables()
        [cells] = (dict(zip(table.header, row, strict=True)) for row in table.format_cells() if "mine" in row[1])
        rows.append({title: cells[title] for title in titles})
    assert all(row == rows[0] for row in rows)
    assert rows[0]["RT, context"] == rows[0]["RT, spread"] == rows[0]["RT alignment"] != "–"


def test_every_table_with_the_context_score_has_its_caution(stored_results):
    name = "rt_alignment_context"
    tables = [
        *harness.compare(stored_results, score=name, pairs=True).create_tables("text"),
        *harness.compare(stored_results, columns=name).create_tables(),
        harness.signatures(stored_results, score=name).create_tables()[0],
        harness.auc_alignment_link(stored_results, score=name).create_tables()[0],
    ]
    assert all("selected on half" in table.to_format("latex") for table in tables)
    assert "selected on half" not in harness.compare(stored_results, columns="AUC").render("latex")


def test_latex_escapes_ligatures_quotes_and_other_scripts():
    source = Table("title", ["model"], [['ViT--B "q"'], ["模型 \N{GREEK SMALL LETTER ALPHA}"]]).to_format("latex")
    assert r"ViT-{}-B \texttt{\char34}q\texttt{\char34}" in source and r"$\alpha$" in source
    assert r"\begin{CJK}{UTF8}{gbsn}模型\end{CJK}" in source and r"\usepackage{booktabs,CJKutf8}" in source


@pytest.mark.skipif(
    not all(map(shutil.which, ["pdflatex", "pdftotext", "kpsewhich"])), reason="needs pdflatex and pdftotext on PATH"
)
@pytest.mark.parametrize(
    ("packages", "expected_text"), [("booktabs", "[U+6A21][U+578B]"), ("booktabs,CJKutf8", "模型")]
)
def test_latex_compiles_with_pdflatex(packages, expected_text):
    for file_name in ["booktabs.sty", *(["CJKutf8.sty", "gbsnu6a.tfm"] if "CJK" in packages else [])]:
        if subprocess.run(["kpsewhich", file_name], capture_output=True, check=False).returncode:
            pytest.skip(f"needs LaTeX's {file_name}")
    names = ['ViT--B "q"', "模型 \N{GREEK SMALL LETTER ALPHA}", "é ą 🙂 !` a_b"]
    source = Table(" ".join(names), ["model"], [[name] for name in names]).to_format("latex")
    preamble = rf"\documentclass{{article}}\usepackage{{{packages}}}\begin{{document}}"
    Path("table.tex").write_text(f"{preamble}\n{source}\n\\end{{document}}", "utf-8")
    subprocess.run(["pdflatex", "-halt-on-error", "table.tex"], capture_output=True, check=True)
    text = subprocess.run(["pdftotext", "table.pdf", "-"], capture_output=True, check=True).stdout.decode()
    assert names[0] in text and expected_text in text


def test_an_enlargement_is_stated_in_every_label_or_in_none(small_demo):
    def evaluate_model(name, **options):
        torch.manual_seed(len(name))
        model = torch.nn.Conv2d(3, 4, 32, 32)
        return harness.evaluate(model, name=name, dataset=small_demo, scores="AUC", out=None, **options)

    results = [evaluate_model("first"), evaluate_model("second"), evaluate_model("first", size=224)]
    for result_count, expected_count in ((2, 0), (3, 2)):
        [ranking] = harness.compare(results[:result_count]).rankings
        assert sum("enlarged" in configuration.label for configuration in ranking.ranked) == expected_count
