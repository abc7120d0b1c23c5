"""What a plugin learns reaches a resume and a rollout, or else training stops with an error."""

import copy
from collections import Counter, defaultdict, deque
from fractions import Fraction

import gym
import gymnasium
import numpy as np
import pytest
import torch
from ray.rllib.models import ModelCatalog
from ray.tune.registry import register_trainable

import procgen_kit
from algorithms.batched_ppo import PPOSettings
from evaluator.documents.errors import Failure
from procgen_kit.plugins import attributes
from procgen_kit.plugins.attributes import AttributeSaver, restore_attributes
from procgen_kit.plugins.catalogue import register_callbacks, register_wrapper
from procgen_kit.rllib.batched import BatchedAlgorithm
from procgen_kit.rllib.policy import ActorCritic, BatchedPolicy
from procgen_kit.runs.callbacks import Callbacks
from procgen_kit.runs.checkpoints import Checkpoint, write_checkpoint
from procgen_kit.runs.metrics import read_metrics
from procgen_kit.sampling.batched import BatchedWrapper, layers_of
from procgen_kit.training.loop import train_batch

MORE = "stop.timesteps_total=4096"


def layer(env, kind):
    return next(each for each in layers_of(env) if isinstance(each, kind))


def played(run, root, kind, envs=3):
    """Return the wrapper of class `kind`, as a rollout has it after its reset."""
    vector_env = procgen_kit.load(run.spec.run.path, submission=root).make_env(envs)
    vector_env.reset()
    wrapper = layer(vector_env._env, kind)
    vars(wrapper)["vector_env"] = vector_env  # Which would otherwise close its games.
    return wrapper


class Background(BatchedWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.mean = np.zeros((64, 64, 3))
        self.mean_of_each = np.zeros(env.num_envs)
        self.episode_steps = np.zeros(env.num_envs)
        self.episode_returns = [0.0] * env.num_envs
        self.darkest = 255.0

    def reset(self):
        self.previous = self.env.reset()
        self.total_steps = 0
        return self.previous

    def step(self, actions):
        frames, rewards, ends = self.env.step(actions)
        self.mean = 0.7 * self.mean + 0.3 * frames.mean(0)
        self.mean_of_each += 0.1 * (frames.mean((1, 2, 3)) - self.mean_of_each)
        self.darkest = min(self.darkest, frames.mean())
        self.total_steps += 1
        self.episode_steps = (self.episode_steps + 1) * ~ends
        self.episode_returns = ((self.episode_returns + rewards + 1) * ~ends).tolist()
        self.previous = frames
        return frames, rewards, ends


@pytest.mark.parametrize("envs", [4, 64])
def test_a_wrapper_keeps_what_it_learnt_and_not_its_episodes(train, root, envs):
    register_wrapper("background", Background)
    sizes = f"config.num_envs_per_env_runner={envs}", "config.rollout_fragment_length=2"
    run = train("config.wrappers=[frame_stack: {frames: 1}, background]", *sizes)
    trained, loaded = layer(run.envs.env, Background), played(run, root, Background)
    assert trained.mean.any() and np.array_equal(loaded.mean, trained.mean)
    assert (loaded.darkest, loaded.total_steps) == (trained.darkest, 256 // envs)
    assert np.array_equal(loaded.mean_of_each, trained.mean_of_each[:3])
    assert not loaded.episode_steps.any() and loaded.episode_returns == [0, 0, 0]
    saved = Checkpoint.open(run.spec.run.checkpoints()[-1]).state()["wrappers"]
    assert set(saved) == {"NormalizeRewards", "Background.attributes"}
    assert "previous" not in saved["Background.attributes"][0]["values"]


def test_env_runners_wrappers_go_on_after_a_resume(train):
    register_wrapper("background", Background)
    train("config.wrappers=[background]", "config.num_env_runners=2")
    run = train("stop.timesteps_total=384", resume=True)
    saved = run.envs.wrapper_states()["Background.attributes"]
    assert [each["values"]["total_steps"] for each in saved] == [48, 48]


class Visits(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.counts, self.recent, self.length = Counter(), deque(maxlen=2), 0

    def step(self, action):
        frame, reward, done, info = self.env.step(action)
        self.counts[action] += 1
        self.recent.append(frame)
        self.length = 0 if done else self.length + 1
        return frame, reward, done, info


def test_a_single_env_wrapper_keeps_its_counts(train, root):
    register_wrapper("visits", Visits)
    run = train("config.wrappers=[visits]")
    loaded = played(run, root, Visits)
    assert loaded.counts == layer(run.envs.env, Visits).counts and loaded.counts.total() == 64
    assert (len(loaded.recent), loaded.length) == (0, 0)


@pytest.mark.parametrize(
    ("library", "name", "attribute"),
    [(gymnasium, "NormalizeObservation", "obs_rms"), (gym, "NormalizeReward", "return_rms")],
)
def test_a_normaliser_stops_adapting_outside_training(train, root, library, name, attribute):
    kind = getattr(library.wrappers, name)
    run = train(f"config.wrappers=[{library.__name__}.wrappers.{name}]", "stop.timesteps_total=64")
    trained = vars(getattr(layer(run.envs.env, kind), attribute))
    loaded = played(run, root, kind)
    loaded.step(4)
    for key in ("mean", "var", "count"):
        assert np.array_equal(getattr(getattr(loaded, attribute), key), trained[key])
    resumed = train("stop.timesteps_total=128", resume=True)
    assert getattr(layer(resumed.envs.env, kind), attribute).count > trained["count"] + 15


class Forgetful(BatchedPolicy):
    """Takes the action whose index is the number of batches so far, which it does not save."""

    batches = 0

    def setup(self):
        self.target = copy.deepcopy(self.model)
        self.log_alpha = torch.zeros((), requires_grad=True)
        self.saved = 0

    def optimizer(self):
        self.adam = torch.optim.Adam([self.log_alpha])
        return self.adam

    def act(self, inputs):
        logits, values = super().act(inputs)
        return logits + 1e3 * (torch.arange(15) == self.batches), values

    def learn_on_batch(self, samples):
        self.batches += 1
        self.saved += 2
        self.target.network.hidden.bias.data += 1
        self.log_alpha.backward()
        self.adam.step()
        return {"action": samples["actions"].mean()}

    def state_dict(self):
        return super().state_dict() | {"saved": self.saved}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.saved = state["saved"]


class CountsPhases(BatchedAlgorithm):
    Settings = PPOSettings
    Policy = Forgetful
    phases = 0

    def training_step(self):
        self.phases += 1
        return super().training_step()


class Collects(Callbacks):
    def __init__(self, algorithm):
        super().__init__(algorithm)
        self.steps = []

    def on_result(self, result):
        self.steps.append(result["timesteps_total"])


@pytest.mark.parametrize("runners", [0, 1])
def test_a_policy_an_algorithm_and_callbacks_go_on_as_they_were(train, build, root, runners):
    register_trainable("CountsPhases", CountsPhases)
    register_callbacks("collects", Collects)
    first = train(
        "run=CountsPhases", "config.callbacks=collects", f"config.num_env_runners={runners}"
    )
    assert [row["learner"]["action"] for row in read_metrics(first.spec.run.path)] == [0, 1, 2, 3]
    run = build(MORE, resume=True)
    assert (run.policy.batches, run.policy.saved, run.algorithm.phases) == (4, 8, 4)
    assert run.callbacks.steps == [64, 128, 192, 256]
    assert (run.policy.target.network.hidden.bias == 4).all()
    (held,) = run.policy.adam.param_groups[0]["params"]
    assert held is run.policy.log_alpha and held == first.policy.log_alpha != 0
    saved = Checkpoint.open(first.spec.run.checkpoints()[-1]).state()["attributes"]
    assert set(saved["policy"]["policy"]) == {"batches", "target", "log_alpha"}
    assert saved["algorithm"] == {"phases": 4}
    agent = procgen_kit.load(first.spec.run.path, submission=root)
    assert agent.act(np.zeros((64, 64, 3), np.uint8)) == 4


class Centring(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.mean, self.features = torch.nn.Linear(3, 16), torch.zeros(3), None

    def forward(self, frames):
        self.features = frames.float().mean((1, 2)) / 255
        if self.training:
            self.mean = self.mean.lerp(self.features.mean(0), 0.1)
        outputs = self.layer(self.features - self.mean)
        return outputs[:, 1:], outputs[:, 0]


class CentringModel(ActorCritic):
    def build(self, observation_space, num_actions, **options):
        return Centring()


def test_a_model_keeps_a_tensor_that_is_not_a_buffer(train, root):
    ModelCatalog.register_custom_model("centring", CentringModel)
    run = train("config.model.custom_model=centring")
    mean = run.policy.model.network.mean
    assert mean.all() and procgen_kit.load(run.spec.run.path, submission=root).module.mean.equal(
        mean
    )


class Helper:
    def __init__(self, number=0):
        self.number = number


class Plugin:
    def __init__(self):
        self.table = defaultdict(lambda: defaultdict(int))
        self.helper = Helper()


def test_every_kind_of_value_passes_through_a_checkpoint(tmp_path, train):
    saver = AttributeSaver(plugin := Plugin())
    plugin.table[1, b"key"]["seen"] += 1
    plugin.helper.number = np.float32(0.1)
    new = {
        "seen": {3, "a"},
        "queue": deque([(1.5, None)], 4),
        "counts": Counter("aab"),
        "inf": np.inf,
    }
    vars(plugin).update(new, helpers=[Helper(2)])
    checkpoint = Checkpoint.open(train("stop.timesteps_total=64").spec.run.checkpoints()[-1])
    state = checkpoint.state() | {"mine": saver.unsaved()}
    write_checkpoint(tmp_path / "a.npz", "a", checkpoint.experiment, 1, state)

    restore_attributes(fresh := Plugin(), Checkpoint.open(tmp_path / "a.npz").state()["mine"])
    assert {name: (type(x), x) for name, x in vars(fresh).items() if name in new} == {
        name: (type(x), x) for name, x in new.items()
    }
    assert fresh.table[1, b"key"]["seen"] == 1 and fresh.table[1, b"key"]["other"] == 0
    assert fresh.helper.number.dtype == np.float32 and fresh.queue.maxlen == 4
    assert [(type(each), each.number) for each in fresh.helpers] == [(Helper, 2)]


class HoldsFraction(Callbacks):
    def on_result(self, result):
        self.share = Fraction(1, result["timesteps_total"])


class HoldsFrames(Callbacks):
    def on_batch(self, batch):
        self.frames = batch["obs"]


@pytest.mark.parametrize(
    ("callbacks", "problem"),
    [(HoldsFraction, "share changes in training, but"), (HoldsFrames, "frames holds 1 MB")],
)
def test_state_that_cannot_be_saved_stops_the_first_batch(build, monkeypatch, callbacks, problem):
    monkeypatch.setattr(attributes, "MAX_BYTES", 10**5)
    register_callbacks("holds", callbacks)
    with pytest.raises(Failure, match=f"{problem}.*TRANSIENT"):
        train_batch(build("config.callbacks=holds", "checkpoint_freq=0"))
    monkeypatch.setattr(callbacks, "TRANSIENT", ("share", "frames"), raising=False)
    assert train_batch(build("config.callbacks=holds"))["timesteps_total"] == 64
