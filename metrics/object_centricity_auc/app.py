"""The page of this directory as a Hugging Face Space. Each metric has an identical copy of this file."""

import json
from pathlib import Path
from typing import Any

import evaluate
import gradio

DIRECTORY = Path(__file__).parent
CARD = (DIRECTORY / "README.md").read_text("utf-8")
METRIC_NAME = CARD.partition("title: ")[2].split()[0]


def compute_scores(arguments: str) -> Any:
    """Call the metric with the keyword arguments in a JSON object."""
    try:
        return evaluate.load(str(DIRECTORY / f"{METRIC_NAME}.py")).compute(**json.loads(arguments))
    except (ValueError, TypeError) as error:
        raise gradio.Error(str(error)) from error


if __name__ == "__main__":
    arguments_box = gradio.Textbox(
        label="The arguments of compute, as JSON", placeholder='{"predictions": ...}', lines=6
    )
    gradio.Interface(compute_scores, arguments_box, "json", title=METRIC_NAME, article=CARD.split("---", 2)[2]).launch()
