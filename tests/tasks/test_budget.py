"""`train.passes`: a budget of forward passes in place of epochs."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tasks.core.errors import InputError
from tasks.core.registry import STRATEGIES
from tasks.training.hooks import TrainingHooks
from tasks.training.loop import Training
from tasks.training.phases import phases
from tasks.training.recipe import Recipe
from tasks.training.strategies import Greedy3
from tests.helpers import command, on_host, plan_of, step_ids, training_of, write_sweep

COSTS = {"plain": 3, "rand": 6, "recall": 12, "greedy": 32, "gutout": 15, "adversarial": 36}


@settings(derandomize=True, deadline=None)
@given(st.sampled_from(list(COSTS)), st.integers(1, 500), st.integers(1, 64), st.integers(2400, 10**6))
def test_a_budget_buys_as_many_batches_as_fit(strategy, images, batch_size, passes):
    recipe = Recipe(passes=passes, batch_size=batch_size)
    (masked,) = phases(recipe, STRATEGIES.find(strategy)(), images, (32, 32), (5, 5))
    epoch = [min(batch_size, images - start) for start in range(0, images, batch_size)]
    whole, rest = divmod(masked.steps, len(epoch))
    seen = whole * images + sum(epoch[:rest])
    assert seen * COSTS[strategy] <= passes < (seen + epoch[rest]) * COSTS[strategy]
    assert masked.epochs == pytest.approx(seen / images)


@pytest.mark.parametrize(("strategy", "search"), [("rand", "live"), ("grid_3x3", "live"), ("grid_3x3", "frozen")])
def test_the_model_really_runs_that_many_passes(here, strategy, search):
    training = training_of(strategy, passes=1700, search=search, epochs=99)
    with_gradients = []
    training.model.register_forward_hook(
        lambda _, __, logits: (
            with_gradients.append(len(logits)) if logits.requires_grad and training.model.training else None
        )
    )
    training.run()
    spent = training.scorer.passes + 3 * sum(with_gradients)
    assert 1700 - 8 * training.phases[-1].cost < spent <= 1700
    assert training.summary()["passes"] == pytest.approx(spent)
    assert training.summary()["skipped"] == 0


def test_whole_epochs_worth_of_passes_train_as_those_epochs_do(here):
    by_epochs = training_of("rand", epochs=2, schedule="cosine")
    by_passes = training_of("rand", passes=2 * 20 * 6, schedule="cosine")
    by_epochs.run(), by_passes.run()
    torch.testing.assert_close(on_host(by_passes.model), on_host(by_epochs.model), rtol=0, atol=0)


def test_a_training_that_ends_mid_epoch_resumes_exactly_and_is_validated_at_its_end(here):
    class Interrupted(TrainingHooks):
        saved = None
        stops = iter([False, False, False, True])

        def wants_stop(self):
            return next(self.stops, False)

        def save_checkpoint(self, data):
            self.saved = data

        def load_checkpoint(self):
            return self.saved

        def validate(self, model):
            return {"clean_accuracy": 0.5}

    recipe = {"passes": 56 * 6, "schedule": "one_cycle"}  # two epochs of 20 images, and two batches of 8
    whole, hooks = training_of("rand", **recipe), Interrupted()
    whole.run()
    assert not training_of("rand", **recipe).run(hooks)
    resumed = training_of("rand", **recipe)
    assert resumed.run(hooks)
    torch.testing.assert_close(on_host(resumed.model), on_host(whole.model), rtol=0, atol=0)
    assert [(point["images"], point["clean_accuracy"]) for point in resumed.state.curve] == [
        (20, 0.5),
        (20, 0.5),
        (16, 0.5),
    ]


def test_the_step_schedule_drops_once_halfway_however_cheap_the_epochs(here):
    training = training_of("plain", passes=16 * 20 * 3)
    training.run()
    assert [point["lr"] for point in training.state.curve] == pytest.approx([0.01] * 8 + [0.001] * 8)
    assert Recipe(passes=1000, step_epochs=2).step_epochs == 2


def test_a_search_that_is_not_declared_cannot_overspend(here):
    class Modest(Greedy3):
        def search_cost(self, sets):
            return 5

    honest = training_of("greedy_3x3", passes=2000)
    with pytest.raises(InputError, match="took 17 forward passes per image .* but declares 5"):
        Training(honest.model, honest.images, Modest(), honest.recipe, (5, 5), seed=0).run()


def test_epochs_and_passes_replace_each_other_and_share_the_unmasked_phase(here):
    strategies = ["rand", {"name": "budget", "kind": "rand", "train": {"passes": 2e3, "margin": 3}}]
    by_epochs, by_passes = plan_of(strategies=strategies, train={"epochs": 2, "unmasked_epochs": 1}).cells
    assert (by_epochs.record().train["epochs"], by_passes.record().train["passes"]) == (2, 2000)
    assert "epochs" not in by_passes.record().train
    assert by_epochs.training.unmasked.id == by_passes.training.unmasked.id
    overridden = command("plan", write_sweep(), "train.passes=2e3").text
    assert step_ids(plan_of(train={"passes": 2000, "batch_size": 16}))[0][:10] in overridden


@pytest.mark.parametrize(
    ("train", "message"),
    [
        ({"passes": 2000, "epochs": 2}, "passes stands in place of epochs"),
        ({"passes": 100}, "does not pay for one batch, which takes 192"),
        ({"passes": 400, "warmup_epochs": 2}, "which warmup_epochs (2) would take up"),
        ({"passes": 0.5}, "passes:"),
    ],
)
def test_a_budget_that_cannot_work_is_refused(here, train, message):
    refused = command("plan", write_sweep(train=train))
    assert refused.code == 2
    assert message in " ".join(refused.text.split())
