"""The stored format of distillation.json, which defines a run. A resumed run must match it."""

import json
from pathlib import Path
from typing import Any

from dataset_builder.common.overwrite import check_overwrite, is_empty_directory
from dataset_builder.common.paths import expand_user_path
from harness.backbones.checkpoints.checkpoint import Checkpoint
from harness.data.split import Dataset
from harness.errors import HarnessError

from .config import DistillationConfig

RECORD_FILE = "distillation.json"
CHECKPOINTS_DIRECTORY = "checkpoints"
LOG_KEY = "log"  # present once training has finished


def create_record(
    student: Checkpoint, teacher: Checkpoint, data: str | Path, benchmark: Dataset, config: DistillationConfig
) -> dict[str, Any]:
    """Return the keys that are known before the models and images are loaded."""
    return {
        "student": {"name": student.name, "revision": student.revision},
        "teacher": {"name": teacher.name, "revision": teacher.revision},
        "data": expand_user_path(data).resolve().name if expand_user_path(data).is_dir() else str(data),
        "kept_out": benchmark.test.info.format_summary(),
        "recipe": serialize_config(config),
    }


def serialize_resolved_run(config: DistillationConfig, images_hash: str, process_count: int) -> dict[str, Any]:
    """Return the remaining keys. `config` has its defaults filled in."""
    return {
        "settled recipe": serialize_config(config),
        "set of images": images_hash,
        "number of processes": process_count,
    }


def serialize_config(config: DistillationConfig) -> dict[str, Any]:
    """Return the stored settings. A record without "name" has the recipe "ours"."""
    return ({} if config.recipe == "ours" else {"name": config.recipe}) | {
        "objective": config.objective,
        "self_label": config.self_label,
        "streaming": config.streaming,
        "max_steps": config.max_steps,
        "batch_size": config.batch_size,
        "accumulate": config.accumulate,
        "size": config.size,
        "seed": config.seed,
        "weight": config.weight,
        "epochs": config.epochs,
        "learning_rate": config.learning_rate,
        "blocks": config.blocks,
        "teacher_tap": config.teacher_tap,
    }


def check_output_directory(directory: Path, record: dict[str, Any], resume: bool) -> None:
    """Raise unless `directory` is new or empty, or `resume` is set and it has an unfinished run equal to `record`."""
    stored_record = json.loads((directory / RECORD_FILE).read_bytes()) if (directory / RECORD_FILE).is_file() else {}
    is_resumable = (
        resume
        and bool(stored_record)
        and (LOG_KEY not in stored_record or (directory / CHECKPOINTS_DIRECTORY).exists())
    )
    accepted_text = "an empty directory or, with --resume (resume=True), an unfinished run"
    check_overwrite(
        directory, HarnessError, is_replaceable=is_resumable or is_empty_directory(directory), accepted=accepted_text
    )
    if changed_keys := [key for key in record if stored_record and record[key] != stored_record.get(key)]:
        raise HarnessError(
            f"The run in {directory} was started with a different {changed_keys[0]!r} in {RECORD_FILE}: "
            f"{stored_record.get(changed_keys[0])}. --resume (resume=True) requires the same value."
        )
