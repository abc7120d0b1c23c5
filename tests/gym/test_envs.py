"""The Gymnasium envs, made as a user makes them."""

import copy
import subprocess
import sys
import warnings

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from evaluator.games.engine import SingleEpisode
from evaluator.games.settings import GameSettings
from procgen_kit import Failure
from procgen_kit.sampling.single import ProcgenEnv

UP = 5


def make(game="leaper", **settings):
    return gymnasium.make(f"procgen_kit.gym:procgen/{game}-v0", **settings)


def make_vec(count, game="leaper", **settings):
    return gymnasium.make_vec(f"procgen_kit.gym:procgen/{game}-v0", count, **settings)


def play(env, steps=25):
    """Everything that `steps` fixed actions return, in a form that can be compared."""
    shape = env.action_space.shape
    results = [env.step(np.full(shape, [UP, 1, UP, 7][i % 4])) for i in range(steps)]
    return [
        (o.tobytes(), *map(str, (r, ended, info["level_seed"]))) for o, r, ended, _, info in results
    ]


def test_it_passes_gymnasium_s_checker_without_a_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check_env(make("heist", render_mode="rgb_array").unwrapped)


def test_it_imports_neither_ray_nor_torch(root):
    code = (
        "import gymnasium, sys; gymnasium.make('procgen_kit.gym:procgen/heist-v0').reset();"
        "print({'ray', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True) == "set()\n"


@pytest.mark.parametrize("factory", [make, lambda **s: make_vec(3, **s)], ids=["one", "vector"])
def test_a_seed_repeats_play_at_any_time_and_a_state_repeats_what_followed_it(factory):
    env = factory(num_levels=20, start_level=7)
    env.reset(seed=1)
    first = play(env)
    env.reset(seed=2)
    assert play(env, 3) != first[:3]
    env.reset(seed=1)
    assert play(env, 3) == first[:3]
    state = env.unwrapped.get_state()
    for each in (env.unwrapped, factory(num_levels=20, start_level=7).unwrapped):
        assert each.set_state(state)[0].tobytes() == first[2][0]
        assert [each.step(np.full(each.action_space.shape, 7))[0].tobytes()] == [first[3][0]]
        assert play(each, 21) == first[4:]
    assert {int(np.max(env.reset()[1]["level_seed"])) for _ in range(20)} < set(range(7, 27))


def test_each_env_of_a_vector_takes_its_own_seed_and_a_copy_continues_as_the_original():
    envs = make_vec(2)
    levels = envs.reset(seed=[1, 2])[1]["level_seed"].tolist()
    assert levels == [make().reset(seed=seed)[1]["level_seed"] for seed in (1, 2)]
    play(envs, 3)
    assert play(copy.deepcopy(envs)) == play(envs)


def test_a_state_repeats_the_levels_of_later_resets():
    (env := make().unwrapped).reset(seed=1)
    state, levels = env.get_state(), [env.reset()[1] for _ in range(3)]
    for each in (env, make().unwrapped):
        each.set_state(state)
        assert [each.reset()[1] for _ in range(3)] == levels


def test_the_image_after_an_episode_s_end_is_never_an_earlier_step_s():
    env, ended = make(render_mode="rgb_array"), False
    env.reset(options={"level_seed": 42})
    env.render()
    while not ended:
        frame, _, ended, _, _ = env.step(UP)
    assert (env.render()[::8, ::8] == frame).all()


def test_a_chosen_level_lasts_until_the_next_reset_and_is_rendered_at_full_size():
    env, twin = (
        make(render_mode="rgb_array"),
        SingleEpisode(GameSettings(env_name="leaper"), 42, True),
    )
    frame, info = env.reset(options={"level_seed": 42})
    ended = False
    while not ended:
        assert (frame == twin.frame).all() and (env.render() == twin.render()).all()
        last, image = frame, env.render()
        frame, reward, ended, truncated, info = env.step(UP)
        assert (reward, ended) == twin.step(UP) and info == {"level_seed": 42} and not truncated
    assert (frame == last).all() and (env.render() == image).all() and image.shape == (512, 512, 3)
    blocks = image.reshape(64, 8, 64, 8, 3)
    assert (blocks != blocks[:, :1, :, :1]).any()  # It is not the small frame, enlarged.
    assert env.reset()[1]["level_seed"] != 42


@pytest.mark.parametrize("levels", [None, [3, 1, 4, 1]])
def test_gymnasium_s_own_statistics_are_right_by_default(levels):
    envs = gymnasium.wrappers.vector.RecordEpisodeStatistics(make_vec(4, num_threads=2))
    envs.reset(seed=0, options={"level_seed": levels})
    episodes = []
    for _ in range(60):
        _, _, ends, _, info = envs.step(np.full(4, UP))
        for i in np.flatnonzero(ends):
            episodes.append(
                (info["level_seed"][i], info["episode"]["r"][i], info["episode"]["l"][i])
            )
    assert len(episodes) > 8 and (len({level for level, *_ in episodes}) == 3) == bool(levels)
    for level, raw_return, length in episodes:
        twin = SingleEpisode(GameSettings(env_name="leaper"), int(level))
        while not twin.step(UP)[1]:
            pass
        assert (twin.raw_return, twin.steps) == (raw_return, length)


def test_same_step_mode_reports_the_ended_episode_and_a_mask_resets_some_envs():
    envs = make_vec(4, autoreset_mode="SameStep")
    frames, info = envs.reset(seed=0)
    ends = np.zeros(4, bool)
    while not ends.any():
        before, levels = frames, info["level_seed"]
        frames, _, ends, _, info = envs.step(np.full(4, UP))
    assert ((info["level_seed"] != levels) == ends).all() and not ends.all()
    assert (info["final_info"]["level_seed"][ends] == levels[ends]).all()
    assert (np.stack(info["final_obs"][ends]) == before[ends]).all()

    after, chosen = envs.reset(options={"reset_mask": ends, "level_seed": 9})
    assert (chosen["level_seed"] == np.where(ends, 9, levels)).all()
    assert (after[~ends] == frames[~ends]).all()
    assert 9 not in envs.reset(options={"reset_mask": ends})[1]["level_seed"]


@pytest.mark.parametrize(
    "misuse, message",
    [
        (lambda env: make(num_level=3), "Did you mean 'num_levels'"),
        (lambda env: make(distribution_mode="memory"), "leaper has no memory"),
        (lambda env: make(env_name="maze"), "id names leaper, but env_name is maze"),
        (lambda env: make_vec(0), "num_envs should be"),
        (lambda env: make_vec(1, autoreset_mode="Disabled"), "'NextStep' or 'SameStep'"),
        (lambda env: env.reset(options={"level": 1}), "Did you mean 'level_seed'"),
        (lambda env: env.reset(options={"level_seed": -1}), "from 0 to"),
        (lambda env: env.reset(options={"level_seed": 1.5}), "whole number"),
        (lambda env: make_vec(2).reset(seed=[1]), "a list of 2"),
        (lambda env: make(num_levels=5).unwrapped.set_state(env.get_state()), "the same settings"),
        (lambda env: env.step(-1), "from 0 to 14"),
        (lambda env: env.set_state(env.get_state()[:-1]), "damaged"),
        (lambda env: make("maze").unwrapped.set_state(env.get_state()), "not a state of maze"),
        (lambda env: make(distribution_mode="hard").unwrapped.set_state(env.get_state()), "not a"),
    ],
)
def test_misuse_gets_a_message_and_never_reaches_the_engine(misuse, message):
    (env := make().unwrapped).reset()
    with pytest.raises(Failure, match=message):
        misuse(env)


def test_a_plugin_s_env_can_be_reset_in_mid_episode_outside_a_run():
    env = ProcgenEnv({"env_name": "maze"})
    first, _ = env.reset(seed=0)
    env.step(4)
    assert (env.reset()[0] != first).any()
