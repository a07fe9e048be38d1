import numpy as np
import pytest
import torch
from scipy.linalg import orthogonal_procrustes
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.preprocessing import normalize

from harness import gram_loss
from harness.distillation.loss import EMA_DECAY, CellAlignment, RunningCentering


def create_random_tensor(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def test_gram_loss_is_mse_of_cosines_and_only_student_gets_gradients():
    student = create_random_tensor(2, 3, 4, 8).requires_grad_()
    teacher = create_random_tensor(2, 3, 4, 5, seed=1).requires_grad_()
    gram_matrices = [
        [cosine_similarity(image.detach().flatten(0, 1)) for image in batch] for batch in (student, teacher)
    ]
    with torch.autocast("cpu", torch.bfloat16):
        loss = gram_loss(student, teacher)
    assert loss.item() == pytest.approx(np.square(np.subtract(*gram_matrices)).mean(), rel=1e-5)
    loss.backward()
    assert student.grad.abs().sum() > 0 and teacher.grad is None


def test_gram_loss_is_invariant_to_rotation_and_scale():
    teacher = create_random_tensor(1, 4, 4, 6)
    assert gram_loss(3 * teacher @ torch.linalg.qr(create_random_tensor(6, 6)).Q, teacher) < 1e-10


def test_resampling_preserves_spatial_alignment():
    def create_object_map(height, width):
        object_mask = torch.zeros(1, height, width, dtype=torch.long)
        object_mask[:, : height // 2, : width // 4] = 1
        return torch.nn.functional.one_hot(object_mask).float()

    aligned_loss = gram_loss(create_object_map(8, 12), create_object_map(14, 20))
    assert aligned_loss < 0.05 * min(
        gram_loss(create_object_map(8, 12).flip(axis), create_object_map(14, 20)) for axis in (1, 2)
    )


def test_token_sequences_raise_value_error():
    with pytest.raises(ValueError, match="rows, cols"):
        gram_loss(create_random_tensor(2, 17, 8), create_random_tensor(2, 17, 8))


@pytest.mark.parametrize("channel_count", [5, 8])
def test_cell_term_equals_scipy_procrustes_residual(channel_count):
    student = create_random_tensor(2, 3, 4, 8).requires_grad_()
    teacher = create_random_tensor(2, 3, 4, channel_count, seed=1).requires_grad_()
    student_cells, teacher_cells = (normalize(batch.detach().flatten(0, 2)) for batch in (student, teacher))
    teacher_cells = np.pad(teacher_cells, ((0, 0), (0, 8 - channel_count)))
    residuals = teacher_cells @ orthogonal_procrustes(teacher_cells, student_cells)[0] - student_cells
    with torch.autocast("cpu", torch.bfloat16):
        loss = CellAlignment(8, channel_count)(student, teacher)
    assert loss.item() == pytest.approx(np.square(residuals).sum(axis=1).mean(), rel=1e-5)
    loss.backward()
    assert student.grad.abs().sum() > 0 and teacher.grad is None


def test_cell_term_uses_one_rotation_across_batches():
    teacher, alignment = create_random_tensor(2, 6, 6, 6), CellAlignment(6, 6)
    rotation, different_rotation = (torch.linalg.qr(create_random_tensor(6, 6, seed=seed)).Q for seed in (1, 2))
    assert all(alignment(3 * teacher @ rotation, teacher) < 1e-5 for _ in range(5))
    assert alignment(teacher @ different_rotation, teacher) > 0.5


def test_centering_subtracts_exponential_moving_average():
    batches, centering = [5 + create_random_tensor(2, 3, 4, 6, seed=seed) for seed in range(3)], RunningCentering(6)
    *_, last_output = map(centering, batches)
    expected_mean = np.average(
        [batch.flatten(0, 2).mean(0) for batch in batches], axis=0, weights=[EMA_DECAY**2, EMA_DECAY, 1]
    )
    np.testing.assert_allclose(last_output, batches[-1].numpy() - expected_mean, atol=1e-5)
