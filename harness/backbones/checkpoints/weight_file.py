"""Read a raw weight file: its tensors under flattened keys, and its training metadata."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import safe_open

from harness.backbones.normalization import Normalization
from harness.errors import BackboneError, wrap_backbone_errors
from harness.stored_strings import NormalizationOrigin

from .unpickling import StubObject, load_untrusted_pickle

StateDict = dict[str, torch.Tensor]

TRAINING_STATE_KEY_PATTERN = re.compile(r"(\w+_)?(optim|optimizer|scheduler|scaler|rng)(_states?)?(_dict)?|loops")
STEP_KEYS = ("global_step", "step", "iteration", "iter", "epoch")
SETTINGS_KEYS = ("args", "hyper_parameters", "hparams", "config", "cfg", "pretrained_cfg")


@dataclass(frozen=True)
class WeightFile:
    # The keys of nested dicts are joined by dots. The tensors may be memory-mapped: copy them before storing them.
    tensors: StateDict
    step: int | None
    normalization: Normalization | None
    architecture: str | None  # the architecture's name in the training script

    def compute_hash(self) -> str:
        """Hash everything in the file that can affect the features."""
        hasher = xxhash.xxh3_128(repr(self.normalization and self.normalization.to_dict()).encode())
        for key, tensor in sorted(self.tensors.items()):
            hasher.update(f"{key} {tensor.dtype} {tuple(tensor.shape)}".encode())
            hasher.update(tensor.contiguous().flatten().view(torch.uint8).numpy().data)
        return hasher.hexdigest()


def remove_wrapper_segments(state: StateDict) -> StateDict:
    """Remove the key segments that `torch.compile`, activation checkpointing and FSDP insert at any depth."""
    return {re.sub(r"(?<![^.])_(orig_mod|\w+_wrapped_module)\.", "", key): tensor for key, tensor in state.items()}


def read_weight_file(path: Path) -> WeightFile:
    if path.is_dir():
        raise BackboneError(
            f"--weights (weights=) must be a file, but {path} is a directory. Pass a checkpoint directory as the model."
        )
    if not path.is_file():
        raise BackboneError(f"The --weights (weights=) file {path} does not exist.")
    with wrap_backbone_errors(f"{path} is not a complete file from torch.save or safetensors"):
        content = _read_safetensors(path) if path.suffix == ".safetensors" else load_untrusted_pickle(path)
        tensors = remove_wrapper_segments(dict(_iter_tensors(content)))
    if not tensors:
        raise BackboneError(
            f"{path} contains no state dict. Pickled code is never executed, so if this is a pickled model or a shard "
            "of a distributed checkpoint, load it yourself and save its full state_dict()."
        )
    settings = {key: _get_fields(content.get(key)) for key in SETTINGS_KEYS}
    normalization = next(filter(None, map(_extract_normalization, (content, *settings.values()))), None)
    if (
        not normalization
        and "arch" in content
        and isinstance(content.get("version"), int)
        and "mean" in settings["args"]
    ):
        import timm  # its train.py wrote the file, and used the default mean and std of the model that it names

        if config := timm.models.get_pretrained_cfg(name := str(settings["args"].get("model"))):
            normalization = Normalization(config.mean, config.std, NormalizationOrigin.TIMM_CONFIG.format(name))
    architecture = content["arch"] if isinstance(content.get("arch"), str) else None
    return WeightFile(tensors, _extract_step(content), normalization, architecture)


def _read_safetensors(path: Path) -> dict[str, Any]:
    content = {}
    with safe_open(path, "pt") as file:
        for key, text in (file.metadata() or {}).items():
            with suppress(ValueError):
                content[key] = json.loads(text)
        return content | {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 (`file` is not a dict)


def _iter_tensors(content: Any, prefix: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(content, dict) and "param_groups" not in content:
        for key, value in content.items():
            if isinstance(key, str) and (prefix or not TRAINING_STATE_KEY_PATTERN.fullmatch(key)):
                if isinstance(value, torch.Tensor):
                    yield prefix + key, value
                else:
                    yield from _iter_tensors(value, f"{prefix}{key}.")


def _get_fields(settings: Any) -> dict[Any, Any]:
    """Return the items of a dict, or the attributes of an unpickled object such as an `argparse.Namespace`."""
    if isinstance(settings, StubObject) and isinstance(settings.attributes, dict):
        return settings.attributes | settings
    return settings if isinstance(settings, dict) else {}


def _extract_numbers(value: Any) -> list[float]:
    if isinstance(value, torch.Tensor) and value.numel() <= 3:
        value = value.flatten().tolist()
    values = value if isinstance(value, list | tuple) else [value]
    return list(values) if all(type(item) in (int, float) for item in values) else []


def _extract_step(content: dict[Any, Any]) -> int | None:
    candidates = (number for key in STEP_KEYS for number in _extract_numbers(content.get(key)))
    return next((int(number) for number in candidates if number >= 0 and float(number).is_integer()), None)


def _extract_normalization(settings: dict[Any, Any]) -> Normalization | None:
    for prefix in ("", "image_"):
        stored_values = settings.get(f"{prefix}mean"), settings.get(f"{prefix}std")
        # timm stores --mean 0.5 as a list of one number, which applies to all channels.
        mean, std = (
            _extract_numbers(item * 3 if isinstance(item, list) and len(item) == 1 else item) for item in stored_values
        )
        if len(mean) == len(std) == 3 and max(*mean, *std) <= 1 and min(std) > 0:
            return Normalization(tuple(map(float, mean)), tuple(map(float, std)), NormalizationOrigin.CHECKPOINT)
    return None
