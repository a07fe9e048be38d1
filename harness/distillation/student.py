"""The student: a checkpoint with its classification head, wrapped as a backbone, and its class predictions."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from dataset_builder.common.progress import log_message, show_progress
from harness.backbones.backbone import Backbone
from harness.backbones.checkpoints.checkpoint import Checkpoint
from harness.backbones.checkpoints.discovery import require_unchanged_files
from harness.backbones.network_factory import create_network
from harness.backbones.options import ParsedOptions
from harness.distillation.classifiers import ClassifierAdapter, get_classifier_adapter
from harness.distillation.data.class_names import match_classes
from harness.distillation.data.collator import CropCollator
from harness.errors import HarnessError, wrap_backbone_errors
from harness.runtime.device_config import DeviceConfig
from harness.runtime.hub import wrap_hub_errors
from harness.runtime.state_guard import StateGuard

BATCH_SIZE = 16


@dataclass(frozen=True)
class Student:
    model: Any
    backbone: Backbone
    adapter: ClassifierAdapter
    processor: Any  # saved with the model
    head_classes: list[str]  # empty without a head
    head_indices: list[int] | None  # the head's output index for each class of the training data
    has_new_head: bool

    def __call__(self, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Return the vision tower's last output and the logits, which are None without a head. `pixels` is 0 to 255."""
        network = self.backbone.network
        inputs = network.normalization(pixels)
        with network.apply_overrides():
            if self.head_classes:
                return self.adapter.run_classifier(self.model, network, inputs)
            return network.forward(inputs), None

    def save_checkpoint(self, directory: Path) -> None:
        self.adapter.save_model(self.model, self.processor, self.head_classes, directory)


def load_student(
    checkpoint: Checkpoint, classes: list[str], device_config: DeviceConfig, trust_remote_code: bool
) -> Student:
    """Retain the checkpoint's head if it has all of `classes`, or if `classes` is empty. Otherwise replace it."""
    adapter = get_classifier_adapter(checkpoint, trust_remote_code)
    head_classes, has_class_names = adapter.read_class_names(checkpoint)
    head_indices = match_classes(classes, head_classes) if has_class_names else None
    has_new_head = bool(classes) and head_indices is None
    if has_new_head and head_classes:
        log_message(
            f"The head of {checkpoint.name} is replaced by a new one, because some classes of the training data "
            f"({'; '.join(classes[:3])}; ...) have no unambiguous match in it ({'; '.join(head_classes[:3])}; ...). "
            "To retain the head, use its class names or ImageNet's WordNet IDs."
        )
    if has_new_head:
        head_classes, head_indices = classes, list(range(len(classes)))
    with (
        wrap_backbone_errors(f"{checkpoint.name} cannot be loaded as a student"),
        wrap_hub_errors(checkpoint.name, "model"),
    ):
        model, missing_keys = adapter.load_classifier(checkpoint, classes if has_new_head else [])
        network = create_network(model, adapter.options, checkpoint)
        processor = adapter.load_processor(checkpoint)
        model.to(device_config.device)
    require_unchanged_files(checkpoint)
    # Missing weights are NaN during the self-check, which fails if the backbone uses one. They are restored for saving.
    with StateGuard() as guard:
        for key, tensor in model.state_dict(keep_vars=True).items():
            if key in missing_keys and tensor.is_floating_point():
                guard.set_attribute(tensor, "data", torch.full_like(tensor, torch.nan))
        backbone = Backbone(
            checkpoint.name, replace(network, missing_keys=tuple(sorted(missing_keys))), device_config, ParsedOptions()
        )
    if head_classes and missing_keys and not has_new_head:
        raise HarnessError(f"{checkpoint.name} is missing weights of its head: {', '.join(sorted(missing_keys)[:3])}.")
    return Student(model, backbone, adapter, processor, head_classes, head_indices, has_new_head)


def predict_classes(student: Student, dataset: Any, crop_size: int) -> NDArray[np.int64]:
    """Return the head's top-1 output index for the center crop of each image in `dataset`."""
    device_config, predictions = student.backbone.device_config, []
    student.model.eval()
    loader = torch.utils.data.DataLoader(dataset, BATCH_SIZE, collate_fn=CropCollator(crop_size))
    with torch.no_grad(), device_config.use_precision():
        for batch in show_progress(loader, "Classifying", unit="batch"):
            logits = student(batch["pixels"].to(device_config.device))[1]
            assert logits is not None
            predictions.append(logits.argmax(dim=1).cpu())
    return torch.cat(predictions).numpy()
