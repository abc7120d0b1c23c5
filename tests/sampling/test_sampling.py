from collections import Counter

import gym
import gymnasium
import numpy as np
import pytest
import torch

from envs.procgen_env_wrapper import ProcgenEnvWrapper
from evaluator.documents.errors import InputError
from evaluator.games.engine import LocalSource
from evaluator.games.interface import BudgetSpent
from evaluator.games.settings import MAX_LEVELS
from procgen_kit.experiment.settings import AlgorithmSettings, EnvConfig
from procgen_kit.learning.columns import count_rows
from procgen_kit.sampling.batched import BatchedProcgen, BatchedWrapper
from procgen_kit.sampling.episodes import play_episodes, unseen_levels
from procgen_kit.sampling.make_env import (
    EnvFactory,
    describe_path,
    make_env,
)
from procgen_kit.sampling.repeats import RepeatCounter
from procgen_kit.sampling.rewards import ClipRewards, NormalizeRewards
from procgen_kit.sampling.sampler import Sampler
from procgen_kit.sampling.single import ProcgenEnv
from procgen_kit.sampling.wrapper_state import WrapperSaver, load_wrapper_states

SEED = 3


def open_env(creator=BatchedProcgen, count=4, limit=np.inf, **config):
    source = LocalSource(np.random.SeedSequence(SEED), limit)
    config = EnvConfig(**{"env_name": "starpilot", **config})
    return make_env(EnvFactory(creator), config, source, count, rollout=False), source


def random_policy(inputs):
    count = count_rows(inputs)
    return torch.zeros(count, 15), torch.rand(count)


def sampler_of(env, source, act=random_policy):
    torch.manual_seed(0)
    return Sampler(env, source, act, lambda done: None)


def test_rewards_are_divided_by_the_running_std_of_discounted_returns():
    raw, scaled = open_env()[0], ClipRewards(NormalizeRewards(open_env()[0], gamma=0.99), 10)
    rng, returns, history, clipped, ended = np.random.default_rng(0), [0.0] * 4, [], 0, 0
    for _ in range(300):
        actions = rng.integers(15, size=4)
        _, rewards, ends = raw.step(actions)
        returns = [0.99 * before + float(r) for before, r in zip(returns, rewards, strict=True)]
        history += returns
        # The running statistics start at mean 0 and variance 1, with a weight of 1e-4.
        weight = len(history) + 1e-4
        mean = sum(history) / weight
        variance = (sum((x - mean) ** 2 for x in history) + 1e-4 * (1 + mean**2)) / weight
        expected = rewards / np.sqrt(variance + 1e-8)
        returns = [0.0 if end else each for each, end in zip(returns, ends, strict=True)]
        np.testing.assert_allclose(scaled.step(actions)[1], np.minimum(expected, 10), rtol=1e-5)
        clipped, ended = clipped + (expected > 10).sum(), ended + ends.sum()
    assert clipped and ended


class ReusesItsArray(BatchedWrapper):
    def reset(self):
        self.frames = self.env.reset()
        return self.frames

    def step(self, actions):
        self.frames[:], rewards, ends = self.env.step(actions)
        return self.frames, rewards, ends


@pytest.mark.parametrize("wrap", [BatchedWrapper, ReusesItsArray])
def test_consecutive_batches_match_the_engine_step_for_step(wrap):
    def brightness(inputs):
        return random_policy(inputs)[0], torch.tensor(
            inputs["obs"].mean((1, 2, 3)), dtype=torch.float
        )

    env, source = open_env()
    sampler, twin = sampler_of(wrap(env), source, brightness), open_env()[0]
    frames, starts, previous, ended = twin.reset(), np.ones(4, bool), np.zeros(4), 0
    for _ in range(2):
        batch = sampler.sample(80)
        assert batch["obs"].shape == (80, 4, 64, 64, 3) and batch["obs"].dtype == np.uint8
        for t in range(80):
            assert (batch["obs"][t] == frames).all()
            assert (batch["episode_starts"][t] == starts).all()
            assert (batch["prev_actions"][t] == previous).all()
            np.testing.assert_allclose(batch["vf_preds"][t], frames.mean((1, 2, 3)), rtol=1e-6)
            frames, rewards, starts = twin.step(batch["actions"][t])
            previous, ended = batch["actions"][t] * ~starts, ended + starts.sum()
            assert (batch["rewards"][t] == rewards).all()
            assert (batch["terminateds"][t] == starts).all()
            following = batch["values_bootstrapped"][t]
            np.testing.assert_allclose(following, frames.mean((1, 2, 3)), rtol=1e-6)
    assert ended


def test_a_batch_is_cut_short_when_the_steps_run_out():
    sampler = sampler_of(*open_env(limit=22))
    assert sampler.sample(16)["rewards"].shape == (5, 4)
    with pytest.raises(BudgetSpent):
        sampler.sample(16)


def test_the_first_episodes_to_begin_count_whatever_their_length():
    env, source = open_env()
    ended, batch_sizes = [], []
    source.on_step = lambda games, step: ended.extend(step.ended)

    def act(inputs):
        batch_sizes.append(count_rows(inputs))
        return random_policy(inputs)

    episodes = play_episodes(env, source, act, 30, seed=np.random.SeedSequence(0))
    assert Counter(episode.slot for episode in episodes) == Counter([0, 1, 2, 3, *ended[:26]])
    assert (batch_sizes[0], batch_sizes[-1]) == (4, 1)  # The network is not run on finished envs.


def test_a_repeat_penalty_gets_a_policy_that_is_stuck_through_a_maze():
    def prefers_left(inputs):
        logits = torch.full((count_rows(inputs), 15), -100.0)
        logits[:, [1, 3, 5, 7]] = torch.tensor([1.0, 0, 0, 0])  # Left, down, up and right.
        return logits, torch.zeros(len(logits))

    def mean_return(penalty):
        env, source = open_env(count=8, env_name="maze")
        options = {"temperature": 0, "repeat_penalty": penalty, "seed": np.random.SeedSequence(0)}
        episodes = play_episodes(env, source, prefers_left, 8, **options)
        return np.mean([episode.raw_return for episode in episodes])

    assert mean_return(0) <= 2.5 and mean_return(2) >= 5


def test_repeats_are_counted_by_env_observation_and_episode():
    counter = RepeatCounter(3, 2)

    def play(slots, frames, starts, actions):
        counts = counter.look_up(np.array(slots), {"frame": np.array(frames)}, np.array(starts))
        counter.add(np.array(actions))
        return counts.tolist()

    assert play([0, 1, 2], [[7], [7], [7]], [True] * 3, [0, 1, 1]) == [[0, 0]] * 3
    assert play([0, 1, 2], [[7], [8], [7]], [False] * 3, [0, 0, 1]) == [[1, 0], [0, 0], [0, 1]]
    assert play([1, 2], [[7], [7]], [False, True], [0, 0]) == [[0, 1], [0, 0]]
    assert play([0], [[7]], [False], [0]) == [[2, 0]]


class OldStyle(gym.Wrapper):
    """An old-API wrapper: it returns signed frames in a Dict, inflates rewards and counts steps."""

    def __init__(self, env):
        super().__init__(env)
        self.count = 0
        frame = gym.spaces.Box(-128, 127, (64, 64, 3), np.int16)
        self.observation_space = gym.spaces.Dict({"frame": frame})

    def reset(self):
        return {"frame": self.env.reset().astype(np.int16) - 128}

    def step(self, action):
        frame, reward, done, info = self.env.step(action)
        self.count += 1
        return {"frame": frame.astype(np.int16) - 128}, reward + 100, done, info

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def old_style(config):
    return gym.Wrapper(OldStyle(ProcgenEnvWrapper(config)))


def test_an_old_gym_wrapper_works_on_the_slower_path_and_cannot_change_returns():
    env, source = open_env(old_style, count=2)
    batch = sampler_of(env, source).sample(200)
    settings = AlgorithmSettings(env_config={"env_name": "maze"})
    assert "slower path" in describe_path(env, settings)
    assert "batched path" in describe_path(open_env()[0], settings)
    assert isinstance(env.observation_space, gymnasium.spaces.Dict)
    assert batch["obs"]["frame"].shape == (200, 2, 64, 64, 3) and batch["obs"]["frame"].min() < 0
    episodes = source.take_episodes()
    assert len(episodes) == batch["terminateds"].sum() > 0
    assert batch["rewards"].min() >= 100 > max(episode.raw_return for episode in episodes)
    assert (batch["obs"]["frame"][0, 0] != batch["obs"]["frame"][0, 1]).any()


def test_a_gymnasium_wrapper_is_reset_at_each_episodes_end():
    env, source = open_env(
        lambda c: gymnasium.wrappers.FrameStackObservation(ProcgenEnv(c), 2), count=2
    )
    batch = sampler_of(env, source).sample(200)
    first_stacks = batch["obs"][batch["episode_starts"]]
    assert len(first_stacks) > 2 and (first_stacks[:, 0] == first_stacks[:, 1]).all()
    assert (batch["obs"][:, :, 0] != batch["obs"][:, :, 1]).any()


def test_wrappers_state_carries_over_to_any_number_of_envs(capsys):
    env, source = open_env(old_style, count=2)
    sampler_of(env, source).sample(5)
    more, _ = open_env(old_style, count=3)
    load_wrapper_states(more, WrapperSaver(env, None).states(), training=True)
    assert WrapperSaver(more, None).states()["OldStyle"] == [{"count": 5}] * 3
    load_wrapper_states(more, {"ItsOldName": [{"count": 1}]}, training=True)
    assert "no state for the wrapper OldStyle" in capsys.readouterr().out


def test_a_creator_gets_its_own_filled_in_copy_on_each_call():
    seen = []

    def creator(config):
        seen.append((config.pop("rollout"), config["mine"].pop(), config["return_min"]))
        assert (config["return_blind"], config["return_max"]) == (-1.5, 32.4)
        return ProcgenEnv(config)

    open_env(creator, count=3, env_name="fruitbot", mine=["kept"], return_min=0)
    assert seen == [(False, "kept", -12)] * 3


@pytest.mark.parametrize(
    "creator",
    [
        lambda config: gymnasium.make("CartPole-v1"),
        lambda config: gym.Wrapper(BatchedProcgen(config)),
        lambda config: BatchedProcgen(config) and BatchedWrapper(BatchedProcgen(config)),
    ],
)
def test_a_creator_that_does_not_wrap_the_kits_games_once_is_refused(creator):
    with pytest.raises(InputError, match="the env creator opened"):
        open_env(creator)


@pytest.mark.parametrize("start", [0, 5, MAX_LEVELS - 200])
def test_unseen_levels_exclude_the_training_levels(start):
    test = unseen_levels(EnvConfig(env_name="maze", start_level=start, num_levels=200)).game
    assert test.start_level >= start + 200 or test.start_level + test.num_levels <= start
    assert test.num_levels > 1e9
