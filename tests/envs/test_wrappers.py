"""Each batched wrapper matches a simple single-env reference, including across episode ends."""

import math
from collections import Counter

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from hypothesis import given
from hypothesis import strategies as st

from envs.action_repeat import ActionRepeat
from envs.curiosity import Curiosity
from envs.death_penalty import DeathPenalty
from envs.frame_difference import FrameDifference
from envs.frame_stack import FrameStack
from envs.grey_scale import GreyScale
from envs.log_rewards import LogRewards
from envs.reduce_actions import ReduceActions
from envs.scale_rewards import ScaleRewards
from envs.time_bonus import TimeBonus
from envs.unchanged_penalty import UnchangedPenalty
from evaluator.games.engine import LocalSource
from evaluator.games.settings import GameSettings
from evaluator.rules.ranges import GAMES
from procgen_kit.sampling.batched import BatchedEnv

STEPS, SHAPE = 25, (4, 6, 3)


class Game:
    """A fake env with frequent episode ends and repeated frames. Actions affect its output."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.images = self.rng.integers(256, size=(4, *SHAPE), dtype=np.uint8)

    def reset(self):
        return self.images[0]

    def step(self, action):
        frame = self.images[(self.rng.integers(4) + action) % 4]
        reward = float(self.rng.choice([0, 0, 1, -4, 10]) * (1 + action % 2))
        return frame, reward, self.rng.random() < 0.25


class Batch(BatchedEnv):
    """A batch of fake envs that reuses its observation array, as a wrapper is allowed to."""

    def __init__(self, seeds):
        self.games, self.num_envs = [Game(seed) for seed in seeds], len(seeds)
        self.observation_space, self.action_space = Box(0, 255, SHAPE, np.uint8), Discrete(15)
        self.frames = np.empty((len(seeds), *SHAPE), np.uint8)

    def reset(self):
        self.frames[:] = [game.reset() for game in self.games]
        return self.frames

    def step(self, actions):
        steps = [game.step(action) for game, action in zip(self.games, actions, strict=True)]
        self.frames[:], rewards, ends = zip(*steps, strict=True)
        return self.frames, np.array(rewards, np.float32), np.array(ends)


class Reference:
    """A single-env reference wrapper, defined by functions of the episode's frames so far."""

    def __init__(self, game, observe=lambda frames: frames[-1], shape=lambda r, end, frames: r):
        self.game, self.observe, self.shape = game, observe, shape

    def reset(self):
        self.frames = [self.game.reset()]
        return self.observe(self.frames)

    def step(self, action):
        frame, reward, end = self.game.step(action)
        self.frames = [frame] if end else [*self.frames, frame]
        return self.observe(self.frames), self.shape(reward, end, self.frames), end


class RepeatReference(Reference):
    def __init__(self, game, times):
        super().__init__(game)
        self.times = times

    def step(self, action):
        total = 0
        for taken in range(1, self.times + 1):
            frame, reward, end = self.game.step(action)
            total += reward
            if end:
                for _ in range(self.times - taken):
                    frame, _, _ = self.game.step(4)
                break
        return frame, total, end


def assert_same(wrap, make_reference, seeds, rounding=0):
    env, references = wrap(Batch(seeds)), [make_reference(Game(seed)) for seed in seeds]
    observations = env.reset()
    assert np.allclose(observations, [ref.reset() for ref in references], rtol=0, atol=rounding)
    for actions in np.random.default_rng(0).integers(env.action_space.n, size=(STEPS, len(seeds))):
        observations, rewards, ends = env.step(actions)
        expected = list(zip(*map(type(references[0]).step, references, actions), strict=True))
        assert all(env.observation_space.contains(each) for each in observations)
        assert np.allclose(observations, expected[0], rtol=0, atol=rounding)
        assert rewards.dtype == np.float32 and np.allclose(rewards, expected[1], atol=1e-6)
        assert ends.tolist() == list(expected[2])


seeds = st.lists(st.integers(0, 999), min_size=1, max_size=4)
amounts = st.floats(0.01, 2)


@given(seeds, st.integers(1, 4), st.integers(1, 3))
def test_frame_stack(seeds, count, skip):
    def observe(frames):
        ages = reversed(range(0, count * skip, skip))
        return np.concatenate([frames[max(0, len(frames) - 1 - age)] for age in ages], axis=-1)

    assert_same(
        lambda env: FrameStack(env, count, skip), lambda game: Reference(game, observe), seeds
    )


@given(seeds, st.booleans())
def test_frame_difference(seeds, keep):
    def observe(frames):
        change = 128 + (frames[-1].astype(int) - frames[-2:][0]) // 2
        return np.concatenate([frames[-1], change], axis=-1) if keep else change

    assert_same(
        lambda env: FrameDifference(env, keep), lambda game: Reference(game, observe), seeds
    )


@given(seeds)
def test_grey_scale(seeds):
    def observe(frames):
        return frames[-1] @ [[0.299], [0.587], [0.114]]

    assert_same(GreyScale, lambda game: Reference(game, observe), seeds, rounding=1)


@given(seeds, st.integers(1, 5))
def test_action_repeat(seeds, times):
    assert_same(
        lambda env: ActionRepeat(env, times), lambda game: RepeatReference(game, times), seeds
    )


@given(seeds, st.integers(0, 6))
def test_reduce_actions(seeds, specials):
    assert ReduceActions(Batch(seeds), specials).action_space.n == 9 + specials
    assert_same(lambda env: ReduceActions(env, specials), Reference, seeds)


def is_unchanged(frames):
    return len(frames) > 1 and (frames[-1] == frames[-2]).all()


RANGE = {"return_min": -12, "return_max": 32}
SHAPING = {
    "scale": (lambda env, x: ScaleRewards(env, RANGE, x), lambda x, r, end, frames: x * r / 44),
    "log": (
        lambda env, x: LogRewards(env),
        lambda x, r, end, frames: math.copysign(math.log(1 + abs(r)), r),
    ),
    "death": (DeathPenalty, lambda x, r, end, frames: r - x if end and r <= 0 else r),
    "time": (TimeBonus, lambda x, r, end, frames: r if end else r + x),
    "unchanged": (UnchangedPenalty, lambda x, r, end, frames: r - x if is_unchanged(frames) else r),
}


@pytest.mark.parametrize("name", SHAPING)
@given(seeds, amounts)
def test_reward_shaping(name, seeds, amount):
    wrapper, shape = SHAPING[name]

    def make_reference(game):
        return Reference(game, shape=lambda *step: shape(amount, *step))

    assert_same(lambda env: wrapper(env, amount), make_reference, seeds)


@given(seeds, amounts)
def test_curiosity(seeds, bonus):
    def key(frame):
        channels = (frame[::2, ::2, c] for c in range(3))
        return tuple(int(n).bit_length() for c in channels for n in np.histogram(c, 8, (0, 256))[0])

    env, games, counts = Curiosity(Batch(seeds), bonus), [Game(seed) for seed in seeds], Counter()
    env.reset()
    for t in range(STEPS):
        steps = [game.step(t) for game in games]
        counts.update(key(frame) for frame, _, end in steps if not end)
        expected = [r if end else r + bonus / counts[key(frame)] ** 0.5 for frame, r, end in steps]
        assert np.allclose(env.step(np.full(len(seeds), t))[1], expected, atol=1e-6)


def test_removed_actions_are_duplicates_and_kept_actions_differ_in_some_game():
    script = np.random.default_rng(0).integers(-6, 9, size=(25, 1))

    def frames_hash(game, special):
        source = LocalSource(np.random.SeedSequence(1))
        games = source.open(GameSettings(env_name=game), 1)
        frames = [games.step(np.where(a < 0, special, a)).frames.tobytes() for a in script]
        source.close()
        return hash(tuple(frames))

    kept = [4, *range(9, ReduceActions(Batch([0])).action_space.n)]
    hashes = {
        action: [frames_hash(game, action) for game in GAMES] for action in (4, *range(9, 15))
    }
    assert len({tuple(hashes[action]) for action in kept}) == len(kept)
    for action in hashes.keys() - kept:
        assert all(
            digest in {hashes[k][i] for k in kept} for i, digest in enumerate(hashes[action])
        )
