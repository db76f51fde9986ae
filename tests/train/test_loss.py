import pytest
import torch

from drawbar.train import loss
from drawbar.train.batches import IGNORED


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("at_once", [1, 50, 4 * 50, 21 * 50])
def test_a_loss_taken_in_pieces_has_the_same_gradient_bit_for_bit(monkeypatch, dtype, at_once):
    monkeypatch.setattr(loss, "LOGITS_AT_ONCE", at_once)
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(3, 7, 50, generator=generator).to(dtype).requires_grad_()
    targets = torch.randint(50, (3, 7), generator=generator)
    targets[1] = IGNORED  # a whole piece has nothing to learn
    ours = loss.summed_loss(logits, targets, recompute=True)
    plain = torch.nn.functional.cross_entropy(logits.float().view(21, 50), targets.view(21), reduction="sum")
    torch.testing.assert_close(ours, plain)
    assert torch.equal(*(torch.autograd.grad(each / 7, logits)[0] for each in (ours, plain)))
