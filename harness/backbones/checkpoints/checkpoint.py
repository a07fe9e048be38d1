"""The location and identity of a checkpoint's files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from harness.backbones.options import ParsedOptions, TrainingHistory
from harness.errors import BackboneError
from harness.runtime.hub import download_hub_file
from harness.stored_strings import Library, NormalizationOrigin


@dataclass(frozen=True)
class Location:
    source: str  # a Hub ID or a directory
    commit: str | None = None  # None unless `source` is a Hub ID
    subfolder: str = ""  # in a Hub repository

    def require_file(self, *names: str) -> Path:
        """Return the first of `names` that exists."""
        local_paths = filter(Path.is_file, (Path(self.source, name) for name in names))
        if not (path := download_hub_file(self.source, names, self.commit) if self.commit else next(local_paths, None)):
            raise BackboneError(f"{self.source} does not contain the required file {names[0]}.")
        return path


@dataclass(frozen=True)
class Checkpoint:
    name: str
    source: str  # a Hub ID, a directory or a timm architecture name; for a LoRA adapter, that of its base model
    commit: str | None  # None unless `source` is a Hub ID
    revision: str  # the commit, or a hash of everything that determines the features
    config: dict[str, Any]
    history: TrainingHistory = TrainingHistory()
    weights: Path | None = None  # a raw weight file that replaces the weights of `source`
    is_timm_name: bool = False  # whether `source` is a timm architecture name
    lora_adapter: Location | None = None
    processor: Location | None = None  # the image processor's location, if it is not `source`
    processor_origin: str = NormalizationOrigin.CHECKPOINT
    local_lookup: tuple[str, ParsedOptions] | None = None  # `find_checkpoint` arguments, to detect modified local files

    @property
    def processor_location(self) -> Location:
        return self.processor or Location(self.source, self.commit)

    @property
    def library(self) -> Literal[Library.TIMM, Library.TRANSFORMERS]:
        is_timm = "architecture" in self.config and self.config.get("model_type", "timm_wrapper") == "timm_wrapper"
        return Library.TIMM if is_timm else Library.TRANSFORMERS
