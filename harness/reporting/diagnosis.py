"""`harness.diagnose_results`: where each model fails, and whether participants fail there too."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dataset_builder.common.text import format_truncated_list
from dataset_builder.errors import DatasetError
from dataset_builder.spreadsheet import NULL_WORDS, normalize_id
from harness.analysis.diagnosis import HUMAN, Diagnosis, GroupEstimate, TrialGroup, diagnose_split
from harness.analysis.ranking import group_by_test_split
from harness.analysis.selection import (
    Configuration,
    ResultsLike,
    collect_results,
    describe_assumptions,
    describe_deviations,
)
from harness.analysis.trial_properties import PROPERTIES, get_property_title
from harness.data.dataset_location import find_test_split
from harness.data.split import LABELS, Split
from harness.errors import HarnessError
from harness.scores.catalog import find_rt_score
from harness.sources.predictions import read_trial_table

from .table import Cell, NumberCell, Table, Tables

MEASURE_TITLES = {"accuracy": "accuracy", "auc": "AUC", "time": "time"}


@dataclass(frozen=True, repr=False)
class DiagnosisTables(Tables):
    """The output of `diagnose_results`. Printing it shows its tables, and `render` gives other formats.

    Attributes:
        diagnoses: One for each test split. Its `properties` has each trial's value of each property.
    """

    diagnoses: list[Diagnosis]

    def to_dataframe(self) -> Any:
        """Return a pandas DataFrame with one row for each model, group of trials and measure.

        Returns:
            The columns `model` ("human" for the participants), `property`, `group`, `label`, `range`, `trials`,
            `measure`, `value`, `low`, `high`, `unit`, `score`, `difference` (from the label's other trials), `real`,
            `departures` and `assumptions`. The measures are "accuracy", "auc" and "time" and, for the group "all",
            "error_consistency".
        """
        import pandas as pd

        records = []
        for diagnosis in self.diagnoses:
            configurations = {configuration.label: configuration for configuration in diagnosis.configurations}
            rows: list[tuple[str, Any, dict[str, Any]]] = [
                (entry.model, entry.estimate, _describe_estimate(entry)) for entry in diagnosis.estimates
            ]
            kappa_fields = {"property": "all", "group": "all", "measure": "error_consistency", "real": False}
            rows += [(model, kappa, kappa_fields) for model, kappa in diagnosis.kappas.items()]
            for model, estimate, fields in rows:
                configuration = configurations.get(model)
                records.append(
                    {"model": model, **fields, "value": estimate.value, "low": estimate.low, "high": estimate.high}
                    | {
                        "departures": ", ".join(configuration.list_deviations(configuration.scores))
                        if configuration
                        else "",
                        "assumptions": " ".join(configuration.assumptions) if configuration else "",
                    }
                )
        columns = "model property group label range trials measure value low high unit score difference real"
        return pd.DataFrame(records, columns=[*columns.split(), "departures", "assumptions"])

    def create_tables(self, output_format: str = "markdown") -> list[Table]:
        return [table for diagnosis in self.diagnoses for table in _create_tables(diagnosis) if table.rows]


def diagnose_results(
    results: ResultsLike, *, dataset: str | Path | None = None, properties: Any = None, score: str = "rt_alignment"
) -> DiagnosisTables:
    """Give each model's and the participants' accuracy, AUC and time in groups of trials. No model is run.

    The "same" and the "different" trials are each grouped by every registered property: at the median of a number, or
    else by value.

    Args:
        results: A result, a directory of stored results, or an iterable of either.
        dataset: The results' dataset, if it is not found by its content hash, or to use a rebuilt copy.
        properties: A table file, DataFrame or `datasets.Dataset` with `trial_id` and further properties as columns.
        score: The name or title of the score whose predicted reaction times are used.

    Returns:
        The estimates with their 95% confidence intervals. Print them, or call `render` or `to_dataframe`.

    Raises:
        HarnessError: There is no result, one is corrupt, its dataset is not found, or `properties` lacks a trial.
        DatasetError: `properties` cannot be read.
    """
    score_name, diagnoses = find_rt_score(score).name, []
    for split_results in group_by_test_split(collect_results(results)):
        hints = [(result.dataset.location, result.directory) for result in split_results]
        try:
            split = find_test_split(split_results[0].test_hash, hints, dataset)
        except HarnessError as error:
            raise HarnessError(
                f"{split_results[0].model.name} cannot be diagnosed: {error}. Pass it as --dataset (dataset=)."
            ) from error
        extra_properties = None if properties is None else _read_properties(properties, split)
        diagnoses.append(diagnose_split(split_results, split, extra_properties, score_name))
    return DiagnosisTables(diagnoses)


def _read_properties(table: Any, split: Split) -> dict[str, list[Any]]:
    sheet = read_trial_table(table)
    index_by_id = {normalize_id(text): index for index, text in enumerate(sheet.get_column("trial_id"))}
    if len(index_by_id) < len(sheet.rows):
        raise HarnessError("--properties (properties=) has more than one row for a trial_id.")
    trial_ids = [normalize_id(str(trial_id)) for trial_id in split.read_column("trial_id")]
    if missing_ids := [trial_id for trial_id in trial_ids if trial_id not in index_by_id]:
        raise HarnessError(f"--properties (properties=) lacks the trials {format_truncated_list(missing_ids)}.")
    sheet, columns = sheet.select_rows([index_by_id[trial_id] for trial_id in trial_ids]), dict[str, list[Any]]()
    for name in sheet.header:
        if name not in ("", "index", *split.column_names):
            try:
                columns[name] = sheet.parse_numbers(name, {"true": 1, "false": 0}).tolist()
            except DatasetError:
                columns[name] = [None if cell.lower() in NULL_WORDS else cell for cell in sheet.get_column(name)]
                texts = [*filter(None, columns[name])]
                if 2 * sum(bool(re.fullmatch(r"[-+]?[\d.,]+", text)) for text in texts) > len(texts):
                    raise  # a numeric column with an invalid cell
    if not columns:
        raise HarnessError("--properties (properties=) has no column that the dataset does not have.")
    return columns


def _describe_estimate(entry: GroupEstimate) -> dict[str, Any]:
    group = entry.group
    return {
        "property": group.property,
        "group": f"{group.label}-{group.name}",
        "label": group.label,
        "range": group.definition,
        "trials": int(group.mask.sum()),
        "measure": entry.measure,
        "unit": entry.unit,
        "score": entry.source,
        "difference": entry.difference.value if entry.difference else np.nan,
        "real": entry.is_real,
    }


def _create_tables(diagnosis: Diagnosis) -> list[Table]:
    entries: dict[str, dict[TrialGroup, dict[str, GroupEstimate]]] = defaultdict(lambda: defaultdict(dict))
    for entry in diagnosis.estimates:
        entries[entry.model][entry.group][entry.measure] = entry
    deviations = describe_deviations(
        diagnosis.configurations, *{name for item in diagnosis.configurations for name in item.scores}
    )
    human_notes = [
        f"Errors are known for {diagnosis.answering_participant_count} participants."
        if diagnosis.answering_participant_count
        else "The dataset has no errors of participants. `two-dot build` adds them from the study's raw log."
    ]
    if missing_titles := [
        PROPERTIES[name].title for name in PROPERTIES if not any(group.property == name for group in diagnosis.groups)
    ]:
        human_notes.append(f"The dataset does not give these properties: {', '.join(missing_titles)}.")
    real_note = (
        '"real" lists the measures in which a group differs from the other trials of its label, after correction for '
        f"{diagnosis.comparison_count:,} comparisons. Properties are correlated, so a difference does not show a cause."
    )
    tables = [_create_group_table(None, entries[HUMAN], {}, [*human_notes, real_note], deviations)]
    tables += [
        _create_group_table(
            configuration,
            entries[configuration.label],
            entries[HUMAN],
            [real_note] if entries[HUMAN] else [*human_notes, real_note],
            describe_deviations([configuration], *configuration.scores),
        )
        for configuration in diagnosis.configurations
    ]
    correlation_rows: list[list[Cell]] = [
        [
            get_property_title(name),
            *(
                NumberCell(value, 2, signed=True)
                if (value := diagnosis.time_correlations.get((name, label))) is not None
                else None
                for label in LABELS
            ),
        ]
        for name in dict.fromkeys(name for name, _ in diagnosis.time_correlations)
    ]
    kappa_rows: list[list[Cell]] = [[model, NumberCell(kappa)] for model, kappa in diagnosis.kappas.items()]
    kappa_note = (
        'Cohen\'s kappa on which trials are answered correctly. 0 is chance. The row "human" is between people.'
    )
    return [
        *tables,
        Table("Error consistency with people", ["model", "kappa"], kappa_rows, [kappa_note], deviations),
        Table("Spearman's r with people's times", ["property", *LABELS], correlation_rows, [], deviations),
    ]


def _create_group_table(
    configuration: Configuration | None,
    entries: dict[TrialGroup, dict[str, GroupEstimate]],
    human_entries: dict[TrialGroup, dict[str, GroupEstimate]],
    notes: list[str],
    deviations: str,
) -> Table:
    examples = {measure: entry for by_measure in entries.values() for measure, entry in by_measure.items()}
    has_human_column = "accuracy" in examples and any("accuracy" in by_measure for by_measure in human_entries.values())
    largest_time = max((abs(row["time"].estimate.value) for row in entries.values() if "time" in row), default=0)
    digits = {"accuracy": 0, "auc": 2, "time": 0 if largest_time >= 100 else 3}
    rows: list[list[Cell]] = []
    for group, by_measure in entries.items():
        cells: list[Cell] = [
            NumberCell(by_measure[measure].estimate, digits[measure], measure == "accuracy")
            if measure in by_measure
            else None
            for measure in examples
        ]
        if has_human_column:
            human_entry = human_entries.get(group, {}).get("accuracy")
            cells.insert(1, NumberCell(human_entry.estimate.value, 0, True) if human_entry else None)
        real_measures = ", ".join(MEASURE_TITLES[measure] for measure, entry in by_measure.items() if entry.is_real)
        rows.append(
            [
                group.label,
                f"{group.title}: {group.name}"
                + f" ({group.definition})" * bool(group.definition and not human_entries),
                *cells,
                real_measures,
            ]
        )
    header = [MEASURE_TITLES[measure] + f" ({entry.unit})" * bool(entry.unit) for measure, entry in examples.items()]
    header[1:1] = ["people"] * has_human_column
    sources = ", ".join(f"{MEASURE_TITLES[measure]} from {entry.source}" for measure, entry in examples.items())
    return Table(
        f"Groups of trials: {configuration.label if configuration else 'people'}",
        ["trials", "group", *header, "real"],
        rows,
        [f"With 95% intervals; {sources}." if configuration else "With 95% intervals.", *notes],
        deviations,
        min_column_widths={"group": 16, "real": 9},
        assumptions=describe_assumptions([configuration] if configuration else []),
    )
