"""The seed reaches every generator, checkpoints hold normalisers, and each step counts."""

import gym
import gymnasium
import numpy as np
import pytest
from ray.tune.registry import register_env

from envs.procgen_env_wrapper import ProcgenEnvWrapper
from evaluator.documents.errors import Failure, InputError
from evaluator.games.interface import RuleBroken
from procgen_kit.plugins.catalogue import register_wrapper
from procgen_kit.sampling.batched import BatchedProcgen, BatchedWrapper, layers_of
from procgen_kit.sampling.single import ProcgenEnv


def test_outside_a_run_the_reset_seed_chooses_the_levels():
    first, second = (ProcgenEnv({"env_name": "maze"}) for _ in range(2))
    second.step(1)
    frames = [first.reset(seed=1), second.reset(seed=1), first.reset(seed=2)]
    same, again, other = (frame.tobytes() for frame, _ in frames)
    assert same == again != other


def test_an_unknown_option_of_the_game_is_reported(build, capsys):
    with pytest.raises(InputError, match=r"no option 'num_level'.*Did you mean 'num_levels'"):
        ProcgenEnv({"env_name": "maze", "num_level": 3})
    with pytest.warns(UserWarning, match="no option 'colour'"):
        env = ProcgenEnv({"env_name": "maze", "colour": 3})
    with pytest.warns(UserWarning, match="ignores .'level'"):
        env.reset(options={"level": 3})
    register_env("adds_a_key", lambda config: ProcgenEnv(config | {"rand_seed": 1}))
    build("env=adds_a_key", "config.env_config.own_option=1")
    printed = capsys.readouterr().out
    assert printed.count("has no option") == printed.count("no option 'rand_seed'") == 1


class NewDraws(gymnasium.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.draws = [self.np_random.random()]

    def reset(self, *, seed=None, options=None):
        self.draws += [np.random.default_rng(seed).random(), self.action_space.np_random.random()]
        return super().reset(seed=seed, options=options)


class OldDraws(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.draws = [self.np_random.random()]

    def seed(self, seed):
        self.draws.append(seed)

    def reset(self):
        self.draws += [self.action_space.np_random.random()]
        return self.env.reset()


class BatchedDraws(BatchedWrapper):
    def reset(self):
        self.draws = [self.np_random.random(), self.action_space.np_random.random()]
        return self.env.reset()


@pytest.mark.parametrize(
    ("flag", "count"),
    [
        ("config.wrappers=[new_draws, old_draws, batched_draws]", 4 * 3 + 4 * 3 + 2),
        ("env=new_draws", 4 * 3),
        ("env=old_draws", 4 * 3),
    ],
)
def test_the_run_s_seed_decides_every_draw_of_every_wrapper(build, flag, count):
    for name, wrapper in {"new": NewDraws, "old": OldDraws, "batched": BatchedDraws}.items():
        register_wrapper(f"{name}_draws", wrapper)
    register_env("new_draws", lambda config: NewDraws(ProcgenEnv(config)))
    register_env("old_draws", lambda config: OldDraws(ProcgenEnvWrapper(config)))

    def draws(seed):
        (env := build(flag, f"config.seed={seed}").envs.env).reset()
        return [draw for layer in layers_of(env) for draw in vars(layer).get("draws", ())]

    first = draws(1)
    assert first == draws(1) and len({*first, *draws(2)}) == 2 * count


@pytest.mark.parametrize(
    ("wrapper", "attribute"),
    [
        ("gymnasium.wrappers.NormalizeObservation", "obs_rms"),
        ("gymnasium.wrappers.NormalizeReward", "return_rms"),
        ("gym.wrappers.NormalizeReward", "return_rms"),
    ],
)
def test_a_library_s_normaliser_is_restored(train, build, wrapper, attribute):
    def statistics(run):
        found = (vars(layer).get(attribute) for layer in layers_of(run.envs.env))
        return [vars(each) for each in found if each]

    trained = statistics(train(f"config.wrappers=[{wrapper}]", "stop.timesteps_total=64"))
    assert len(trained) == 4 and all(each["count"] > 16 for each in trained)
    np.testing.assert_equal(statistics(build("stop.timesteps_total=128", resume=True)), trained)


class SavesOnly(BatchedWrapper):
    def state_dict(self):
        return {}


class Reseeds(gymnasium.Wrapper):
    def reset(self, *, seed=None, options=None):
        return self.env.reset(seed=7)


def test_a_wrapper_that_tries_to_choose_the_levels_by_seed_is_refused(train):
    register_wrapper("reseeds", Reseeds)
    with pytest.raises(Failure, match="cannot choose the levels"):
        train(
            "config.wrappers=[reseeds]",
            "config.env_config.env_name=bossfight",
            "stop.timesteps_total=2048",
        )


def test_a_wrapper_that_saves_but_cannot_load_is_refused_before_training(build):
    register_wrapper("saves_only", SavesOnly)
    with pytest.raises(InputError, match="no load_state_dict"):
        build("config.wrappers=[saves_only]")


class Reopens(gym.Wrapper):
    def reset(self):
        self.env = ProcgenEnvWrapper(self.env.config)
        return self.env.reset()


class NeverSteps(BatchedWrapper):
    def step(self, actions):
        return self.env.reset(), np.zeros(self.num_envs), np.zeros(self.num_envs, bool)


def test_steps_that_would_not_be_counted_end_the_run(train):
    register_env("reopens", lambda config: Reopens(ProcgenEnvWrapper(config)))
    with pytest.raises(RuleBroken, match="opened after the env creator returned"):
        train("env=reopens")
    register_env("never_steps", lambda config: NeverSteps(BatchedProcgen(config)))
    with pytest.raises(Failure, match="took no step of the game"):
        train("env=never_steps")
