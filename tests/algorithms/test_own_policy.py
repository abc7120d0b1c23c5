"""What a hand-written policy sees, and what it is told, in training and when it is scored."""

import pytest
import torch
from pydantic import Field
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


class Postprocesses(Idle):
    def postprocess_trajectory(self, batch, *others):
        return super().postprocess_trajectory(batch)


class CallsItsOwnHook(Postprocesses):
    def learn_on_batch(self, samples):
        return {"rows": len(self.postprocess_trajectory(samples)), "time": self.global_timestep}


class OldCallbacks(Callbacks):
    def on_train_result(self, result):
        pass


def test_a_hook_that_nothing_calls_is_refused_before_training(build):
    register_callbacks("old_callbacks", OldCallbacks)
    with pytest.raises(Failure, match=r"(?s)Postprocesses.postprocess_traj.*OldCallbacks.on_train"):
        build(algorithm_of(Postprocesses), "config.callbacks=old_callbacks")


def test_a_policy_may_call_such_a_hook_itself_and_read_rllib_s_step_count(train, capsys):
    run = train(algorithm_of(CallsItsOwnHook)).spec.run
    assert [row["learner"]["time"] for row in read_metrics(run.path)] == [0, 64, 128, 192]
    assert capsys.readouterr().out.count("did not change the model's weights") == 1


class Keeps(Idle):
    TRANSIENT = "kept"

    def setup(self):
        self.kept = []

    def learn_on_batch(self, samples):
        self.kept.append((self.network.load(samples)["obs"], samples["obs"].copy()))


def test_a_later_batch_leaves_the_tensors_that_a_policy_keeps_alone(train):
    kept = train(algorithm_of(Keeps)).policy.kept
    assert len(kept) == 4 and all((tensor.numpy() == then).all() for tensor, then in kept)


@pytest.mark.parametrize("name", ["batch_size", "num_envs"])
def test_a_settings_field_that_the_kit_computes_is_refused(name):
    with pytest.raises(Failure, match=f"Own.{name} would be ignored"):
        type("Own", (AlgorithmSettings,), {"__annotations__": {name: int}, name: 32})


class AliasedKeys(Keys):
    replayed_steps: int = Field(32, alias="batch_size")


def test_a_key_named_batch_size_works_under_an_alias(train):
    run = train(algorithm_of(Idle, settings=AliasedKeys), "config.batch_size=7")
    assert (run.policy.settings.replayed_steps, run.counters.iteration) == (7, 4)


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


def test_a_ported_policy_trains_the_model_s_loss_or_is_refused(train):
    ModelCatalog.register_custom_model("decaying", DecayingModel)
    model = "config.model.custom_model=decaying"
    run = train(algorithm_of(PortedWithBackward), model)
    assert run.policy.model.network.decayed.item() == pytest.approx(0.8**4)
    with pytest.raises(Failure, match="the model's own losses are not trained"):
        train(algorithm_of(Ported), model)


def test_a_learning_rate_that_is_never_read_is_refused(train):
    with pytest.raises(Failure, match=r"config\.lr would have no effect"):
        train(algorithm_of(Ported), "config.lr=0.3")


class OwnBackward(Idle):
    def learn_on_batch(self, samples):
        _, values = self.network(self.network.load(samples))
        (1e-9 * values.mean()).backward()
        return {"gradient": self.model.network.hidden.weight.grad.norm()}


def test_a_policy_s_own_backward_does_not_underflow_in_fp16(train):
    def gradient(precision):
        flags = f"config.precision={precision}", "stop.timesteps_total=64"
        return read_metrics(train(algorithm_of(OwnBackward), *flags).spec.run.path)[0]["learner"]

    assert gradient("fp16")["gradient"] == pytest.approx(gradient("fp32")["gradient"], 0.05, abs=0)
    assert gradient("fp32")["gradient"] > 0


class Probabilities(Idle):
    def act(self, inputs):
        logits, values = super().act(inputs)
        return logits.softmax(1), values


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
        (Probabilities, "logits are probabilities"),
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
