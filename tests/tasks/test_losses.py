"""A strategy's own loss, `margin` and `drop_path`."""

from contextlib import nullcontext

import numpy as np
import pytest
import safetensors.torch
import torch
from timm.layers import DropPath

from orchestrator.store import layout
from tasks.core.errors import InputError
from tasks.scoring.token_scorers import scorer_for
from tasks.training.adversarial import Adversarial
from tasks.training.backward import Backward
from tasks.training.drop_path import with_drop_path
from tasks.training.loop import Training
from tasks.training.losses import Objective
from tasks.training.strategies import Rand
from tasks.training.team import Team
from tests.helpers import CNN, TINY, WINDOWED, command, on_host, plan_of, run_here, training_of, write_sweep
from tests.linear_model import write_linear_model
from tests.own_loss import Steady, plain_loss
from tests.standin import StandIn

IMAGES, LABELS = torch.arange(5 * 3 * 32 * 32).cos().view(5, 3, 32, 32), np.arange(5)
BOXES = np.array([[[[0, 0, 32, 8]], [[0, 16, 32, 32]]]] * 5)


@pytest.mark.parametrize("micro_batch", [5, 2, 1])
@pytest.mark.parametrize(("model", "drops"), [(TINY, False), (TINY, True), (WINDOWED, True)])
def test_the_gradients_are_those_of_the_plain_loss_in_any_micro_batches(here, model, drops, micro_batch):
    network = plan_of(models=[model], strategies=["plain"], evaluations=["classify"]).cells[0].setup.model.build(10)
    scorer = scorer_for(network, 0.0, drops, guard=False)
    masked = scorer.with_gradients(IMAGES, np.arange(5).repeat(2), BOXES.reshape(10, 1, 4)).view(5, 2, 10)
    expected_loss = plain_loss(masked, network(IMAGES), torch.tensor(LABELS), margin=3)
    expected = torch.autograd.grad(expected_loss, list(network.parameters()), materialize_grads=True)

    objective = Objective(Steady(), margin=3)
    images, boxes = objective.with_unmasked_view(IMAGES, IMAGES, BOXES)
    loss, hits = Backward(scorer, micro_batch, Team(), mixed=False)(images, LABELS, boxes, 0, objective)
    assert loss.item() == pytest.approx(expected_loss.item(), rel=1e-5)
    assert hits.item() == (masked.argmax(2).numpy() == LABELS[:, None]).mean(1).sum()
    torch.testing.assert_close([weight.grad for weight in network.parameters()], list(expected), rtol=1e-3, atol=1e-4)


def trained(strategy, device="cpu", **recipe):
    given = training_of("plain", CNN, device=device, **recipe)
    training = Training(given.model, given.images, strategy, given.recipe, (5, 5), seed=0)
    training.run()
    return training


def test_a_loss_of_ones_own_trains_alike_on_an_accelerator(here):
    found = []
    for card in (nullcontext(), StandIn()):
        with card:
            found.append(on_host(trained(Steady(), getattr(card, "device", "cpu"), epochs=1, margin=3).model))
    torch.testing.assert_close(*found, rtol=1e-2, atol=1e-3)


def test_a_strategy_that_alters_its_images_gets_the_logits_of_the_unaltered_ones(here):
    gaps = []

    class Paired(Adversarial):
        uses_unmasked = True

        def loss(self, outputs):
            gaps.append((outputs.logits - outputs.unmasked[:, None]).abs().amax((0, 2)).tolist())
            return super().loss(outputs)

    trained(Paired(steps=1), epochs=1, unmasked_epochs=1)
    assert len(gaps) == 3  # not in the unmasked epoch
    assert all(clean < 1e-5 < patched for clean, patched in gaps)


def test_a_margin_changes_the_masked_loss_alone(here):
    without, with_margin = (trained(Rand(), epochs=1, unmasked_epochs=1, margin=margin) for margin in (0, 3))
    (first, second), (same, higher) = ([point["loss"] for point in run.state.curve] for run in (without, with_margin))
    assert same == first
    assert higher > second + 2


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda outputs: outputs.cross_entropy().mean(), r"one loss for each image, \[4\], not \[\]"),
        (lambda outputs: (outputs.logits - outputs.logits.mean(0)).square().mean((1, 2)), "another loss alone"),
        (lambda outputs: outputs.cross_entropy().mean(1) * torch.rand(1), "nothing random"),
        (lambda outputs: outputs.cross_entropy().mean(1).detach(), "no gradient"),
        (lambda outputs: outputs.unmasked.sum(1), "set uses_unmasked = True"),
        (lambda outputs: outputs.logits.sum((1, 2)), "train.margin would have no effect"),
        (lambda outputs: outputs.logit, "failed: AttributeError"),
    ],
)
def test_a_loss_that_would_mislead_is_refused(loss, message):
    strategy = type("Own", (Rand,), {"loss": lambda self, outputs: loss(outputs), "__module__": __name__})()
    with pytest.raises(InputError, match=message):
        Objective(strategy, margin=1).check(10)


def test_drop_path_rises_through_the_blocks_and_keeps_the_weights(here):
    model = plan_of(models=[TINY | {"args": TINY["args"] | {"depth": 3}}]).cells[0].setup.model
    dropping = with_drop_path(model, 0.5).build(10)
    assert [layer.drop_prob for layer in dropping.modules() if isinstance(layer, DropPath)] == [0.25] * 2 + [0.5] * 2
    torch.testing.assert_close(dropping.state_dict(), model.build(10).state_dict())


def test_drop_path_changes_a_sweeps_training(here):
    opened = run_here(train={"epochs": 1, "drop_path": [None, 0, 0.5]})
    own, none, half = (safetensors.torch.load(opened.store.read(s.training, layout.WEIGHTS)) for s in opened.states)
    assert torch.equal(own["head.weight"], none["head.weight"])
    assert not torch.equal(own["head.weight"], half["head.weight"])


def test_drop_path_is_refused_for_a_model_without_it(here):
    refused = command("plan", write_sweep(models=[write_linear_model(here)], patch="2px", train={"drop_path": 0.1}))
    assert refused.code == 2
    assert "drop_path cannot be set for linear_digits:make" in refused.text
