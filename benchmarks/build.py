"""Measure the speed and memory of `two-dot build --train-from`, for about 30,000 trials from few and many images."""

import argparse
import json
from pathlib import Path

from tabulate import tabulate

from benchmarks.support.measurement import describe_hardware, measure_cli_run, use_empty_cache
from dataset_builder.storage.manifest import read_manifest


def write_repeated_annotations(annotations_path: Path, copy_count: int, output_path: Path) -> int:
    """Write COCO annotations that list every image `copy_count` times under distinct IDs. Return the image count."""
    coco, id_offset = json.loads(annotations_path.read_bytes()), 10**7
    for key, id_field in (("images", "id"), ("annotations", "image_id")):
        coco[key] = [
            entry | {id_field: entry[id_field] + copy_index * id_offset}
            for copy_index in range(copy_count)
            for entry in coco[key]
        ]
    output_path.write_text(json.dumps(coco))
    return len(coco["images"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("annotations", type=Path)
    parser.add_argument("images", type=Path)
    arguments, build_flags = parser.parse_known_args()
    rows = []
    for copy_count, placement_count in ((1, 4), (1, 16), (8, 2)):
        with use_empty_cache() as temporary_directory:
            image_count = write_repeated_annotations(
                arguments.annotations, copy_count, temporary_directory / "instances.json"
            )
            training_flags = [
                "--train-from",
                temporary_directory / "instances.json",
                arguments.images,
                "--placements",
                placement_count,
            ]
            seconds, peak_gb = measure_cli_run(
                "build", *build_flags, *training_flags, "--out", temporary_directory / "out"
            )
            trial_count = read_manifest(temporary_directory / "out")["train"].trial_count
        rows.append(
            [
                image_count,
                placement_count,
                trial_count,
                round(seconds, 1),
                round(image_count / seconds),
                round(peak_gb, 2),
            ]
        )
    header = ("images read", "placements", "trials", "seconds", "images a second", "peak GB")
    print(f"{tabulate(rows, header, 'github', intfmt=',')}\n\n{describe_hardware()}")


if __name__ == "__main__":
    main()
