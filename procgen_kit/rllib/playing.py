"""Load a checkpoint's policy, and play it. No Ray process is started."""

import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from evaluator.games.engine import LocalSource
from evaluator.games.interface import Episode, Games, Step
from procgen_kit.experiment.experiment import Experiment
from procgen_kit.learning.hardware import local_hardware, prepare_process, resources
from procgen_kit.learning.randomness import Stream, seed_all, seeds
from procgen_kit.plugins.catalogue import Catalogue
from procgen_kit.plugins.scan import Kind
from procgen_kit.rllib.config import rllib_config
from procgen_kit.runs.checkpoints import Checkpoint
from procgen_kit.sampling.batched import BatchedEnv
from procgen_kit.sampling.building import build_env, load_wrapper_states
from procgen_kit.sampling.episodes import MOST_ENVS, play


@dataclass(frozen=True)
class Play:
    episodes: int
    seed: int
    temperature: float = 1.0
    step_limit: int | None = None
    camera: Callable[[Games, Step], None] | None = None
    on_step: Callable[[int], None] = lambda episodes_done: None


def play_checkpoint(
    checkpoint: Checkpoint, experiment: Experiment, catalogue: Catalogue, how: Play
) -> list[Episode]:
    cpus, gpus = resources(experiment.config, *local_hardware())
    prepare_process(cpus, steady_shapes=False)
    seed_all(seeds(how.seed, Stream.LEARNING))
    seed, limit = seeds(how.seed, Stream.ROLLOUT), how.step_limit or math.inf
    with closing(LocalSource(seed, limit, threads=cpus - 1 if gpus else 0)) as source:
        source.on_step = how.camera
        creator, envs = catalogue.load(Kind.ENV, experiment.env), min(how.episodes, MOST_ENVS)
        env = build_env(creator, experiment.config.env_config, source, envs, rollout=True)
        state = checkpoint.state()
        load_wrapper_states(env, state["wrappers"])
        policy = _policy(experiment, catalogue, env, gpus)
        policy.load_state_dict(state["policy"])
        return play(
            env,
            source,
            policy.act,
            how.episodes,
            seed=seed,
            temperature=how.temperature,
            on_step=how.on_step,
        )


def _policy(experiment: Experiment, catalogue: Catalogue, env: BatchedEnv, gpus: float) -> Any:
    algorithm = catalogue.load(Kind.ALGORITHM, experiment.run)
    config = rllib_config(algorithm, experiment, catalogue, env, gpus)
    policy_class = algorithm.playing_policy_class(config)
    return policy_class(env.observation_space, env.action_space, config.to_dict())
