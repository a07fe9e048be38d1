"""A mock of the study's and COCO's servers, of configurable size: their paths and file formats, with synthetic images.

| file | modeled on |
| --- | --- |
| training table | the authors' notebook: its columns, four rows for each image, pandas' `to_excel` through xlwt |
| images | the sizes of the study's test images, and COCO's mean file size |
| annotations | the keys of COCO's published file, with polygons, and uncompressed run lengths for crowds |
| archive | six deflated members: instances_val2017.json, and five of random bytes |
| a missing file | S3's 404, or its 403 for clients without permission to list the bucket; S3 throttles with 503 |
"""

import io
import itertools
import json
import math
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from urllib.parse import urlsplit

import numpy as np
from PIL import Image

from dataset_builder.study import published_files
from dataset_builder.study.tables import read_table

from .study import TEST_TABLE, TRAIN_COLUMNS, TRAIN_TABLE, write_xls

TABLES, COCO = (urlsplit(url).path for url in (published_files.TABLES_URL, published_files.COCO_URL))
ARCHIVE = f"{COCO}/annotations/annotations_trainval2017.zip"
ARCHIVE_MEMBERS = [
    f"{task}_{split}2017" for task in ("instances", "captions", "person_keypoints") for split in ("train", "val")
]
FIRST_TRAINING_ID = 600_000  # greater than every COCO image ID


@dataclass(frozen=True)
class Mirror:
    files: dict  # by path on the server
    injected_responses: dict
    usable_rows: int  # the usable row count of the training table


def write_mirror(root, test_table_path, *, training_images, annotated_images, archive_bytes):
    root.mkdir(parents=True, exist_ok=True)
    test_rows_by_image = read_table(test_table_path, has_responses=True).group_by_image()
    test_sizes = {image_id: rows[0].size for image_id, rows in test_rows_by_image.items()}
    training_ids = range(FIRST_TRAINING_ID, FIRST_TRAINING_ID + training_images)
    training_sizes = dict(zip(training_ids, itertools.cycle(test_sizes.values())))
    rows = [
        row
        for index, image_id in enumerate(training_ids)
        for row in _generate_training_rows(index, image_id, training_sizes[image_id])
    ]
    rows[5::1000] = rows[4::1000]  # duplicate rows
    write_xls(root / TRAIN_TABLE, [TRAIN_COLUMNS, *([index, *row] for index, row in enumerate(rows))])
    files = {f"{TABLES}/{TRAIN_TABLE}": root / TRAIN_TABLE}
    files[f"{TABLES}/{TEST_TABLE}"] = shutil.copyfile(test_table_path, root / TEST_TABLE)
    files[ARCHIVE] = write_archive(
        root / "archive.zip", _generate_annotations(test_rows_by_image, annotated_images), archive_bytes
    )

    def write_image(directory, image_id, size):
        path = root / f"{image_id:012d}.jpg"
        path.write_bytes(_generate_image_bytes(image_id, size))
        files[f"{COCO}/{directory}/{path.name}"] = path

    with ThreadPoolExecutor() as pool:
        for directory, split_sizes in (("val2017", test_sizes), ("train2017", training_sizes)):
            list(pool.map(write_image, itertools.repeat(directory), split_sizes, split_sizes.values()))
    del files[f"{COCO}/train2017/{training_ids[2]:012d}.jpg"]

    failure_sequences = itertools.cycle([["cut"], [503], ["drop"], ["cut", "drop", 500]])
    injected_responses = {
        path: list(sequence) for path, sequence in zip(sorted(files)[5::41], failure_sequences, strict=False)
    }
    injected_responses[ARCHIVE] = [None, None, "cut", 503]
    injected_responses[f"{COCO}/train2017/{training_ids[7]:012d}.jpg"] = [(429, {"Retry-After": "2"})]
    return Mirror(files, injected_responses, len(rows) - 4)


def write_archive(path, annotations, byte_count):
    rng = np.random.default_rng(0)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=6) as archive:
        for member in ARCHIVE_MEMBERS:
            if member == "instances_val2017":
                archive.writestr(f"annotations/{member}.json", annotations)
            else:
                archive.writestr(f"annotations/{member}.json", rng.bytes(byte_count // 5), compresslevel=0)
    return path


def _generate_training_rows(image_index, image_id, size):
    rng = np.random.default_rng(image_id)
    center = [int(side // 2 + rng.integers(-20, 21)) for side in size]
    for (distance, radius), label in itertools.product((("close", 104), ("far", 203)), ("same", "diff")):
        dot = [-1, -1]
        while not all(0 <= coordinate < side for coordinate, side in zip(dot, size, strict=True)):
            angle, radius = rng.uniform(0, 2 * math.pi), radius - 0.2
            dot = [round(center[0] + radius * math.cos(angle)), round(center[1] + radius * math.sin(angle))]
        file_name = f"{image_id:012d}.jpg"
        yield [image_index, image_id, file_name, label, distance, str(center), str(dot), math.dist(center, dot), 0, 1]


def _generate_image_bytes(image_id, size):
    """Encode noise that compresses like a natural image. Some IDs give grayscale, CMYK, an EXIF rotation or a PNG."""
    coarse_pixels = np.random.default_rng(image_id).integers(0, 256, (size[1] // 4, size[0] // 4, 3), np.uint8)
    image = Image.fromarray(coarse_pixels).resize(size)
    buffer = io.BytesIO()
    exif = Image.Exif()
    variant = image_id % 100
    if variant in (4, 5):
        exif[274] = {4: 6, 5: 3}[variant]
    image = image.convert({6: "L", 7: "L", 8: "CMYK"}.get(variant, "RGB"))
    image.save(buffer, "PNG" if image_id % 5000 == 9 else "JPEG", quality=90, exif=exif)
    return buffer.getvalue()


def _generate_annotations(test_rows_by_image, image_count):
    """Encode annotations with squares around the test images' dots, and about as many polygons per image as COCO."""
    rng, images, annotations = np.random.default_rng(0), [], []
    extra_ids = (image_id for image_id in itertools.count(1) if image_id not in test_rows_by_image)

    def generate_polygon(size):
        return [(rng.uniform(0.2, 0.8, 2) * size + rng.normal(0, 20, (30, 2))).clip(0).round(2).ravel().tolist()]

    for image_id in [*test_rows_by_image, *itertools.islice(extra_ids, image_count - len(test_rows_by_image))]:
        rows, file_name = test_rows_by_image.get(image_id, []), f"{image_id:012d}.jpg"
        width, height = size = rows[0].size if rows else (640, 480)
        entry = {
            "license": 1,
            "file_name": file_name,
            "coco_url": f"http://photos.invalid/{file_name}",
            "height": height,
        }
        images.append(entry | {"width": width, "date_captured": "2013-11-20 01:00:50", "id": image_id})
        polygons_by_object = {}
        for trial in (row.trial for row in rows):
            peripheral_object = trial.center_object_index if trial.is_same else trial.other_object_index
            for index, (x, y) in (
                (trial.center_object_index, trial.center_xy),
                (peripheral_object, trial.peripheral_xy),
            ):
                corners = np.array([x, y]) + 24 * np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)])
                polygons_by_object.setdefault(index, []).append(corners.clip(0, size).ravel().tolist())
        segmentations = [
            polygons_by_object.get(index) or generate_polygon(size)
            for index in range(max([6, *polygons_by_object]) + 1)
        ]
        if image_id % 10 == 0:
            segmentations.append({"counts": [900, 50, width * height - 950], "size": [height, width]})
        for segmentation in segmentations:
            entry = {"segmentation": segmentation, "area": 702.1, "iscrowd": int(isinstance(segmentation, dict))}
            annotations.append(entry | {"image_id": image_id, "bbox": [0, 0, 9, 9], "category_id": 1})
    annotations = [entry | {"id": index} for index, entry in enumerate(annotations)]
    content = {"info": {}, "licenses": [{"url": "http://licence.invalid", "id": 1, "name": "Test licence"}]}
    content |= {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "shape"}]}
    return json.dumps(content, separators=(",", ": ")).encode()
