"""What a student needs beyond a backbone: its classification head, and saving. There is an adapter for each library."""

import json
from abc import abstractmethod
from pathlib import Path
from typing import Any

import timm
import transformers
from torch import Tensor, nn

from harness.backbones.checkpoints.checkpoint import Checkpoint
from harness.backbones.features.trace import unwrap_output
from harness.backbones.libraries import image_processor
from harness.backbones.libraries.adapter import CheckpointLibraryAdapter
from harness.backbones.libraries.timm_adapter import TimmAdapter
from harness.backbones.libraries.transformers_adapter import TransformersAdapter, suppress_library_output
from harness.backbones.libraries.vision_tower import find_vision_tower
from harness.backbones.network import Network
from harness.backbones.options import ParsedOptions
from harness.runtime.storage import write_json
from harness.stored_strings import Library

IMAGENET_CLASS_COUNT = 1000


class ClassifierAdapter(CheckpointLibraryAdapter):
    @abstractmethod
    def read_class_names(self, checkpoint: Checkpoint) -> tuple[list[str], bool]:
        """Return a name for each output of the classification head, and whether real class names are available."""

    @abstractmethod
    def load_classifier(self, checkpoint: Checkpoint, new_class_names: list[str]) -> tuple[Any, set[str]]:
        """Load like `load_pretrained`, but with the head. If `new_class_names` is not empty, create a new head."""

    @abstractmethod
    def run_classifier(self, model: Any, network: Network, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the vision tower's last output and the logits, from one forward pass."""

    @abstractmethod
    def get_head_parameters(self, model: Any) -> list[nn.Parameter]: ...

    def load_processor(self, checkpoint: Checkpoint) -> Any:
        """Return the image processor to save with the model, or None if the library has none."""
        return None

    @abstractmethod
    def save_model(self, model: Any, processor: Any, class_names: list[str], directory: Path) -> None: ...


class TimmClassifierAdapter(TimmAdapter, ClassifierAdapter):
    def read_class_names(self, checkpoint: Checkpoint) -> tuple[list[str], bool]:
        config = checkpoint.config.get("pretrained_cfg", {}) | checkpoint.config
        class_count, class_names = config.get("num_classes") or 0, config.get("label_names")
        if isinstance(class_names, dict):  # keyed by output index; indices may be missing
            return [class_names.get(str(index), f"LABEL_{index}") for index in range(class_count)], bool(class_names)
        if class_names or class_count == IMAGENET_CLASS_COUNT:
            return list(class_names or timm.data.ImageNetInfo("imagenet-1k").label_names()), True
        return [str(index) for index in range(class_count)], False

    def load_classifier(self, checkpoint: Checkpoint, new_class_names: list[str]) -> tuple[Any, set[str]]:
        model, missing_keys = self.load_pretrained(checkpoint)
        if new_class_names:
            model.reset_classifier(len(new_class_names))
        return model, missing_keys

    def run_classifier(self, model: Any, network: Network, inputs: Tensor) -> tuple[Tensor, Tensor]:
        output = network.forward(inputs)
        return output, model.forward_head(output)

    def get_head_parameters(self, model: Any) -> list[nn.Parameter]:
        return list(model.get_classifier().parameters())

    def save_model(self, model: Any, processor: Any, class_names: list[str], directory: Path) -> None:
        config = {"label_names": class_names} if class_names else None
        timm.models.save_for_hf(model, directory, config, safe_serialization=True)
        # timm also records a new head's size in model_args, and transformers would then pass it twice.
        saved_config = json.loads((directory / "config.json").read_bytes())
        saved_config.get("model_args", {}).pop("num_classes", None)
        write_json(directory / "config.json", saved_config)


class TransformersClassifierAdapter(TransformersAdapter, ClassifierAdapter):
    def read_class_names(self, checkpoint: Checkpoint) -> tuple[list[str], bool]:
        if not any("ForImageClassification" in name for name in checkpoint.config.get("architectures") or ()):
            return [], False
        # transformers does not save `id2label` if it has the default value.
        class_names = checkpoint.config.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}
        return [class_names[index] for index in sorted(class_names, key=int)], True

    def load_classifier(self, checkpoint: Checkpoint, new_class_names: list[str]) -> tuple[Any, set[str]]:
        model_class = transformers.AutoModelForImageClassification
        class_count = len(self.read_class_names(checkpoint)[0])
        if not new_class_names:
            return self.load_pretrained(checkpoint, model_class=model_class if class_count else None)
        model, missing_keys = self.load_pretrained(
            checkpoint,
            model_class=model_class,
            id2label=dict(enumerate(new_class_names)),
            label2id={name: index for index, name in enumerate(new_class_names)},
            ignore_mismatched_sizes=True,
        )
        if class_count == len(new_class_names):  # transformers reinitializes only weights whose shape has changed
            base_modules = set(model.base_model.modules())
            for module in model.modules():
                if module not in base_modules and isinstance(module, nn.Linear) and module.out_features == class_count:
                    module.reset_parameters()
        return model, missing_keys

    def run_classifier(self, model: Any, network: Network, inputs: Tensor) -> tuple[Tensor, Tensor]:
        tower_outputs: list[Any] = []
        with network.module.register_forward_hook(lambda _module, _inputs, output: tower_outputs.append(output)):
            logits = network.full_forward(inputs).logits
        return unwrap_output(tower_outputs[0]), logits

    def get_head_parameters(self, model: Any) -> list[nn.Parameter]:
        tower_parameters = set(find_vision_tower(model).parameters())
        return [parameter for parameter in model.parameters() if parameter not in tower_parameters]

    def load_processor(self, checkpoint: Checkpoint) -> Any:
        return image_processor.load_processor(checkpoint.processor_location, self.options.trust_remote_code)

    def save_model(self, model: Any, processor: Any, class_names: list[str], directory: Path) -> None:
        with suppress_library_output():
            model.save_pretrained(directory)
        processor.save_pretrained(directory)


def get_classifier_adapter(checkpoint: Checkpoint, trust_remote_code: bool = False) -> ClassifierAdapter:
    adapter_class = TimmClassifierAdapter if checkpoint.library == Library.TIMM else TransformersClassifierAdapter
    return adapter_class(ParsedOptions(trust_remote_code=trust_remote_code))
