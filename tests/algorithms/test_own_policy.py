"""What a hand-written policy sees, and what it is told, in training and when it is scored."""

import pytest
import torch
from ray.rllib.models import ModelCatalog
from ray.tune.registry import register_trainable

from evaluator.documents.errors import Failure
from procgen_kit.experiment.settings import AlgorithmSettings
from procgen_kit.learning.losses import log_probability
from procgen_kit.plugins.catalogue import register_callbacks
from procgen_kit.rllib.batched import BatchedAlgorithm
from procgen_kit.rllib.policy import ActorCritic, BatchedPolicy
from procgen_kit.runs.callbacks import Callbacks
from procgen_kit.runs.metrics import read_metrics


class Keys(AlgorithmSettings):
    num_epochs: int = 1
    minibatch_size: int = 1
    gamma: float = 0.9
    lr_schedule: str | None = "linear"


def algorithm_of(policy, base=BatchedAlgorithm, settings=Keys):
    """Register `policy`, and return the override that selects it."""
    algorithm = type("Own", (base,), {"Settings": settings, "Policy": policy})
    # Tune's registry pickles what it holds, and would copy a class that it cannot import.
    globals()[algorithm.__name__] = algorithm
    algorithm.__module__ = __name__
    register_trainable("OwnPolicy", algorithm)
    return "run=OwnPolicy"


class Idle(BatchedPolicy):
    def learn_on_batch(self, samples):
        return {"rows": len(samples)}


class Watched(Idle):
    def act(self, inputs):
        print(f"<{self.now:g} {self.exploring}>")
        return super().act(inputs)


def seen(printed):
    return list(dict.fromkeys(line for line in printed.splitlines() if line.startswith("<")))


@pytest.mark.parametrize(("unit", "times"), [("steps", (0, 64, 128)), ("budget", (0, 0.5, 1))])
def test_act_knows_its_place_in_the_schedule_and_whether_it_is_scored(
    train, cli, capfd, unit, times
):
    tests = "config.evaluation_interval=1", "config.evaluation_duration=1"
    flags = algorithm_of(Watched), f"config.schedule_by={unit}", "stop.timesteps_total=128"
    run = train(*flags, *tests).spec.run
    expected = [f"<{now} {exploring}>" for now in times[:2] for exploring in (True, False)]
    assert seen(capfd.readouterr().out) == expected
    assert seen(cli("rollout", run.path, "--episodes=1", "--debug")[1]) == [f"<{times[2]} False>"]


def test_config_holds_the_experiment_s_values_and_plain_statistics_are_logged(train):
    algorithm = train(algorithm_of(Idle), "config.gamma=0.996")
    config = algorithm.policy.config
    assert config["gamma"] == algorithm.algorithm.config.gamma == 0.996
    assert (config["train_batch_size"], config["env_config"]["env_name"]) == (64, "starpilot")
    assert read_metrics(algorithm.spec.run.path)[-1]["learner"] == {"rows": 64}


class Forgetful(Idle):
    def optimizer(self):
        self.epsilon, self.constant, self.target = 1.0, 3, torch.nn.Linear(1, 1)
        return super().optimizer()

    def learn_on_batch(self, samples):
        self.epsilon /= 2
        self.target.bias.data += 1
        return super().learn_on_batch(samples)

    def postprocess_trajectory(self, batch, *others):
        return batch


class OldCallbacks(Callbacks):
    def on_train_result(self, result):
        pass


def test_unsaved_state_uncalled_hooks_and_unchanged_weights_are_each_noted_once(train, capsys):
    register_callbacks("old_callbacks", OldCallbacks)
    train(
        algorithm_of(Forgetful),
        "config.callbacks=old_callbacks",
        "config.model.custom_model_config.channels=[16]",
    )
    notes = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Note:")]
    expected = [
        "never calls Forgetful.postprocess_trajectory",
        "never calls OldCallbacks.on_train_result",
        "Forgetful.epsilon changes in training, but is in no checkpoint",
        "Forgetful.target changes in training",
        "did not change the model's weights",
    ]
    assert all(text in note for text, note in zip(expected, notes, strict=True))


class Counting(Idle):
    """Takes the action whose index is the number of batches so far."""

    batches = 0

    def act(self, inputs):
        logits, values = super().act(inputs)
        return logits + 1e3 * (torch.arange(15) == self.batches), values

    def learn_on_batch(self, samples):
        self.batches += 1
        return {"action": samples["actions"].mean()}

    def state_dict(self):
        return super().state_dict() | {"batches": self.batches}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.batches = state["batches"]


class SavesHalf(Counting):
    temperature = 5.0

    def learn_on_batch(self, samples):
        self.temperature /= 2
        return super().learn_on_batch(samples)


class NeverLoads(Idle):
    batches = 0

    def learn_on_batch(self, samples):
        self.batches += 1

    def _own_state(self):
        return {"batches": self.batches}

    def state_dict(self):
        return super().state_dict() | self._own_state()


class NeedsNothingSaved(Forgetful):
    def state_dict(self):
        return super().state_dict()


class ReadsTimestep(Idle):
    def learn_on_batch(self, samples):
        return {"epsilon": 1 - self.global_timestep / 1000}


class CountingAlgorithm(BatchedAlgorithm):
    phases = 0

    def training_step(self):
        self.phases += 1
        return super().training_step()


@pytest.mark.parametrize(
    ("policy", "base", "note"),
    [
        (Counting, BatchedAlgorithm, None),
        (SavesHalf, BatchedAlgorithm, "SavesHalf.temperature changes in training"),
        (NeverLoads, BatchedAlgorithm, "a rollout or a resume does not restore batches"),
        (NeedsNothingSaved, BatchedAlgorithm, "never calls Forgetful.postprocess_trajectory"),
        (ReadsTimestep, BatchedAlgorithm, "never advances a policy's global_timestep"),
        (Idle, CountingAlgorithm, "Own.phases changes in training"),
    ],
)
def test_exactly_the_state_that_would_be_lost_is_noted(train, capsys, policy, base, note):
    train(algorithm_of(policy, base), "config.lr=0")
    notes = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Note:")]
    assert [note in each for each in notes] == ([True] if note else [])


class Decaying(torch.nn.Module):
    def __init__(self, actions):
        super().__init__()
        self.logits = torch.nn.Parameter(torch.zeros(actions))
        self.decayed = torch.nn.Parameter(torch.ones(()))

    def forward(self, frames):
        rows = len(frames)
        extras = {"decay_loss": self.decayed.square().expand(rows)}
        return self.logits.expand(rows, -1), torch.zeros(rows), extras


class DecayingModel(ActorCritic):
    def build(self, observation_space, num_actions, **options):
        return Decaying(num_actions)


class Ported(BatchedPolicy):
    """Calls the model directly, as a policy from 2020 does, and never sets its learning rate."""

    def optimizer(self):
        self.sgd = torch.optim.SGD(self.model.parameters(), lr=0.1)
        return self.sgd

    def losses(self, steps):
        logits, _ = self.model({"obs": steps["obs"]})
        return {"total_loss": -log_probability(logits, steps["actions"])}

    def backward(self, batch):
        self.losses(batch)["total_loss"].mean().backward()

    def learn_on_batch(self, samples):
        self.backward(self.network.load(samples))
        self.sgd.step()
        return {"rows": len(samples)}


class PortedWithBackward(Ported):
    def backward(self, batch):
        self.network.backward(self.losses, batch)


@pytest.mark.parametrize(("policy", "decayed"), [(Ported, 1), (PortedWithBackward, 0.8**4)])
def test_a_ported_policy_trains_the_model_s_loss_or_is_told(train, capsys, policy, decayed):
    ModelCatalog.register_custom_model("decaying", DecayingModel)
    algorithm = train(algorithm_of(policy), "config.model.custom_model=decaying", "config.lr=0.3")
    assert algorithm.policy.model.network.decayed.item() == pytest.approx(decayed)
    printed = capsys.readouterr().out
    assert printed.count("the model's own losses are not trained") == (decayed == 1)
    assert printed.count("lr has no effect, because the policy does not give it") == 1


class Probabilities(Idle):
    def act(self, inputs):
        logits, values = super().act(inputs)
        return logits.softmax(1), values


def test_probabilities_in_place_of_logits_are_noted(train, capsys):
    train(algorithm_of(Probabilities))
    assert capsys.readouterr().out.count("logits look like probabilities") == 1


class CountingInAct(Counting):
    def act(self, inputs):
        self.batches += 1
        return super().act(inputs)


def test_env_runners_act_on_the_state_that_the_learner_saves(train):
    flags = "config.num_env_runners=2", "config.num_envs_per_env_runner=2"
    run = train(algorithm_of(Counting), *flags).spec.run
    assert [row["learner"]["action"] for row in read_metrics(run.path)] == [0, 1, 2, 3]
    with pytest.raises(Failure, match="changes its saved state"):
        train(algorithm_of(CountingInAct), *flags)


class ColumnOfValues(Idle):
    def act(self, inputs):
        logits, values = super().act(inputs)
        return logits, values[:, None]


class LogOfLogits(Idle):
    def act(self, inputs):
        logits, values = super().act(inputs)
        return logits.log(), values


class ArrayOfStatistics(Idle):
    def learn_on_batch(self, samples):
        return {"learner_stats": {"rewards": samples["rewards"]}}


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (ColumnOfValues, r"values \[4, 1\] for 4 envs"),
        (LogOfLogits, "NaN or infinity in the policy's logits"),
        (ArrayOfStatistics, "one number for each name"),
    ],
)
def test_a_result_of_the_wrong_form_is_refused(train, policy, message):
    with pytest.raises(Failure, match=message):
        train(algorithm_of(policy))


@pytest.mark.parametrize(
    ("run", "flag", "why"),
    [
        ("BatchedPPO", "drac_coeff=1", "augmentation_mode is not drac"),
        ("PQN", "reward_norm_gamma=0.5", "normalize_rewards is false"),
        ("APPO", "kl_target=1", "use_kl_loss is false"),
    ],
)
def test_a_key_that_another_switches_off_gets_a_note(experiment_from, run, flag, why):
    assert experiment_from(f"run={run}").notes == ()
    (note,) = experiment_from(f"run={run}", f"config.{flag}").notes
    assert f"{flag.partition('=')[0]} has no effect, because {why}" in note


class KeysWithFinalRate(Keys):
    lr_end: float = 1e-5


def test_an_algorithm_may_have_its_own_key_named_lr_end(train):
    flags = algorithm_of(Idle, settings=KeysWithFinalRate), "config.lr_end=2e-5"
    first = train(*flags)
    assert first.algorithm.settings.lr_end == 2e-5 and first.spec.experiment.notes == ()
    assert train(*flags, "stop.timesteps_total=512", resume=True).counters.steps == 512
