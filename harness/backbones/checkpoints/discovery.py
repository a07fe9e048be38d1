"""Find a checkpoint and identify its weights, without loading them."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from dataset_builder.common.paths import expand_user_path
from dataset_builder.storage.manifest import compute_checksum
from harness.backbones.options import ParsedOptions, TrainingHistory
from harness.data.study_models import resolve_repo_id
from harness.errors import BackboneError
from harness.runtime.hub import download_hub_file, is_hub_id, wrap_hub_errors
from harness.runtime.storage import hash_values
from harness.stored_strings import Library, NormalizationOrigin

from .checkpoint import Checkpoint, Location
from .history import infer_directory_history, infer_file_history, read_directory_step
from .weight_file import read_weight_file

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")
CONFIG_FILE_PATTERN = re.compile(r"(\w*processor_|adapter_)?config\.json|.*\.index\.json")
STANDARD_WEIGHT_FILE_PATTERN = re.compile(r"(pytorch_|adapter_)?model(-\d+-of-\d+)?\.(safetensors|bin|pth)")
TRAINING_STATE_FILE_PATTERN = re.compile(
    r"(optimizer|scheduler|scaler|rng_state|random_states|training_args|trainer_state)[._].*"
)
RAW_WEIGHT_SUFFIXES = (*WEIGHT_SUFFIXES, ".ckpt", ".tar")
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
LORA_CONFIG_FILE = "adapter_config.json"
RAW_WEIGHTS_HINT = "To load a raw weight file, pass an architecture as the model and the file as --weights (weights=)."
NO_CONFIG_HINT = f"{RAW_WEIGHTS_HINT} For open_clip's format, load the model and pass model.visual to harness.evaluate."


def find_checkpoint(model: str | Path, options: ParsedOptions = ParsedOptions()) -> Checkpoint:
    if options.weights is None:
        validate_part_option(options)
        checkpoint = _resolve_checkpoint(model, options.revision)
    elif (options.weights / LORA_CONFIG_FILE).is_file():
        validate_part_option(replace(options, weights=None))
        checkpoint = _resolve_lora_directory(options.weights, _resolve_checkpoint(model, options.revision))
    else:
        checkpoint = _resolve_weight_file(model, options.weights, options)
    is_local = contains_model(path := expand_user_path(model))
    lookup = (
        str(path.resolve() if is_local else model),
        replace(options, weights=options.weights and options.weights.absolute()),
    )
    return checkpoint if checkpoint.revision == checkpoint.commit else replace(checkpoint, local_lookup=lookup)


def require_unchanged_files(checkpoint: Checkpoint) -> None:
    """Raise if a local checkpoint no longer has the revision that the cache and the result will record."""
    if (
        checkpoint.local_lookup is not None
        and find_checkpoint(*checkpoint.local_lookup).revision != checkpoint.revision
    ):
        raise BackboneError(f"The files of {checkpoint.name} changed during this run. Evaluate a copy of them.")


def validate_part_option(options: ParsedOptions) -> None:
    if options.part is not None and options.weights is None:
        raise BackboneError(f"--part (part=) is {options.part!r}, which requires --weights (weights=) to be a file.")


def list_checkpoints(run_directory: str | Path) -> list[Path]:
    """Return the checkpoint directories of a Trainer run, sorted by step."""
    steps = {
        path: read_directory_step(path)
        for path in expand_user_path(run_directory).glob("checkpoint-*")
        if contains_model(path)
    }
    return [path for _, path in sorted((step, path) for path, step in steps.items() if step is not None)]


def contains_model(directory: Path) -> bool:
    return (directory / "config.json").is_file() or (directory / LORA_CONFIG_FILE).is_file()


def _resolve_checkpoint(model: str | Path, revision: str | None, hash_weights: bool = True) -> Checkpoint:
    """Resolve a directory or a Hub ID. If `hash_weights` is False, a directory's revision excludes its weight files."""
    path = expand_user_path(model)
    if path.is_dir():
        if revision:
            raise BackboneError(
                f"--revision (revision=) is {revision!r}, which requires a Hub ID, but {model} is a directory."
            )
        return _resolve_directory(path, hash_weights)
    if path.is_file():
        raise BackboneError(
            f"The model {model} is a file, which does not specify an architecture. Pass the architecture as the model "
            f"and the file as --weights (weights=), for example: two-dot evaluate resnet50 --weights {model}"
        )
    if path.suffix in RAW_WEIGHT_SUFFIXES:
        raise BackboneError(f"The file {model} does not exist. {RAW_WEIGHTS_HINT}")
    name, _, inline_revision = str(model).partition("@")
    if isinstance(model, Path) or not is_hub_id(name):
        raise BackboneError(
            f"The model {model} is neither a checkpoint directory nor a Hub ID such as facebook/dinov2-base."
        )
    if inline_revision and revision and inline_revision != revision:
        raise BackboneError(f"--revision (revision=) is {revision!r}, which conflicts with the revision in {model}.")
    if "/" not in (repo_id := resolve_repo_id(name)):
        _reject_timm_name(repo_id)
    return _resolve_hub_repo(repo_id, revision or inline_revision or None)


def _reject_timm_name(name: str) -> None:
    import timm

    if timm.is_model(name):
        tagged_names = timm.list_pretrained(name if "." in name else f"{name}.*")
        hint = f"For pretrained weights, pass a Hub ID such as timm/{tagged_names[0]}. " if tagged_names else ""
        raise BackboneError(
            f"The model {name} is a timm architecture. {hint}For custom weights, add --weights FILE (weights=)."
        )


def _resolve_hub_repo(repo_id: str, revision: str | None) -> Checkpoint:
    with wrap_hub_errors(repo_id, "model"):
        if not (config_path := download_hub_file(repo_id, ("config.json", LORA_CONFIG_FILE), revision)):
            raise BackboneError(f"The Hub repository {repo_id} has no config.json. {NO_CONFIG_HINT}")
        commit = config_path.parent.name  # the Hub cache stores files under snapshots/<commit>/
        if config_path.name == LORA_CONFIG_FILE:
            return _attach_lora_adapter(
                _resolve_lora_base(config_path), Location(repo_id, commit), repo_id, TrainingHistory(), commit
            )
    return Checkpoint(repo_id, repo_id, commit, commit, _read_config(config_path))


def _resolve_directory(directory: Path, hash_weights: bool) -> Checkpoint:
    if (directory / LORA_CONFIG_FILE).is_file():
        return _resolve_lora_directory(directory, _resolve_lora_base(directory / LORA_CONFIG_FILE, hash_weights))
    if not (directory / "config.json").is_file():
        hints = [
            f"It contains a training run: pass one of its checkpoints, such as {path}."
            for path in list_checkpoints(directory)
        ]
        raise BackboneError(
            f"The directory {directory} has no config.json, so it is not a transformers or timm checkpoint. "
            f"{hints[-1] if hints else NO_CONFIG_HINT}"
        )
    config = _read_config(directory / "config.json")
    checksums = {
        path.name: compute_checksum(path)
        for path in _list_model_files(directory, config)
        if hash_weights or path.suffix not in WEIGHT_SUFFIXES
    }
    name, history = infer_directory_history(directory)
    checkpoint = Checkpoint(name, str(directory.resolve()), None, _compute_revision(checksums), config, history)
    return checkpoint if _list_processor_files(directory) else _attach_local_processor(checkpoint, directory)


def _compute_revision(*identity: object) -> str:
    return f"files:{hash_values(*identity)[:32]}"


def _list_processor_files(directory: Path) -> list[Path]:
    return [directory / name for name in PROCESSOR_FILES if (directory / name).is_file()]


def find_processor_directory(directory: Path) -> Path | None:
    """Search `directory` for an image processor and then, for a Trainer checkpoint, its run directory."""
    directory = directory.resolve()
    candidates = [directory, directory.parent] if directory.name.startswith("checkpoint") else [directory]
    return next((candidate for candidate in candidates if _list_processor_files(candidate)), None)


def _attach_local_processor(checkpoint: Checkpoint, directory: Path) -> Checkpoint:
    if checkpoint.library == Library.TIMM or not (processor_directory := find_processor_directory(directory)):
        return checkpoint
    checksums = [compute_checksum(path) for path in _list_processor_files(processor_directory)]
    revision = _compute_revision(checkpoint.revision, checksums, NormalizationOrigin.CHECKPOINT)
    return replace(checkpoint, revision=revision, processor=Location(str(processor_directory)))


def _resolve_lora_base(config_path: Path, hash_weights: bool = True) -> Checkpoint:
    config = _read_config(config_path)
    hint = "Pass the base model as the model, and the LoRA adapter's directory as --weights (weights=)."
    if not (base_name := config.get("base_model_name_or_path")):
        raise BackboneError(f"{config_path} has no base_model_name_or_path. {hint}")
    try:
        if (expand_user_path(base_name) / LORA_CONFIG_FILE).is_file():
            raise BackboneError("It is itself a LoRA adapter.")
        return _resolve_checkpoint(base_name, config.get("revision"), hash_weights)
    except BackboneError as error:
        raise BackboneError(f"The LoRA adapter's base model, {base_name}, cannot be used. {error} {hint}") from error


def _resolve_lora_directory(directory: Path, base: Checkpoint) -> Checkpoint:
    if any(
        STANDARD_WEIGHT_FILE_PATTERN.fullmatch(path.name) and not path.name.startswith("adapter")
        for path in directory.iterdir()
    ):
        raise BackboneError(
            f"{directory} contains both model weights and a LoRA adapter, which may already be merged into them. Save "
            "the model and the LoRA adapter in separate directories."
        )
    checksums = {path.name: compute_checksum(path) for path in sorted(directory.glob("adapter_*")) if path.is_file()}
    checkpoint = _attach_lora_adapter(
        base, Location(str(directory.resolve())), *infer_directory_history(directory), checksums
    )
    return _attach_local_processor(checkpoint, directory)


def _attach_lora_adapter(
    base: Checkpoint, lora_adapter: Location, name: str, history: TrainingHistory, identity: object
) -> Checkpoint:
    if base.lora_adapter:
        raise BackboneError(f"The base model of {name} is also a LoRA adapter. Merge {base.name} with PEFT first.")
    checkpoint = replace(
        base, name=name, history=history, lora_adapter=lora_adapter, revision=_compute_revision(base.revision, identity)
    )
    try:
        with wrap_hub_errors(name, "model"):
            has_processor = lora_adapter.commit and download_hub_file(name, PROCESSOR_FILES, lora_adapter.commit)
    except BackboneError:  # offline, so whether the repository has an image processor is unknown
        origin = NormalizationOrigin.BASE_CHECKPOINT.format(base.name)
        return replace(checkpoint, revision=_compute_revision(checkpoint.revision, origin), processor_origin=origin)
    return replace(checkpoint, processor=lora_adapter) if has_processor else checkpoint


def _resolve_weight_file(model: str | Path, path: Path, options: ParsedOptions) -> Checkpoint:
    weight_file, name = read_weight_file(path), str(model)
    is_unqualified_name = isinstance(model, str) and is_hub_id(name) and "/" not in resolve_repo_id(name)
    if is_unqualified_name and not contains_model(Path(name)) and not Path(name).is_file():
        if options.revision:
            raise BackboneError(
                f"--revision (revision=) is {options.revision!r}, which requires a Hub ID, but {name} is interpreted "
                "as a timm architecture."
            )
        architecture = Checkpoint(name, name, None, f"timm:{name}", {"architecture": name}, is_timm_name=True)
    else:
        architecture = _resolve_checkpoint(model, options.revision, hash_weights=False)
    if architecture.lora_adapter:
        raise BackboneError(
            f"The model {model} is a LoRA adapter. With --weights (weights=), pass its base model instead."
        )
    name, history = infer_file_history(path, weight_file.step)
    revision = _compute_revision(architecture.revision, weight_file.compute_hash(), options.part)
    name = append_part_name(name, options.part)
    return replace(architecture, name=name, revision=revision, history=history, weights=path.absolute())


def append_part_name(name: str, part: str | None) -> str:
    return name if part is None else f"{name} ({part})"


def _list_model_files(directory: Path, config: dict[str, Any]) -> list[Path]:
    """Return the files that loading may read. Logs, optimizer state and other unrelated files are excluded."""
    paths = [
        path for path in directory.iterdir() if path.is_file() and not TRAINING_STATE_FILE_PATTERN.fullmatch(path.name)
    ]
    config_paths = [path for path in paths if CONFIG_FILE_PATTERN.fullmatch(path.name)]
    shard_names = {name for path in config_paths for name in _read_config(path).get("weight_map", {}).values()}
    declared_names = shard_names | {config.get("transformers_weights")}
    weight_paths = [
        path for path in paths if STANDARD_WEIGHT_FILE_PATTERN.fullmatch(path.name) or path.name in declared_names
    ]
    # Without a standard file name, timm loads any weight file. A checkpoint's custom code may also load any of them.
    if not weight_paths or "auto_map" in config:
        weight_paths = [path for path in paths if path.suffix in (*WEIGHT_SUFFIXES, ".py")]
    return config_paths + weight_paths


def _read_config(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise BackboneError(f"{path} does not contain a valid JSON object: {error}") from error
