"""Build a dataset of generated trials for choosing hyperparameters. Its test split is a third of the images."""

import argparse
from pathlib import Path

from dataset_builder.coco.generated import generate_split
from dataset_builder.storage.directory import write_dataset
from dataset_builder.trials import SplitSource

PLACEMENT_COUNTS = {"test": 4, "train": 16}


def create_split_source(annotation_file: Path, image_directory: Path, split_name: str) -> SplitSource:
    def is_excluded(image_id: int, *_: object) -> bool:
        return (image_id % 3 == 0) != (split_name == "test")

    return generate_split(
        annotation_file,
        image_directory,
        is_excluded,
        placement_count=PLACEMENT_COUNTS[split_name],
        seed=0,
        allow_partial=False,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("annotations", type=Path, help="a COCO-format file without the benchmark's test images")
    parser.add_argument("images", type=Path)
    parser.add_argument("--out", type=Path, default="pool-dataset")
    arguments = parser.parse_args()
    sources = {name: create_split_source(arguments.annotations, arguments.images, name) for name in PLACEMENT_COUNTS}
    for name, split_info in write_dataset(arguments.out, sources).items():
        print(f"{name}: {split_info.format_summary()}")


if __name__ == "__main__":
    main()
