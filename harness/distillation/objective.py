"""The training loss: cross-entropy or KL divergence from the original student, plus weighted distillation terms."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

from harness.backbones.backbone import Backbone
from harness.backbones.options import FeatureSite
from harness.errors import HarnessError
from harness.runtime.state_guard import StateGuard

from .config import DistillationConfig
from .loss import CellAlignment, RunningCentering, gram_loss
from .student import Student

TEMPERATURE = 2  # softens both distributions in the KL term, so that unlikely classes also constrain the student


class Objective(nn.Module):
    """Computes the loss. Its parameters are those of the student and the class-token projection, not the teacher's.

    The attribute names `model`, `projection`, `centring` and `alignment` are keys of stored training checkpoints.
    """

    def __init__(self, student: Student, teacher: Backbone, config: DistillationConfig) -> None:
        super().__init__()
        self.model, self._student, self._teacher, self._config = student.model, student, teacher, config
        geometry = student.backbone.geometry
        if geometry.is_fixed_size and geometry.size != (config.size, config.size):
            raise HarnessError(
                f"--size (size=) must match the fixed input size of {student.backbone.name}, {geometry.size}, "
                f"got {config.size}."
            )
        if not geometry.is_fixed_size and config.size % geometry.stride:
            raise HarnessError(
                f"--size (size=) must be a multiple of the student's stride, {geometry.stride}, got {config.size}."
            )
        self._teacher_site = FeatureSite(tap=config.teacher_tap or "tokens")
        teacher.validate_sites([self._teacher_site])
        teacher.network.module.eval().requires_grad_(False)
        frozen_blocks = student.backbone.blocks[: -config.blocks] if config.blocks else []
        if frozen_blocks:
            self.model.requires_grad_(False)
            nn.ModuleList(student.backbone.blocks[len(frozen_blocks) :]).requires_grad_()
            trains_head = student.has_new_head if config.recipe == "study" else not config.self_label
            for parameter in student.adapter.get_head_parameters(student.model) if trains_head else []:
                parameter.requires_grad_()
        self._original_model = OriginalModel(student, frozen_blocks) if config.self_label else None
        pixels = torch.zeros(1, 3, config.size, config.size, dtype=torch.uint8, device=teacher.device_config.device)
        with student.backbone.use_inference_state():
            student_channel_count, teacher_channel_count = (
                outputs[1].shape[1] for outputs in (self._run_student(pixels), self._run_teacher(pixels))
            )
        self.projection = (
            nn.Linear(student_channel_count, teacher_channel_count) if config.objective == "class-token" else None
        )
        self.centring = RunningCentering(teacher_channel_count) if config.has_cell_term else nn.Identity()
        self.alignment = CellAlignment(student_channel_count, teacher_channel_count) if config.has_cell_term else None

    def train(self, mode: bool = True) -> "Objective":
        super().train(mode and not self._original_model)  # dropout would prevent matching the original logits
        # Batch norm stays in eval mode: small batches would overwrite the pretrained running statistics.
        for module in self.modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.eval()
        return self

    def forward(self, pixels: Tensor, labels: Tensor | None = None) -> dict[str, Tensor]:
        """Return the total under "loss", and each unweighted term under the name that distillation.json logs."""
        with self._original_model.compute_logits(pixels) if self._original_model else nullcontext() as original_logits:
            feature_map, embedding, logits = self._run_student(pixels)
        terms = {}
        if original_logits is not None and self._config.recipe == "study":
            labels = original_logits.argmax(dim=1)
        if labels is not None and logits is not None:
            terms["classification"] = F.cross_entropy(logits.float(), labels)
        elif original_logits is not None and logits is not None:
            log_probs, original_log_probs = (
                (values.float() / TEMPERATURE).log_softmax(dim=1) for values in (logits, original_logits)
            )
            terms["classification"] = (
                F.kl_div(log_probs, original_log_probs, reduction="batchmean", log_target=True) * TEMPERATURE**2
            )
        if self._config.objective == "gram":
            teacher_map = self.centring(self._run_teacher(pixels)[0])
            terms["gram"] = gram_loss(feature_map, teacher_map)
            if self.alignment is not None:
                terms["cells"] = self.alignment(feature_map, teacher_map)
        elif self.projection is not None:
            similarity = F.cosine_similarity(self.projection(embedding).float(), self._run_teacher(pixels)[1].float())
            terms["class-token"] = 1 - similarity.mean()
        weighted_terms = [
            term if name == "classification" else term * (self._config.weight or 0) for name, term in terms.items()
        ]
        return {"loss": torch.stack(weighted_terms).sum()} | {name: term.detach() for name, term in terms.items()}

    def _run_student(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        output, logits = self._student(pixels)
        return *_split_output(self._student.backbone, FeatureSite(), output, pixels), logits

    @torch.no_grad()
    def _run_teacher(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the teacher's feature map and image embedding. `pixels` may be resized, never padded or cropped."""
        network, geometry = self._teacher.network, self._teacher.geometry
        # If the teacher has the larger stride, its input is upscaled to give as many cells as the student has.
        grid_size = max(
            round(pixels.shape[2] / geometry.stride), pixels.shape[2] // self._student.backbone.geometry.stride
        )
        input_size = geometry.size or (grid_size * geometry.stride,) * 2
        if input_size != pixels.shape[2:]:
            pixels = F.interpolate(pixels.float(), input_size, mode="bilinear", antialias=True)
        outputs = self._teacher.compute_site_outputs(network.normalization(pixels), {self._teacher_site})
        return _split_output(self._teacher, self._teacher_site, outputs[self._teacher_site], pixels)


def _split_output(backbone: Backbone, site: FeatureSite, output: Tensor, pixels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the feature map and the image embedding: the class token or, without one, the mean over the cells."""
    layout = backbone.get_layout(site)
    feature_map = layout.to_feature_map(output, (pixels.shape[2], pixels.shape[3]))
    if feature_map is None:
        raise HarnessError(
            f"The output of {backbone.name} for {pixels.shape[2]} px crops cannot be reshaped to a feature map. "
            "Pass a different --size (size=)."
        )
    return feature_map, output[:, 0] if layout.leading_token_count else feature_map.mean(dim=(1, 2))


class OriginalModel:
    """Stores a copy of the trainable parameters only. `frozen_blocks` run once for this model and the student."""

    def __init__(self, student: Student, frozen_blocks: Sequence[nn.Module]) -> None:
        self._classifier, self._frozen_blocks = _Classifier(student), frozen_blocks
        self._weights = {
            name: parameter.detach().clone()
            for name, parameter in self._classifier.named_parameters()
            if parameter.requires_grad
        }

    @contextmanager
    def compute_logits(self, pixels: Tensor) -> Iterator[Tensor]:
        """Yield the original logits for `pixels`.

        Inside the context, the frozen blocks return their cached outputs. The student may therefore run only one
        forward pass there, and only on the same `pixels`.
        """
        outputs_by_block: dict[nn.Module, list[Any]] = {block: [] for block in self._frozen_blocks}

        def record_output(block: nn.Module, _inputs: Any, output: Any) -> None:
            # Cloned, because later layers may modify the output in place.
            outputs_by_block[block].append(tree_map_only(Tensor, Tensor.clone, output))

        with StateGuard() as guard, torch.no_grad():
            for block in self._frozen_blocks:
                guard.enter_context(block.register_forward_hook(record_output, prepend=True))
            logits = torch.func.functional_call(self._classifier, self._weights, pixels)
        with StateGuard() as guard:
            guard.save_all_attributes(outputs_by_block)
            for block, outputs in outputs_by_block.items():
                vars(block)["forward"] = lambda *_, _outputs=outputs, **__: _outputs.pop(0)
            yield logits


class _Classifier(nn.Module):
    def __init__(self, student: Student) -> None:
        super().__init__()
        self.model, self._student = student.model, student

    def forward(self, pixels: Tensor) -> Tensor | None:
        return self._student(pixels)[1]
