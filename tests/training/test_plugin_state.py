"""What a plugin learns reaches a resume and a rollout, or else training stops with an error."""

import copy
from collections import Counter, defaultdict, deque, namedtuple
from enum import Enum
from fractions import Fraction
from pathlib import Path

import gym
import gymnasium
import numpy as np
import pytest
import torch
from ray.rllib.models import ModelCatalog
from ray.rllib.utils.filter import RunningStat
from ray.tune.registry import register_trainable

import procgen_kit
from algorithms.batched_ppo import BatchedPPO, PPOPolicy, PPOSettings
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
from procgen_kit.training.loop import train_batch, train_to_limit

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


class Mixed(BatchedWrapper):
    """Has state of the current episode, and state that it learns, in unusual forms."""

    mean_reward = None

    def reset(self):
        self.first = self.trail = self.env.reset().astype(float)
        self.clock, self.starts = np.zeros(self.num_envs), np.ones(self.num_envs, bool)
        self.longest, self.statistics = 0.0, RunningStat((3,))
        return self.first.astype(np.uint8)

    def step(self, actions):
        frames, rewards, ends = self.env.step(actions)
        self.first = np.where(ends[:, None, None, None], frames, self.first)
        self.trail = np.where(ends[:, None, None, None], frames, (self.trail + frames) / 2)
        self.clock, self.starts = self.clock * ~self.starts + 1, ends.copy()
        self.longest = max(self.longest, self.clock.max())
        self.statistics.push(frames.mean((0, 1, 2)))
        if self.mean_reward is None:
            self.mean_reward = np.ones(len(rewards))
        self.mean_reward = 0.99 * self.mean_reward + 0.01 * rewards
        return frames, rewards, ends


class Centres(Background):
    def step(self, actions):
        frames, rewards, ends = super().step(actions)
        return frames - self.mean.astype(np.uint8), rewards, ends


def test_episode_state_is_told_from_learnt_state_above_a_wrapper_that_learns(train, root):
    register_wrapper("centres", Centres)
    register_wrapper("mixed", Mixed)
    run = train("config.wrappers=[centres, mixed]")
    (saved,) = run.envs.wrapper_states()["Mixed.attributes"]
    assert set(saved["values"]) == {"longest", "statistics", "mean_reward"}
    loaded = played(run, root, Mixed)
    assert loaded.statistics.n == 64
    assert np.array_equal(loaded.mean_reward, layer(run.envs.env, Mixed).mean_reward[:3])


TABLE = Counter()


class Logs(gym.Wrapper):
    def __init__(self, env, path: str):
        super().__init__(env)
        self.counts, self.path = TABLE, Path(path)
        self.path.write_text("")

    def step(self, action):
        self.counts[int(action)] += 1
        with self.path.open("a") as log:
            log.write("x")
        return self.env.step(action)


def test_saving_leaves_globals_and_files_alone_and_a_shared_table_stays_shared(
    train, build, tmp_path
):
    register_wrapper("logs", Logs)
    run = build(f"config.wrappers=[logs: {{path: {tmp_path}/log}}]")
    TABLE.clear()
    train_to_limit(run)
    assert TABLE.total() == len((tmp_path / "log").read_text()) == 256
    TABLE.clear()
    run = build(MORE, resume=True)
    assert layer(run.envs.env, Logs).counts is TABLE and TABLE.total() == 256


class NeedsRealGames(Background):
    def reset(self):
        assert self.env.reset().any(), "black frames"
        return super().reset()


def test_a_wrapper_that_cannot_be_tried_is_refused_with_the_remedy(train):
    register_wrapper("real", NeedsRealGames)
    with pytest.raises(Failure, match=r"scripted envs \(AssertionError: black frames.*"):
        train("config.wrappers=[real]")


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
        self.passes = np.zeros(1)
        self.helper = Helper(self.layer)

    def forward(self, frames):
        self.passes = self.passes + self.training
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
    run = train("config.model.custom_model=centring", "config.weight_average_decay=0.5")
    trained = run.policy.model.network
    assert trained.mean.all() and trained.passes > 0
    loaded = procgen_kit.load(run.spec.run.path, submission=root).module
    for other in (loaded, run.policy.rollout_copy.network.model.network):
        assert other.mean.equal(trained.mean) and other.passes == trained.passes
        assert other.helper.number is other.layer


def algorithm_of(policy):
    register_trainable(policy.__name__, type("Mine", (BatchedPPO,), {"Policy": policy}))
    return f"run={policy.__name__}"


class Decays(BatchedPolicy):
    def __init__(self, *arguments):
        self._beta = 1.0
        super().__init__(*arguments)

    def optimizer(self):
        self.adam = torch.optim.Adam(self.model.parameters(), lr=self.settings.lr)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.adam, 0.5)
        return self.adam

    def learn_on_batch(self, samples):
        self._beta /= 2
        self.adam.step()
        self.scheduler.step()
        return {}


def test_a_torch_scheduler_goes_on_unless_the_experiment_has_a_new_rate(train, build):
    run = train(algorithm_of(Decays), "config.lr=0.5").spec.run
    policy = build(MORE, resume=True).policy
    assert (policy.adam.param_groups[0]["lr"], policy._beta) == (0.5 / 16, 1 / 16)
    policy = build(MORE, "run=Decays", "config.lr=0.25", restore=run.path).policy
    assert policy.adam.param_groups[0]["lr"] == 0.25


class AddsParts(PPOPolicy):
    updates = 0

    def setup(self):
        super().setup()
        self.model.extra = torch.nn.Linear(15, 1)
        self.target = self.copy_network()

    def update(self, batch):
        self.updates += 1
        return super().update(batch)

    def state_dict(self):
        return super().state_dict() | {"updates": self.updates}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.updates = state["updates"]
        self.target.update()


def test_a_late_layer_is_optimised_and_saving_leaves_a_target_network_alone(build):
    run = build(algorithm_of(AddsParts))
    first = copy.deepcopy(run.policy.target.state_dict())
    train_to_limit(run)
    torch.testing.assert_close(run.policy.target.state_dict(), first, rtol=0, atol=0)
    weights = run.policy.model_optimizer.parts[0].param_groups[0]["params"]
    assert any(weight is run.policy.model.extra.weight for weight in weights)


class CountsActs(PPOPolicy):
    acts = 0

    def act(self, inputs):
        self.acts += 1
        return super().act(inputs)


def test_a_counter_that_an_env_runner_would_lose_is_refused(train):
    with pytest.raises(Failure, match=r"act\(\) changes its saved state"):
        train(algorithm_of(CountsActs), "config.num_env_runners=1")


class Helper:
    def __init__(self, number=0):
        self.number = number


Phase = Enum("Phase", "WARM_UP MAIN")
Record = namedtuple("Record", "level frame")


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
        "phase": Phase.MAIN,
        "best": Record(3, b"x" * 5000),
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
def test_state_that_cannot_be_saved_stops_the_first_batch_after_a_checkpoint(
    build, monkeypatch, callbacks, problem
):
    monkeypatch.setattr(attributes, "MAX_BYTES", 10**5)
    register_callbacks("holds", callbacks)
    run = build("config.callbacks=holds", "checkpoint_freq=0")
    with pytest.raises(Failure, match=f"{problem}.*TRANSIENT"):
        train_batch(run)
    monkeypatch.setattr(callbacks, "TRANSIENT", ("share", "frames"), raising=False)
    assert train_batch(build(resume=True))["timesteps_total"] == 128
