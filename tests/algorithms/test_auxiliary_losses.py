"""A user's own auxiliary loss: one class, named in YAML."""

import pytest
import torch
from torch import nn

from algorithms.auxiliary import AuxiliaryLoss
from evaluator.documents.errors import Failure, InputError
from procgen_kit.plugins.catalogue import register_auxiliary_loss
from procgen_kit.runs.metrics import read_metrics


class PredictsConstant(AuxiliaryLoss):
    def __init__(self, policy, coeff: float = 1.0, column: str = "rewards", squeeze: bool = True):
        super().__init__(policy, coeff)
        self.column, self.squeeze, self.last = column, squeeze, nn.Linear(4, 1)

    def make_head(self, features):
        return nn.Sequential(nn.Linear(features, 4), nn.Tanh())

    def targets(self, batch):
        return {"threes": torch.full(batch[self.column].shape, 3.0)}

    def loss(self, predictions, steps):
        outputs = self.last(predictions)
        return ((outputs[:, 0] if self.squeeze else outputs) - steps["threes"]).square()


def listing(options=""):
    register_auxiliary_loss("constant", PredictsConstant)
    return f"config.auxiliary_losses=[constant: {{{options}}}]"


def test_its_layers_are_trained_by_adam_logged_and_resumed(train, build):
    run = train(listing(), "config.lr=5e-2", "config.optimizer=soap")
    losses = [row["learner"]["constant_loss"] for row in read_metrics(run.spec.run.path)]
    assert losses[-1] < losses[0] / 4
    trained = run.policy.auxiliary.losses["constant"].last.weight
    adam, _ = run.policy.model_optimizer.parts
    assert trained in adam.state
    resumed = build("stop.timesteps_total=512", resume=True).policy
    assert torch.equal(resumed.auxiliary.losses["constant"].last.weight, trained)


def test_the_coefficient_key_is_the_same_as_the_list(train):
    by_key = train("config.inverse_dynamics_coeff=0.5").policy.model
    listed = train("config.auxiliary_losses=[inverse_dynamics: {coeff: 0.5}]").policy.model
    torch.testing.assert_close(by_key.state_dict(), listed.state_dict(), rtol=0, atol=0)
    with pytest.raises(InputError, match="inverse_dynamics is enabled twice"):
        train("config.inverse_dynamics_coeff=1", "config.auxiliary_losses=[inverse_dynamics]")


def test_a_loss_that_would_teach_something_else_is_refused(train):
    with pytest.raises(Failure, match=r"returned the shape \[32, 32\]"):
        train(listing("squeeze: false"))
    with pytest.raises(Failure, match="targets read 'actions', which an augmentation changes"):
        train(listing("column: actions"), "config.augmentations=[mirror]")
    assert train(listing("column: actions"), "config.augmentations=[shift]").counters.steps == 256


@pytest.mark.parametrize(
    ("hook", "mistake", "problem"),
    [
        ("targets", lambda _, batch: {"threes": batch["value_targets"].clamp_(0, 1)}, "in place"),
        ("targets", lambda _, batch: {"rewards": batch["rewards"]}, "has a column's name"),
        ("targets", lambda _, batch: {"threes": batch["rewards"][1:]}, r"shape \[15, 4\]"),
        ("loss", lambda _, x, steps: x[:, 0] - steps["advantages"].abs_(), "'advantages' in place"),
        ("loss", lambda _, x, steps: x.argmax(1) - steps["threes"], "has no gradient"),
    ],
)
def test_a_mistake_in_a_hook_is_refused(train, monkeypatch, hook, mistake, problem):
    monkeypatch.setattr(PredictsConstant, hook, mistake)
    with pytest.raises(Failure, match=problem):
        train(listing())
