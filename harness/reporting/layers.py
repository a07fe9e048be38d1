"""Layer curves as tables."""

from dataclasses import dataclass

from harness.results.records import LayerCurveRecord
from harness.scores.object_centricity import SCORE

from .table import Cell, NumberCell, Table, Tables


@dataclass(frozen=True, repr=False)
class LayerCurves(Tables, LayerCurveRecord):
    """The AUCs that `layer_curves` returns. Printing it shows their tables, and `render` gives other formats.

    Attributes:
        layers: The AUC of each layer, with its 95% confidence interval.
        heads: The AUC of each attention head of the last layer. It is empty for a network without global attention.
        differences_from_last: The paired difference between each earlier layer's AUC and the last layer's.
        deviations: The ways in which these AUCs deviate from the benchmark.
    """

    def create_tables(self, output_format: str = "markdown") -> list[Table]:
        deviations, model_name = ", ".join(self.deviations), self.model.name
        difference_cells: list[Cell] = [
            NumberCell.from_score(SCORE, difference, signed=True) for difference in self.differences_from_last
        ]
        rows: list[list[Cell]] = [
            [
                str(index),
                NumberCell.from_score(SCORE, auc),
                difference_cells[index] if index < len(difference_cells) else None,
            ]
            for index, auc in enumerate(self.layers)
        ]
        notes = ["Each difference is paired. Its interval is not corrected for the number of layers."]
        header = ["layer", "AUC", "minus the last layer"]
        tables = [
            Table(
                f"{model_name}: AUC by layer ({self.settings.tap})",
                header,
                rows,
                notes,
                deviations,
                assumptions=[f"Assumed: {assumption}" for assumption in self.assumptions],
            )
        ]
        if self.heads:
            rows = [[str(index), NumberCell.from_score(SCORE, auc)] for index, auc in enumerate(self.heads)]
            tables.append(
                Table(
                    f"{model_name}: AUC by head (the last layer's {self.head_tap})",
                    ["head", "AUC"],
                    rows,
                    [],
                    deviations,
                )
            )
        return tables
