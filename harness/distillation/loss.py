"""Losses between a student's and a teacher's feature maps. They need only torch, so any training loop can use them."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

EMA_DECAY = 0.9  # multiplies each running sum once per batch


def gram_loss(student: Tensor, teacher: Tensor) -> Tensor:
    """Compute the mean squared difference between the cell-to-cell cosine similarity matrices of two feature maps.

    Args:
        student: The student's feature map, with shape (batch, rows, cols, channels) and no class or register tokens.
        teacher: The teacher's feature map of the same crops, in the same layout. Its channel count and grid may differ:
            it is resampled to the student's grid. It receives no gradient.

    Returns:
        The loss as a scalar tensor. It is computed in float32, also under autocast.

    Raises:
        ValueError: A feature map does not have 4 dimensions, or the batch sizes differ.
    """
    if student.ndim != 4 or teacher.ndim != 4 or len(student) != len(teacher):
        raise ValueError(
            "`student` and `teacher` must have shape (batch, rows, cols, channels), equal batch sizes and no class or "
            f"register tokens, got {tuple(student.shape)} and {tuple(teacher.shape)}."
        )
    with torch.autocast(student.device.type, enabled=False):
        return F.mse_loss(
            _compute_gram_matrix(student.float()), _compute_gram_matrix(_resample_teacher(student, teacher))
        )


class CellAlignment(nn.Module):
    """The mean squared distance between the student's and the rotated teacher's L2-normalized cell features.

    A rotation preserves cosine similarities, so this loss too is 0 only if the Gram matrices are equal. Unlike
    `gram_loss`, it uses one rotation for all images and gives each cell a separate target, so it converges in far fewer
    steps. The rotation is the orthogonal Procrustes solution for the recent batches. For a student with fewer channels
    than the teacher, it is the closest projection instead.
    """

    products: Tensor

    def __init__(self, student_channel_count: int, teacher_channel_count: int) -> None:
        super().__init__()
        # The running sum of teacher.T @ student. The name is a key of stored training checkpoints.
        self.register_buffer("products", torch.zeros(teacher_channel_count, student_channel_count))

    def forward(self, student: Tensor, teacher: Tensor) -> Tensor:
        with torch.autocast(student.device.type, enabled=False):
            student_cells, teacher_cells = (
                _normalize_cells(feature_map).flatten(0, 1)
                for feature_map in (student.float(), _resample_teacher(student, teacher))
            )
            # Non-finite values would make the SVD fail. They still propagate to the loss, which the trainer checks.
            self.products.mul_(EMA_DECAY).add_((teacher_cells.T @ student_cells.detach()).nan_to_num())
            u, _, vh = torch.linalg.svd(self.products, full_matrices=False)
            return 2 - 2 * F.cosine_similarity(student_cells, teacher_cells @ (u @ vh)).mean()


class RunningCentering(nn.Module):
    """Subtracts the running mean of the cell features. Uncentered attention keys all have a high cosine similarity."""

    sums: Tensor

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        # Each channel's weighted sum, then the total weight. The name is a key of stored training checkpoints.
        self.register_buffer("sums", torch.zeros(channel_count + 1))

    def forward(self, feature_map: Tensor) -> Tensor:
        self.sums.mul_(EMA_DECAY).add_(F.pad(feature_map.detach().float().mean(dim=(0, 1, 2)), (0, 1), value=1))
        return feature_map - self.sums[:-1] / self.sums[-1]


def _resample_teacher(student: Tensor, teacher: Tensor) -> Tensor:
    """Detach and L2-normalize `teacher`, then resample it to the grid of `student`."""
    target = F.normalize(teacher.detach().float(), dim=3)
    if target.shape[1:3] == student.shape[1:3]:
        return target
    target = F.interpolate(target.permute(0, 3, 1, 2), student.shape[1:3], mode="bilinear", antialias=True)
    return target.permute(0, 2, 3, 1)


def _normalize_cells(feature_map: Tensor) -> Tensor:
    return F.normalize(feature_map.flatten(1, 2), dim=2)


def _compute_gram_matrix(feature_map: Tensor) -> Tensor:
    cells = _normalize_cells(feature_map)
    return cells @ cells.mT
