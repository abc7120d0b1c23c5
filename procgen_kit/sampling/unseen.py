"""The periodic test on levels that training never sees."""

from collections.abc import Callable
from contextlib import closing

import numpy as np

from evaluator.games.engine import LocalSource
from evaluator.games.interface import Episode
from evaluator.games.settings import LEVELS
from procgen_kit.experiment.settings import AlgorithmSettings, EnvConfig
from procgen_kit.sampling.building import EnvPlan, WrapperStates, build_env, load_wrapper_states
from procgen_kit.sampling.episodes import MOST_ENVS, play
from procgen_kit.sampling.sampler import Act


def unseen_levels(config: EnvConfig) -> EnvConfig:
    """The levels after training's, or before if those are more. All, if training is on all."""
    first, end = config.start_level, config.start_level + config.num_levels
    start, count = (end, LEVELS - end) if LEVELS - end >= first else (0, first)
    levels = {"start_level": start, "num_levels": count} if config.num_levels else {}
    return config.model_copy(update=levels | {"use_sequential_levels": False})


def play_unseen_levels(
    plan: EnvPlan,
    settings: AlgorithmSettings,
    wrapper_states: WrapperStates,
    act: Act,
    seed: np.random.SeedSequence,
    on_progress: Callable[[float], None],
) -> list[Episode]:
    """These games have a source of their own: nothing is learnt from them, and no step counts."""
    count = settings.evaluation_duration
    with closing(LocalSource(seed)) as source:
        config = unseen_levels(settings.env_config)
        env = build_env(plan, config, source, min(count, MOST_ENVS), rollout=True)
        load_wrapper_states(env, wrapper_states)
        return play(
            env, source, act, count, seed=seed, on_progress=lambda done: on_progress(done / count)
        )
