"""Determine what a transformers checkpoint's image processor does to pixel values."""

from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from huggingface_hub import constants
from PIL import Image
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES

from harness.backbones.checkpoints.checkpoint import Checkpoint, Location
from harness.backbones.checkpoints.discovery import find_processor_directory
from harness.backbones.normalization import Normalization
from harness.errors import BackboneError, get_first_line
from harness.stored_strings import NormalizationOrigin

TEST_COLORS = ((0, 0, 0), (255, 255, 255), (200, 120, 30))  # the third verifies what the first two imply


def load_processor(location: Location, trust_remote_code: bool) -> Any:
    options = {"revision": location.commit, "subfolder": location.subfolder, "trust_remote_code": trust_remote_code}
    try:
        return transformers.AutoImageProcessor.from_pretrained(location.source, **options)
    except (OSError, ValueError):
        with suppress(OSError, ValueError):
            return transformers.AutoVideoProcessor.from_pretrained(location.source, **options)
        raise


def read_normalization(model: Any, checkpoint: Checkpoint | None, trust_remote_code: bool) -> Normalization | None:
    if checkpoint:
        return _load_normalization(checkpoint.processor_location, checkpoint.processor_origin, trust_remote_code)
    if not (source := model.name_or_path or model.config.name_or_path):
        return _infer_family_normalization(model)
    # A live module records neither its revision nor its subfolder, so it may be any local checkpoint of `source`.
    locations, normalizations = _list_local_checkpoints(source), []
    for location in locations:
        with suppress(BackboneError):
            normalizations.append(_load_normalization(location, NormalizationOrigin.CHECKPOINT, trust_remote_code))
    if len({normalization.values for normalization in normalizations}) > 1:
        raise BackboneError(
            f"The revisions or subfolders of {source} have different image processors, and a live module does not "
            "record which one it was loaded from. Pass --mean (mean=) and --std (std=)."
        )
    origin = NormalizationOrigin.UNKNOWN_REVISION.format(Path(source).name)
    if not normalizations:
        return _load_normalization(Location(source), origin, trust_remote_code)
    return normalizations[0] if len(normalizations) == len(locations) else replace(normalizations[0], origin=origin)


def _list_local_checkpoints(source: str) -> list[Location]:
    """Return the directories with a config.json in or directly below `source`, or its snapshots in the Hub cache."""
    if (root := Path(source)).is_dir():
        directories = [path.parent for path in (*root.glob("config.json"), *root.glob("*/config.json"))]
        return [Location(str(find_processor_directory(directory) or directory)) for directory in directories]
    root = Path(constants.HF_HUB_CACHE, f"models--{source.replace('/', '--')}", "snapshots")
    paths = (path.relative_to(root).parts for path in root.rglob("config.json"))
    return [Location(source, commit, "/".join(subfolder)) for commit, *subfolder, _ in paths]


def _load_normalization(location: Location, origin: str, trust_remote_code: bool) -> Normalization:
    # A commit is cached, which avoids a Hub request per evaluation in a training loop. Other files may change.
    load = _load_processor_cached if location.commit else load_processor
    try:
        processor = load(location, trust_remote_code)
    except (OSError, ValueError) as error:
        raise BackboneError(
            f"The mean and std of {location.source} are unknown, because it has no usable preprocessor_config.json. "
            "Save its image processor in the same directory as the weights, or pass --mean (mean=) and --std (std=). "
            f"({get_first_line(error)})"
        ) from error
    return measure_normalization(processor, origin)


_load_processor_cached = cache(load_processor)


def _infer_family_normalization(model: Any) -> Normalization | None:
    """Return the default normalization of the model family's image processor, or None if the family has none.

    This is for a live module without `name_or_path`, such as a two-tower model's `vision_model`.
    """
    family = type(model).__module__.split(".")[-2:][0]
    # Some families are mapped to another family's processor class, whose default mean and std do not apply.
    class_names = [name for name in IMAGE_PROCESSOR_MAPPING_NAMES.get(family, {}).values() if name]
    processor_class = getattr(transformers, class_names[0]) if class_names else None
    if processor_class is None or f".{family}." not in processor_class.__module__:
        return None
    return measure_normalization(processor_class(), NormalizationOrigin.FAMILY_DEFAULT.format(family))


def measure_normalization(processor: Any, origin: str) -> Normalization:
    """Run `processor` on solid-color images. Its attributes alone do not reveal BGR order or a second rescaling."""
    try:
        black, white, color = (_process_color(processor, color) for color in TEST_COLORS)
        std, is_bgr = 1 / (white - black), bool((color - black)[0] / (white - black)[0] < 0.3)
        if not np.allclose((color - black) * std * 255, TEST_COLORS[2][:: -1 if is_bgr else 1], atol=0.5):
            raise ValueError("it does more than scale and shift each channel")
    except Exception as error:  # a processor raises arbitrary exception types if it needs more than an image
        raise BackboneError(
            f"The preprocessing of {type(processor).__name__} cannot be reproduced: {get_first_line(error)}. Pass "
            "--mean (mean=) and --std (std=), and apply any other step in a module that wraps the model."
        ) from error
    mean = -black * std + 0.0  # adding 0.0 converts -0.0 to 0.0
    return Normalization(tuple(mean.round(6).tolist()), tuple(std.round(6).tolist()), origin, is_bgr)


def _process_color(processor: Any, color: tuple[int, int, int]) -> Any:
    """Return the three channel values to which `processor` maps an RGB color."""
    is_pose_processor = "VitPose" in type(processor).__name__  # it crops to boxes, which it requires
    arguments = {"boxes": [[[0, 0, 224, 224]]]} if is_pose_processor else {}
    output = processor([Image.new("RGB", (224, 224), color)], return_tensors="pt", **arguments)
    pixels = np.asarray(output.get("pixel_values", output.get("pixel_values_videos")), np.float64)
    if pixels.ndim >= 4:
        return pixels[..., pixels.shape[-2] // 2, pixels.shape[-1] // 2].reshape(-1, 3)[0]
    # Flattened patches: NaFlex has the channels last, and Qwen-VL, which has no batch axis, has them first.
    return pixels[0, 0, :3] if pixels.ndim == 3 else pixels[0].reshape(3, -1)[:, 0]
