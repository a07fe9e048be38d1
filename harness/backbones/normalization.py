"""The mean and std that normalize a network's input, and their origin. This module does not import torch on load."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from harness.stored_strings import NormalizationOrigin

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Normalization:
    mean: tuple[float, ...]  # for values from 0 to 1, in the channel order of the network's input
    std: tuple[float, ...]
    origin: str  # a formatted NormalizationOrigin
    is_bgr: bool = False
    overrides_checkpoint: bool = False  # user-provided, and different from the checkpoint's

    @property
    def is_assumed(self) -> bool:
        return self.origin not in (NormalizationOrigin.USER, NormalizationOrigin.CHECKPOINT)

    @property
    def values(self) -> tuple[object, ...]:
        return self.mean, self.std, self.is_bgr

    def __call__(self, pixels: "Tensor") -> "Tensor":
        """Convert (batch, 3, height, width) RGB values from 0 to 255 to the network's input."""
        import torch

        mean, std = torch.tensor([self.mean, self.std]).to(pixels.device, non_blocking=pixels.is_cuda)[:, :, None, None]
        return ((pixels.flip(1) if self.is_bgr else pixels) / 255 - mean) / std

    def to_dict(self) -> dict[str, Any]:
        """Serialize to the format that results and the feature cache share."""
        return {
            "mean": list(self.mean),
            "std": list(self.std),
            "origin": str(self.origin),
            "bgr": self.is_bgr,
            "overrides_checkpoint": self.overrides_checkpoint,
        }

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> "Normalization":
        mean, std = tuple(content["mean"]), tuple(content["std"])
        return cls(mean, std, content["origin"], content["bgr"], content["overrides_checkpoint"])


IMAGENET = Normalization((0.485, 0.456, 0.406), (0.229, 0.224, 0.225), NormalizationOrigin.IMAGENET)
