"""What the equivalence tests leave open about the losses."""

from typing import get_args

import pytest
import torch

from equivalence.adaptation import papers_mcc
from gan_common import UserError
from gan_common.losses import (
    AdversarialLoss,
    LossName,
    class_confusion,
    confusion_terms,
    feature_matching,
    gradient_penalty,
    outer_product,
)


@pytest.mark.parametrize("name", get_args(LossName))
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_extreme_half_precision_logits_give_finite_float32_losses(name, dtype):
    logits, loss = torch.tensor([6e4, -6e4, 6e4], dtype=dtype), AdversarialLoss(name)
    for value in (loss.discriminator(-logits, logits), loss.generator(-logits, logits)):
        assert value.dtype == torch.float32 and value.isfinite()


def test_the_penalty_of_a_linear_critic_is_known_and_trainable_at_zero():
    images, slope = torch.randn(5, 2, requires_grad=True), torch.tensor([3.0, 4.0])
    assert [gradient_penalty(images @ slope, images, target).item() for target in (0, 1)] == [25, 16]
    flat = torch.zeros(2, requires_grad=True)
    gradient_penalty(images @ flat, images, 1).backward()
    assert flat.grad.isfinite().all()


def test_feature_matching_in_parts_has_the_value_and_gradient_of_the_whole():
    fake, real = torch.randn(12, 5, dtype=torch.float64, requires_grad=True), torch.randn(12, 5, dtype=torch.float64)
    whole = (fake.mean(0) - real.mean(0)).square().mean()
    gap = (fake - real).mean(0).detach()
    in_parts = sum(len(part) / 12 * feature_matching(part, gap) for part in fake.split(5))
    torch.testing.assert_close(in_parts, whole)
    torch.testing.assert_close(torch.autograd.grad(in_parts, fake), torch.autograd.grad(whole, fake))


def test_smoothing_is_refused_where_it_would_do_nothing():
    with pytest.raises(UserError, match="no label to smooth"):
        AdversarialLoss("hinge", 0.1)


def test_class_confusion_in_parts_has_the_value_and_gradient_of_the_whole_matrix():
    logits = (5 * torch.randn(12, 5, dtype=torch.float64)).requires_grad_()
    whole, mean = papers_mcc(logits), confusion_terms(logits).mean(0).detach()
    in_parts = sum(len(part) / 12 * class_confusion(confusion_terms(part), mean) for part in logits.split(5))
    torch.testing.assert_close(in_parts, whole)
    torch.testing.assert_close(torch.autograd.grad(in_parts, logits), torch.autograd.grad(whole, logits))


def test_class_confusion_counts_a_class_that_is_never_predicted_and_stays_finite():
    logits = torch.tensor([[6e4, 0, -6e4], [0, 6e4, -6e4]], dtype=torch.float16, requires_grad=True)
    terms = confusion_terms(logits)
    loss = class_confusion(terms, terms.mean(0).detach())
    assert loss.item() == pytest.approx(1 / 3) and torch.autograd.grad(loss, logits)[0].isfinite().all()


def test_a_long_outer_product_is_projected_and_keeps_inner_products():
    torch.manual_seed(0)
    logits, features = torch.zeros(3, 10_000), torch.rand(3, 128)
    logits[[0, 1, 2], [7, 7, 8]] = 50
    seen, probabilities = outer_product(logits, features), logits.softmax(1)
    exact = (probabilities @ probabilities.T) * (features @ features.T)
    assert seen.shape == (3, 1024) and (seen @ seen.T - exact).abs().max() < 0.25 * exact.max()
    assert outer_product(logits[:, :2048], features).shape == (3, 2048 * 128)
