"""When a local checkpoint was saved, which distinguishes two trainings that wrote to one directory."""

import re
from contextlib import suppress
from pathlib import Path

from harness.backbones.checkpoints.checkpoint import Checkpoint
from harness.backbones.checkpoints.history import read_directory_step


def read_save_times(checkpoint: Checkpoint) -> list[float] | None:
    """Return the modification times of the checkpoint and of the oldest checkpoint that is now in its directory."""
    if not checkpoint.history.training_run_id:
        return None
    path = (checkpoint.weights or Path((checkpoint.lora_adapter or checkpoint).source)).resolve()
    if path.is_file() and read_directory_step(path.parent) is not None:
        path = path.parent

    def get_pattern(entry: Path) -> str:
        return re.sub(r"\d+", "", entry.name) if entry.is_dir() else entry.suffix

    with suppress(OSError):  # a training process may delete old checkpoints at any time
        times = [entry.stat().st_mtime for entry in path.parent.iterdir() if get_pattern(entry) == get_pattern(path)]
        return [path.stat().st_mtime, min(times)]
    return None
