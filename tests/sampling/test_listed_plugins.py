"""Wrappers and other plugins that an experiment lists in YAML."""

from contextlib import closing

import gym
import gymnasium
import numpy as np
import pytest

from evaluator.documents.errors import Failure, InputError
from evaluator.games.engine import LocalSource
from procgen_kit.plugins.catalogue import register_wrapper
from procgen_kit.runs.checkpoints import Checkpoint
from procgen_kit.runs.metrics import read_metrics
from procgen_kit.sampling.make_env import EnvFactory, describe_path, make_env


class Signed(gym.Wrapper):
    """A wrapper for the 2020 gym API, whose `step` returns four values."""

    def __init__(self, env, centre=128):
        super().__init__(env)
        assert isinstance(env.observation_space, gym.spaces.Box)
        self.centre, shape = centre, env.observation_space.shape
        self.observation_space = gym.spaces.Box(-255, 255, shape, np.int16)

    def reset(self):
        return self.env.reset().astype(np.int16) - self.centre

    def step(self, action):
        frame, reward, done, info = self.env.step(action)
        return frame.astype(np.int16) - self.centre, reward, done, info


class Floats(gym.ObservationWrapper):
    """A wrapper for gym 0.26, whose `step` returns five values."""

    def __init__(self, env):
        super().__init__(env)
        self.observation_space = gym.spaces.Box(0, 1, env.observation_space.shape, np.float32)

    def observation(self, frame):
        return frame / 255


class WithExtras(gymnasium.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        spaces = gymnasium.spaces
        parts = {"mean": spaces.Box(0, 255, (3,)), "dark": spaces.Discrete(2)}
        self.observation_space = spaces.Dict({"frame": env.observation_space, **parts})

    def observation(self, frame):
        mean = frame.mean((0, 1), np.float32)
        return {"frame": frame, "mean": mean, "dark": int(mean.mean() < 50)}


class WrongShape(gymnasium.ObservationWrapper):
    def observation(self, frame):
        return frame[:32]


class WrongDtype(gymnasium.ObservationWrapper):
    def observation(self, frame):
        return frame / 255


class TwoActions(gymnasium.ActionWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.action_space = gymnasium.spaces.Discrete(2)

    def action(self, action):
        return 7 * action


@pytest.fixture(autouse=True, scope="module")
def _plugins():
    for wrapper in (Signed, Floats, WithExtras, WrongShape, WrongDtype, TwoActions):
        register_wrapper(wrapper.__name__, wrapper)


@pytest.fixture
def play_with(experiment_from, registry):
    """A function that plays 150 steps. It returns the transitions and `describe_path`'s text."""

    def play(wrappers, rollout=False):
        experiment = experiment_from(f"config.wrappers={wrappers}")
        config = experiment.config.env_config.model_copy(update={"num_levels": 1})
        with closing(LocalSource(np.random.SeedSequence(0))) as source:
            env = make_env(EnvFactory.of(experiment, registry), config, source, 2, rollout)
            env.reset()
            actions = np.random.default_rng(0).integers(13, size=(150, 2))
            steps = [np.array(each) for each in zip(*map(env.step, actions), strict=True)]
        assert steps[2].any()
        return *steps, describe_path(env, experiment.config)

    return play


def test_single_env_and_batched_wrappers_mix_in_any_order(play_with):
    frames, rewards, ends, path = play_with("[grey_scale, frame_stack, time_bonus]")
    mixed = play_with("[grey_scale, signed: {centre: 100}, frame_stack, floats, time_bonus]")
    assert np.allclose(mixed[0], (frames - 100.0) / 255)
    assert np.allclose(mixed[1], rewards) and (mixed[2] == ends).all()
    assert "batched path" in path and "slower path" in mixed[3]


def test_gymnasium_wrappers_are_available_by_their_full_names(play_with):
    theirs = play_with("[gymnasium.wrappers.FrameStackObservation: {stack_size: 3}]")[0]
    ours = play_with("[frame_stack: {frames: 3}]")[0]
    assert (np.concatenate(np.moveaxis(theirs, 2, 0), axis=-1) == ours).all()


def test_reward_shaping_is_off_in_rollout(play_with):
    shaping = (
        "[scale_rewards, log_rewards, death_penalty, time_bonus, unchanged_penalty, curiosity]"
    )
    raw = play_with("[]")[1]
    assert (play_with(shaping, rollout=True)[1] == raw).all() and (
        play_with(shaping)[1] != raw
    ).any()


@pytest.mark.slow
@pytest.mark.parametrize(
    "wrapper",
    ["signed", "floats", "withextras", "gymnasium.wrappers.FrameStackObservation: {stack_size: 2}"],
)
def test_the_shipped_network_learns_from_any_kind_of_observation(train, cli, wrapper):
    algorithm = train(
        *("run=BatchedPPG", "config.aux_interval=2", "config.aux_epochs=1"),
        *(f"config.wrappers=[{wrapper}]", "config.augmentations=[shift, colour_jitter]"),
    )
    last = read_metrics(algorithm.spec.run.path)[-1]["learner"]
    assert last["grad_gnorm"] > 0 and last["aux_vf_loss_before"] > 0
    assert cli("rollout", algorithm.spec.run.path, "--episodes=1")[0] == 0


def test_wrappers_do_not_change_reported_returns_or_engine_step_counts(train):
    algorithm = train(
        "config.wrappers=[action_repeat: {times: 3}, time_bonus: {bonus: 0.37}, curiosity]",
        *("stop.timesteps_total=800", "config.lr_schedule=[[0, 0], [1000, 1e-3]]"),
    )
    rows = read_metrics(algorithm.spec.run.path)
    assert [row["timesteps_total"] for row in rows] == [192, 384, 576, 768]
    assert rows[-1]["learner"]["cur_lr"] == pytest.approx(576e-6)
    assert {episode.raw_return % 1 for episode in algorithm.counters.recent} == {0}
    saved = Checkpoint.open(algorithm.spec.run.checkpoints()[-1]).state()["wrappers"]["Curiosity"]
    assert 200 < saved[0]["counts"].sum() <= 256


@pytest.mark.parametrize(
    ("entry", "line", "message"),
    [
        ("frame_stak", 19, "no wrapper named 'frame_stak'. Did you mean 'frame_stack'?"),
        ("frame_stack:\n          frame: 4", 20, "unknown key 'frame'. Did you mean 'frames'?"),
        ("frame_stack: {frames: 0}", 19, "frames should be greater than 0"),
        ("frame_stack:\n        frames: 4", 19, "Write `- name` or `- name: {option: value}`"),
        ("gymnasium.wrappers.ResizeObservation", 19, "shape is missing"),
        ("os.system: {command: x}", 19, "no wrapper named 'os.system'"),
    ],
)
def test_a_mistake_in_a_list_is_refused_with_its_line(tiny, experiment_from, entry, line, message):
    tiny.write_text(f"{tiny.read_text()}    wrappers:\n      - grey_scale\n      - {entry}\n")
    with pytest.raises(InputError) as error:
        experiment_from()
    assert str(error.value).startswith(f"{tiny}:{line}: ") and message in str(error.value)


def test_a_list_is_stored_with_its_defaults_and_overridden_by_index(experiment_from):
    listed = "config.wrappers=[Grey_Scale, FRAME_STACK: {Skip: 2}]"
    experiment = experiment_from(listed, "config.wrappers.1.frame_stack.frames=4e0")
    expected = [{"grey_scale": {}}, {"frame_stack": {"frames": 4, "skip": 2}}]
    assert experiment.resolved()["config"]["wrappers"] == expected
    with pytest.raises(InputError, match="a list of 2, with no entry '2'"):
        experiment_from(listed, "config.wrappers.2=curiosity")


@pytest.mark.parametrize(
    ("wrappers", "message"),
    [
        ("[withextras, frame_stack]", "List it before the wrapper that produces that space"),
        (
            "[wrongshape]",
            r"shaped \(32, 64, 3\), but its observation_space says uint8 shaped \(64, 64",
        ),
        ("[wrongdtype]", "float64 shaped .*, but its observation_space says uint8"),
        ("[twoactions, action_repeat]", "the no-op action is unknown"),
        ("[gymnasium.wrappers.TimeLimit: {max_episode_steps: 5}]", "before the game did"),
    ],
)
def test_incompatible_wrappers_raise_a_clear_error(train, wrappers, message):
    with pytest.raises((Failure, ValueError), match=message):
        train(f"config.wrappers={wrappers}")


def test_a_run_keeps_its_wrappers_when_it_is_resumed(train, build):
    train("config.wrappers=[frame_stack]")
    with pytest.raises(InputError, match="--resume cannot apply"):
        build("config.wrappers=[frame_difference]", resume=True)
