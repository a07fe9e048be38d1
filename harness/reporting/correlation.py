"""`harness.auc_alignment_link`: the correlation between AUC and a reaction-time score, as tables."""

from dataclasses import dataclass

from dataset_builder.common.text import format_truncated_list
from harness.analysis.correlation import (
    AUC,
    MIN_MODEL_COUNT,
    SELECTION_RULE,
    ScoreCorrelation,
    compute_score_correlation,
)
from harness.analysis.selection import (
    ResultsLike,
    collect_results,
    describe_assumptions,
    describe_deviations,
    group_comparable_results,
)
from harness.data.study_models import PUBLISHED_CORRELATION
from harness.errors import HarnessError
from harness.scores.catalog import find_rt_score, get_score

from .table import Cell, NumberCell, Table, Tables, describe_reruns, list_cautions


@dataclass(frozen=True, repr=False)
class CorrelationTables(Tables):
    """The correlations that `auc_alignment_link` returns. Printing it shows their tables.

    Attributes:
        correlations: One for each group of comparable configurations that has enough models, with its `spearman_r`,
            its `p_value`, and the `configurations` that it used.
    """

    correlations: list[ScoreCorrelation]

    def create_tables(self, output_format: str = "markdown") -> list[Table]:
        return [table for correlation in self.correlations for table in _create_correlation_tables(correlation)]


def auc_alignment_link(results: ResultsLike, *, score: str = "rt_alignment") -> CorrelationTables:
    """Compute Spearman's r between AUC and a reaction-time score across models, with a two-sided permutation test.

    Each model contributes one configuration: the one with the fewest deviations, and then the deepest layer. A training
    run contributes its last step. Seeds are averaged, and baselines are excluded.

    Args:
        results: A result, a directory of stored results, or an iterable of either.
        score: The name or title of a score that predicts reaction times.

    Returns:
        The correlations. Print them, or call `render`. The tables list the results that represent each model.

    Raises:
        HarnessError: There is no result, a stored result is corrupt, `score` is not one reaction-time score, or there
            are no three models with comparable, non-constant values of both scores.
    """
    score_name = find_rt_score(score).name
    correlations = [
        correlation
        for group in group_comparable_results(collect_results(results), score_name)
        if (correlation := compute_score_correlation(group))
    ]
    if not correlations:
        raise HarnessError(
            f"The correlation requires at least {MIN_MODEL_COUNT} different models in `results`, with comparable, "
            f"non-constant values of {AUC} and {score_name}. `two-dot evaluate MODEL --quick` adds missing scores, and "
            "`two-dot reproduce` correlates the study's."
        )
    return CorrelationTables(correlations)


def _create_correlation_tables(correlation: ScoreCorrelation) -> list[Table]:
    scores = [get_score(name) for name in (AUC, correlation.group.score_name)]
    deviations = describe_deviations(correlation.configurations, AUC, correlation.group.score_name)
    summary_row: list[Cell] = [
        str(len(correlation.configurations)),
        NumberCell(correlation.spearman_r),
        NumberCell(correlation.p_value, 4),
    ]
    notes = [
        "p is two-sided, from permuting the models. With its own definitions, the study found "
        f"r = {PUBLISHED_CORRELATION:.3f} over its nine.",
        *list_cautions([correlation.group.score_name]),
    ]
    model_rows: list[list[Cell]] = [
        [
            configuration.label,
            *(NumberCell.from_score(score, configuration.scores[score.name].value) for score in scores),
            ", ".join(
                dict.fromkeys(result.id for score in scores for result in configuration.results_by_score[score.name])
            ),
        ]
        for configuration in correlation.configurations
    ]
    exclusion_notes = (
        [f"Left out: {format_truncated_list([configuration.label for configuration in correlation.excluded])}."]
        if correlation.excluded
        else []
    )
    header = ["model", *(score.title for score in scores), "results"]
    return [
        Table(f"AUC against {scores[1].title}", ["models", "Spearman's r", "p"], [summary_row], notes, deviations),
        Table(
            "The models in that correlation",
            header,
            model_rows,
            [SELECTION_RULE, *exclusion_notes, *describe_reruns(correlation.group)],
            deviations,
            prose_columns=(header[-1],),
            assumptions=describe_assumptions(correlation.configurations),
        ),
    ]
