"""Files in the study's and COCO's formats. The scenes are synthetic and the reaction times are simulated."""

import io
import itertools
import json
import math
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xlwt
from PIL import Image
from pycocotools import mask as rle

from dataset_builder.demo import generate_scenes

TEST_IDS, TRAIN_IDS, PARTICIPANT_COUNT = range(1000, 1024), range(2000, 2013), 12
TEST_TABLE, TRAIN_TABLE = "test_data_grouping_with_all_beh.xls", "train_data_grouping.xls"
COLUMNS = ["image_id", "img_id", "img_name", "same_diff", "close_far", "first_dot_xy", "second_dot_xy"]
COLUMNS += ["same_object_anns_ind", "diff_object_anns_ind", "distance", "img_shape"]
# The columns that the authors' notebook prints before `to_excel`, which adds the unnamed index. There is no img_shape.
TRAIN_COLUMNS = ["", *COLUMNS[:7], "distance", "same_object_anns_ind", "diff_object_anns_ind"]
RAW_LOG = "human_grouping_data.xls"
LOG_COLUMNS = ["RECORDING_SESSION_LABEL", "trial_type", "img_id", "same_diff", "close_far", "same_button"]
LOG_COLUMNS += ["REACTION_TIME", "RT_EVENT_BUTTON_ID"]
LOGGED_COUNT = 10  # of the 12 participants


@dataclass
class Study:
    root: Path
    test_rows: list
    train_rows: list

    @property
    def tables(self):
        return self.root / "tables"

    @property
    def coco(self):
        return self.root / "coco"

    def copy_to(self, root):
        shutil.copytree(self.root, root)
        return Study(root, [list(row) for row in self.test_rows], [list(row) for row in self.train_rows])

    def get_image_path(self, image_id):
        return self.coco / ("val2017" if image_id in TEST_IDS else "train2017") / f"{image_id:012d}.jpg"

    def get_annotations_path(self, split="val2017"):
        return self.coco / "annotations" / f"instances_{split}.json"


def write_xls(path, rows):
    workbook = xlwt.Workbook()
    sheet = workbook.add_sheet("Sheet1")
    for row_index, row in enumerate(rows):
        for column_index, value in enumerate(row):
            sheet.write(row_index, column_index, value)
    workbook.save(str(path))


def encode_rle(mask):
    encoded = rle.encode(np.asfortranarray(mask.astype(np.uint8)))
    return {"size": encoded["size"], "counts": encoded["counts"].decode()}


def create_log_rows(study):
    """Where the table has no time, the participant errs on even rows and gives no answer on odd ones."""
    rows = [LOG_COLUMNS]
    for (row_index, row), index in itertools.product(enumerate(study.test_rows[1:]), range(LOGGED_COUNT)):
        rt_ms, same_button = row[len(COLUMNS) + 2 + 2 * index], 6 + index % 2
        button = same_button if (row[3] == "same") == (rt_ms > 0) else 13 - same_button
        answer = [rt_ms, button] if rt_ms > 0 else [".", "."] if row_index % 2 else [700, button]
        rows.append([f"P{index}", "exp", row[1], row[3], row[4], same_button, *answer])
    return [*rows, ["P0", "practice", *rows[1][2:6], 5, 6], ["excluded", *rows[1][1:]]]


def write_study(root):
    participant_columns = [column for index in range(PARTICIPANT_COUNT) for column in (f"P{index}", f"P{index}_p")]
    study = Study(root, [[*COLUMNS, "subs_mean_rt", "subs_mean_p", *participant_columns]], [list(TRAIN_COLUMNS)])
    rng = np.random.default_rng(0)
    study.tables.mkdir(parents=True)
    for split, image_ids, rows in (("val2017", TEST_IDS, study.test_rows), ("train2017", TRAIN_IDS, study.train_rows)):
        coco = {"licenses": [{"id": 1, "name": "Test licence", "url": "http://licence.invalid"}]}
        coco |= {"images": [], "annotations": []}
        for image_index, scene in enumerate(generate_scenes(image_ids, 1 if image_ids is TEST_IDS else 4)):
            path, (width, height) = study.get_image_path(scene.image_id), scene.size
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(scene.image_bytes)
            image = {"id": scene.image_id, "file_name": path.name, "width": width, "height": height, "license": 1}
            coco["images"].append(image | {"flickr_url": f"http://photos.invalid/{image_index}"})
            for png in scene.masks.values():
                segmentation = encode_rle(np.asarray(Image.open(io.BytesIO(png))))
                entry = {"id": 9000 - len(coco["annotations"]), "image_id": scene.image_id, "iscrowd": 0}
                coco["annotations"].append(entry | {"segmentation": segmentation})
            for trial in scene.trials:
                object_indices = [
                    list(scene.masks).index(index) for index in (trial.center_object_index, trial.other_object_index)
                ]
                row = [image_index, scene.image_id, path.name, "same" if trial.is_same else "diff", trial.distance]
                row += [str(list(trial.center_xy)), str(list(trial.peripheral_xy))]
                distance_px = math.dist(trial.center_xy, trial.peripheral_xy)
                if image_ids is TRAIN_IDS:
                    row = [len(rows) - 1, *row, distance_px, *object_indices]
                else:
                    row += [*object_indices, distance_px, str((height, width, 3))]
                    same_rt_ms = 880 if trial.distance == "far" else 800
                    mean_rt_ms = (same_rt_ms if trial.is_same else 950) + rng.normal(0, 60)
                    rts_ms = np.where(
                        rng.random(PARTICIPANT_COUNT) < 0.3, -1, rng.normal(mean_rt_ms, 60, PARTICIPANT_COUNT).round()
                    ).tolist()
                    row += [mean_rt_ms, 50.0, *(value for rt_ms in rts_ms for value in (rt_ms, 50.5))]
                rows.append(row)
        study.get_annotations_path(split).parent.mkdir(exist_ok=True)
        study.get_annotations_path(split).write_text(json.dumps(coco))
    write_xls(study.tables / TEST_TABLE, study.test_rows)
    write_xls(study.tables / TRAIN_TABLE, study.train_rows)
    return study
