import pytest
import torch
from torch.nn import functional

from adaptnet.models.losses import get_default_loss


@pytest.mark.parametrize("output_count", [1, 3])
def test_cross_entropy_is_stable_for_huge_logits(output_count):
    logits = torch.tensor([[1e30, -1e30, 1e4, -90.0], [0, 0, 0, 0], [-1e4, 5, 1e4, 90]])
    z = logits[None, :output_count].clone().requires_grad_()
    labels = torch.tensor([[0, 0, 1, 1]])
    if output_count == 1:
        target = labels[:, None].float()
        expected = functional.binary_cross_entropy_with_logits(z, target, reduction="none")
    else:
        target = labels[:, None]
        expected = functional.cross_entropy(z, labels, reduction="none")[:, None]
    expected.sum().backward()

    loss = get_default_loss("sigmoid" if output_count == 1 else "softmax")
    value = loss(z, target if output_count == 1 else labels)
    torch.testing.assert_close(value, expected)
    torch.testing.assert_close(torch.autograd.grad(value.sum(), z)[0], z.grad)
