"""`harness.signatures`: the human signature as tables."""

import math
from dataclasses import dataclass

from harness.analysis.selection import (
    ComparableGroup,
    ResultsLike,
    collect_results,
    describe_assumptions,
    describe_deviations,
    group_comparable_results,
)
from harness.analysis.signature import EFFECT_WEIGHTS, Signature, compute_signatures
from harness.data.split import CONDITIONS
from harness.errors import HarnessError
from harness.scores.bootstrap import Estimate
from harness.scores.catalog import find_rt_score

from .table import Cell, NumberCell, Table, Tables, describe_reruns, list_cautions


@dataclass(frozen=True, repr=False)
class SignatureTables(Tables):
    """The signatures that `signatures` returns. Printing it shows their tables, and `render` gives other formats.

    Attributes:
        groups: Each group of comparable configurations with its signatures: the participants' first, and then one for
            each configuration that predicts reaction times.
    """

    groups: list[tuple[ComparableGroup, list[Signature]]]

    @classmethod
    def from_groups(cls, groups: list[ComparableGroup]) -> "SignatureTables":
        return cls([(group, group_signatures) for group in groups if (group_signatures := compute_signatures(group))])

    def create_tables(self, output_format: str = "markdown") -> list[Table]:
        return [table for group, group_signatures in self.groups for table in _create_tables(group, group_signatures)]

    def create_condition_tables(self, score_name: str) -> list[Table]:
        """Return the mean time in each condition, in each source's own unit, for the groups of `score_name`."""
        tables = []
        for group, group_signatures in self.groups:
            conditions = list(group_signatures[0].means)
            if group.score_name == score_name and conditions:
                rows: list[list[Cell]] = [
                    [signature.name, signature.unit, *(_format_mean(signature, name) for name in conditions)]
                    for signature in group_signatures
                ]
                title = f"People's and predicted mean times, by {score_name}"
                deviations = describe_deviations(group.configurations, score_name)
                tables.append(Table(title, ["source", "unit", *conditions], rows, ["With 95% intervals."], deviations))
        return tables


def _format_mean(signature: Signature, condition: str) -> str | None:
    if not (mean := signature.means.get(condition)):
        return None
    value, low, high = (signature.scale.format_time(time) for time in (mean.value, mean.low, mean.high))
    return f"{value} [{low}, {high}]" if mean.has_interval else value


def signatures(results: ResultsLike, *, score: str = "rt_alignment") -> SignatureTables:
    """Measure the effects of label and distance in the participants' reaction times and in each model's predictions.

    A second table gives each model's effects minus the participants', after its predictions are scaled to ms by least
    squares. A model matches the participants on an effect if that difference is small.

    Args:
        results: A result, a directory of stored results, or an iterable of either.
        score: The name or title of the score whose predicted reaction times are tested.

    Returns:
        The effects with their 95% confidence intervals. Print them, or call `render`.

    Raises:
        HarnessError: There is no result, a stored result is corrupt, `score` is not one reaction-time score, or no
            result has that score.
    """
    score_name = find_rt_score(score).name
    tables = SignatureTables.from_groups(group_comparable_results(collect_results(results), score_name))
    if not tables.groups:
        raise HarnessError(
            f"None of these results has {score_name}, which --score (score=) selects. "
            "`two-dot evaluate MODEL --quick` adds it, on a dataset with participants' reaction times."
        )
    return tables


def _create_tables(group: ComparableGroup, group_signatures: list[Signature]) -> list[Table]:
    notes = ["With 95% intervals.", *list_cautions([group.score_name]), *describe_reruns(group)]
    if missing_conditions := [condition for condition in CONDITIONS if condition not in group_signatures[0].means]:
        notes.append(
            f"Effects that need {' or '.join(missing_conditions)} trials are left out: there are none, or too few."
        )
    results = (
        result
        for configuration in group.rt_configurations
        for result in configuration.results_by_score[group.score_name]
    )
    if not any(result.dataset.condition_covariance for result in results):
        notes.append("These results are from an earlier version, so people's intervals do not resample participants.")
    effect_rows: list[list[Cell]] = [
        [signature.name, signature.unit, *_create_effect_cells(signature.effects)] for signature in group_signatures
    ]
    difference_rows: list[list[Cell]] = [
        [signature.name, "ms", *_create_effect_cells(signature.differences)] for signature in group_signatures[1:]
    ]
    difference_note = (
        "Each model's times are first scaled to people's by least squares. A model whose interval leaves out zero "
        "differs from people in that effect."
    )
    header, deviations = (
        ["source", "unit", *EFFECT_WEIGHTS],
        describe_deviations(group.configurations, group.score_name),
    )
    return [
        Table(
            f"The human signature, by {group.score_name}",
            header,
            effect_rows,
            notes,
            deviations,
            assumptions=describe_assumptions(group.rt_configurations, has_other_rows=True),
        ),
        Table(
            f"Each effect minus people's, by {group.score_name}", header, difference_rows, [difference_note], deviations
        ),
    ]


def _create_effect_cells(effects: dict[str, Estimate]) -> list[Cell]:
    """Return one cell per effect, with one to six decimals, depending on the largest interval bound."""
    max_magnitude = max((max(abs(estimate.low), abs(estimate.high)) for estimate in effects.values()), default=0)
    decimal_count = min(6, max(1, 1 - math.floor(math.log10(max_magnitude)))) if max_magnitude else 1
    return [
        NumberCell(effects[name], decimal_count, signed=True) if name in effects else None for name in EFFECT_WEIGHTS
    ]
