"""Report which timm model families load, by running the smallest of each with random weights on a non-square image."""

import argparse
import time
from collections.abc import Iterator

import numpy as np
import timm
import torch
from PIL import Image

import harness
from benchmarks.support.measurement import describe_hardware
from harness.errors import get_first_line

IMAGE_SIZE = (203, 140)


def find_smallest_model(family: str) -> str:
    """Return the name of the model with the fewest parameters. The meta device avoids allocating their weights."""

    def iter_parameter_counts() -> Iterator[tuple[int, str]]:
        for model_name in timm.list_models(module=family):
            with torch.device("meta"):
                model = timm.create_model(model_name)
            yield sum(parameter.numel() for parameter in model.parameters()), model_name

    return min(iter_parameter_counts())[1]


def check_model(model_name: str) -> tuple[bool, str]:
    torch.manual_seed(0)
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*IMAGE_SIZE[::-1], 3), np.uint8))
    try:
        backbone = harness.load_backbone(timm.create_model(model_name))
        row_count, col_count, _ = backbone.features(image).shape
    except harness.HarnessError as error:
        return False, get_first_line(error)
    grid = backbone.grid(image.size)
    if (row_count, col_count) != (grid.rows, grid.cols):
        return False, f"its map is {row_count} × {col_count}, and its grid {grid.rows} × {grid.cols}"
    return True, f"{row_count} × {col_count} cells of {grid.stride} px from {grid.origin}, {backbone.geometry}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help="timm module names (default: all)")
    families = parser.parse_args().families or [
        family for family in timm.list_modules() if timm.list_models(module=family)
    ]
    errors_by_model = {}
    for family in families:
        start, model_name = time.perf_counter(), find_smallest_model(family)
        is_supported, detail = check_model(model_name)
        print(
            f"{family} ({model_name}, {time.perf_counter() - start:.0f} s): "
            f"{'' if is_supported else 'REFUSED: '}{detail}",
            flush=True,
        )
        if not is_supported:
            errors_by_model[model_name] = detail
    supported_count = len(families) - len(errors_by_model)
    print(
        f"\n{supported_count} of {len(families)} families load ({supported_count / len(families):.1%}). "
        f"timm {timm.__version__}"
    )
    print(describe_hardware())
    for model_name, reason in errors_by_model.items():
        print(f"- {model_name}: {reason}")


if __name__ == "__main__":
    main()
