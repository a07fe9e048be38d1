"""Infer a local checkpoint's model name, training step and run from its path."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from harness.backbones.options import TrainingHistory
from harness.runtime.storage import hash_values
from harness.stored_strings import UNNAMED_RUN

# A number is a step only after one of these prefixes, so resnet18.pth is not step 18. Finer units take precedence.
STEP_PREFIXES = ("global_?step|step", "iteration|iter", "checkpoint|ckpt|training|manual", "epoch|ep")
STEP_NUMBER = r"(?!20\d\d-?[01]\d-?[0-3]\d)(\d{1,3}(?:_\d{3})+|\d+)(?![a-z\d]|\.\d)"  # 500 or 10_000, but no date
STEP_FILE_PATTERNS = (
    *(rf"(?<![a-z])(?:{prefixes})[-_=]?{STEP_NUMBER}" for prefixes in STEP_PREFIXES),
    rf"^(?:model[-_]?)?{STEP_NUMBER}\.",
)
STEP_DIRECTORY_PATTERN = re.compile(rf"(?:{'|'.join(STEP_PREFIXES)})[-_=]?{STEP_NUMBER}", re.IGNORECASE)
METRIC_PATTERN = (
    r"(val_)?(\w*=|(loss|acc(uracy)?|top\d|m?iou|map|auc|f1|score|err(or)?)[-_]?)\d+\.\d+|best_\w+?(?=_(it|ep))"
)
# The parts of a file name that vary within a run: steps, metric values, and words that name no particular model.
GENERIC_NAME_PATTERN = re.compile(
    "|".join([*STEP_FILE_PATTERNS[:-1], r"^(model[-_]?)?[\d_]+(?=\.)", METRIC_PATTERN])
    + r"|(?<![a-z])(checkpoint|ckpt|model|weights|last|latest|best|final|teacher|pth|pt|tar|bin|safetensors)(?![a-z])"
)
CONTAINER_DIRECTORY_PATTERN = re.compile(
    r"checkpoints?|ckpts?|eval|weights|(saved_)?models|snapshots|lightning_logs", re.IGNORECASE
)


def infer_file_history(path: Path, stored_step: int | None) -> tuple[str, TrainingHistory]:
    """The files of a directory are one run only if their names agree apart from `GENERIC_NAME_PATTERN`.

    Results are shared, so the directory's name is used only if the path has a step, and so needs a run's name.
    """
    directory, name = path.parent.resolve(), path.name.lower()
    matches = (re.search(pattern, name) for pattern in STEP_FILE_PATTERNS)
    path_step = next((int(match[1]) for match in matches if match), _parse_directory_step(directory))
    series_name = "_".join(re.findall(r"[^\W_]+", GENERIC_NAME_PATTERN.sub(" ", name)))
    history = _create_history(
        directory, path_step if stored_step is None else stored_step, series_name, path_step is not None
    )
    model_name = path.name if path_step is None else _create_model_name(directory, path.name)
    return model_name, replace(history, is_step_assumed=history.is_step_assumed and stored_step is None)


def infer_directory_history(directory: Path) -> tuple[str, TrainingHistory]:
    directory, step = directory.resolve(), read_directory_step(directory)
    # A directory name such as a Trainer's checkpoint-500 is ambiguous, so the model name includes the run name.
    is_checkpoint = _parse_directory_step(directory) is not None or directory.name.startswith("checkpoint")
    history = _create_history(directory.parent if is_checkpoint else directory, step)
    name = _create_model_name(directory.parent, directory.name) if is_checkpoint else directory.name
    is_declared = (directory / "trainer_state.json").is_file()
    return name, replace(history, is_step_assumed=False, is_run_assumed=False) if is_declared else history


def read_directory_step(directory: Path) -> int | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return int(json.loads((directory / "trainer_state.json").read_bytes())["global_step"])
    return _parse_directory_step(directory.resolve())


def _parse_directory_step(directory: Path) -> int | None:
    if directory.name.isdecimal():  # a step in eval/12499, but elsewhere possibly a job ID
        return int(directory.name) if directory.parent.name in ("eval", "ckpt") else None
    return int(match[1]) if (match := STEP_DIRECTORY_PATTERN.fullmatch(directory.name)) else None


def _find_run_directory(directory: Path) -> Path:
    return next(
        candidate
        for candidate in (directory, *directory.parents)
        if not CONTAINER_DIRECTORY_PATTERN.fullmatch(candidate.name) and _parse_directory_step(candidate) is None
    )


def _get_run_name(run_directory: Path) -> str:
    if run_directory == Path.home().resolve() or not run_directory.name:
        return UNNAMED_RUN
    if re.fullmatch(r"version_\d+", run_directory.name):  # Lightning names every run version_N
        return f"{_get_run_name(_find_run_directory(run_directory.parent))}/{run_directory.name}"
    return run_directory.name


def _create_model_name(directory: Path, *suffixes: str) -> str:
    """Join the run name, the names of the subdirectories that distinguish the run's checkpoints, and `suffixes`."""
    run_directory = _find_run_directory(directory)
    subdirectory_names = (
        name for name in directory.relative_to(run_directory).parts if not CONTAINER_DIRECTORY_PATTERN.fullmatch(name)
    )
    return "/".join([_get_run_name(run_directory), *subdirectory_names, *suffixes])


def _create_history(directory: Path, step: int | None, series_name: str = "", is_named: bool = True) -> TrainingHistory:
    run_directory = _find_run_directory(directory)
    run_name = "/".join(filter(None, (_get_run_name(run_directory) if is_named else UNNAMED_RUN, series_name)))
    return (
        TrainingHistory()
        if step is None
        else TrainingHistory(step, run_name, hash_values(str(run_directory))[:16], True, True)
    )
