"""Collate dataset rows into batches of uint8 crops, which the student and the teacher normalize separately."""

from dataclasses import dataclass
from typing import Any

import torch
import xxhash
from torchvision.transforms import v2

from dataset_builder.images import IMAGE_READ_ERRORS, decode_image
from harness.errors import HarnessError

from .images import read_image_bytes


@dataclass
class CropCollator:
    crop_size: int
    seed: int | None = None  # for random crops and flips; None gives center crops
    head_indices: list[int] | None = None  # the head's output index for each class of the data; None without labels
    epoch: int = 0

    def __call__(self, rows: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
        batch = {"pixels": torch.stack([self._load_crop(row["image"]) for row in rows])}
        if self.head_indices is not None:
            batch["labels"] = torch.tensor([self.head_indices[row["label"]] for row in rows])
        return batch

    def _load_crop(self, encoded_image: dict[str, Any]) -> torch.Tensor:
        try:
            image_bytes = read_image_bytes(encoded_image)
            image = decode_image(image_bytes, min_side=2 * self.crop_size)
        except IMAGE_READ_ERRORS as error:
            raise HarnessError(
                f"{encoded_image['path'] or 'A file in --data (data=)'} is not a readable image: {error}"
            ) from error
        bicubic = v2.InterpolationMode.BICUBIC
        if self.seed is None:
            image = v2.CenterCrop(self.crop_size)(v2.Resize(round(self.crop_size / 0.875), bicubic)(image))
        else:
            # The crop depends only on `seed`, `epoch` and the image, so resuming a run does not change it.
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(
                    xxhash.xxh3_64_intdigest(b"%d %d " % (self.seed, self.epoch) + image_bytes)
                )
                image = v2.RandomHorizontalFlip()(
                    v2.RandomResizedCrop(self.crop_size, (0.25, 1), interpolation=bicubic)(image)
                )
        return v2.functional.pil_to_tensor(image)
