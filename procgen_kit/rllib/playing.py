"""Load a checkpoint's policy, and play it. No Ray process is started."""

import math
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from evaluator import __version__
from evaluator.documents.document import Document
from evaluator.documents.errors import InputError
from evaluator.games.interface import Episode
from procgen_kit.experiment.experiment import Experiment, check
from procgen_kit.experiment.file import with_overrides
from procgen_kit.experiment.judged import as_judged
from procgen_kit.experiment.settings import EnvConfig
from procgen_kit.learning.hardware import local_hardware, prepare_process, resources
from procgen_kit.learning.randomness import Stream, seed_all, seeds
from procgen_kit.plugins.catalogue import Catalogue
from procgen_kit.plugins.scan import Kind
from procgen_kit.rllib.config import playing_policy
from procgen_kit.runs.checkpoints import Checkpoint
from procgen_kit.runs.rollouts import Rollout
from procgen_kit.sampling.building import build_env, load_wrapper_states
from procgen_kit.sampling.episodes import MOST_ENVS, play
from procgen_kit.sampling.sources import engine_sha256, game_source
from procgen_kit.sampling.videos import Camera

_ALL_LEVELS = [
    "config.env_config.num_levels=0",
    "config.env_config.start_level=0",
    "config.env_config.use_sequential_levels=false",
]


@dataclass(frozen=True)
class Play:
    episodes: int
    seed: int
    temperature: float = 1.0
    step_limit: int | None = None
    video_folder: Path | None = None
    on_step: Callable[[int], None] = lambda episodes_done: None


def roll_out(
    checkpoint: Checkpoint, overrides: list[str], catalogue: Catalogue, how: Play
) -> Rollout:
    """On all levels, unless `overrides` say otherwise."""
    trained = Document(checkpoint.experiment, str(checkpoint.path))
    document, _ = as_judged(with_overrides(trained, _ALL_LEVELS + overrides))
    experiment = check(checkpoint.name, document, catalogue)
    if not (episodes := _episodes(checkpoint, experiment, catalogue, how)):
        raise InputError(f"--steps {how.step_limit}: no episode ended in so few. Raise it.")
    return Rollout(
        experiment=checkpoint.name,
        checkpoint=str(checkpoint.path.resolve()),
        trained_steps=checkpoint.steps,
        trained_on=trained.section("config", "env_config").read_as(EnvConfig).game,
        game=experiment.config.env_config.game,
        temperature=how.temperature,
        seed=how.seed,
        episodes_wanted=how.episodes,
        returns=tuple(episode.raw_return for episode in episodes),
        lengths=tuple(episode.steps for episode in episodes),
        finished=time.time(),
        kit_version=__version__,
        engine_sha256=engine_sha256(),
    )


def _episodes(
    checkpoint: Checkpoint, experiment: Experiment, catalogue: Catalogue, how: Play
) -> list[Episode]:
    cpus, gpus = resources(experiment.config, *local_hardware())
    prepare_process(cpus, steady_shapes=False)
    seed_all(seeds(how.seed, Stream.LEARNING))
    seed, limit = seeds(how.seed, Stream.ROLLOUT), how.step_limit or math.inf
    envs = min(how.episodes, MOST_ENVS)
    with closing(game_source(seed, limit, envs, cpus)) as source:
        if how.video_folder:
            source.on_step = Camera(how.video_folder, experiment.config.env_config.env_name)
        creator = catalogue.load(Kind.ENV, experiment.env)
        env = build_env(creator, experiment.config.env_config, source, envs, rollout=True)
        state = checkpoint.state()
        load_wrapper_states(env, state["wrappers"])
        policy = playing_policy(experiment, catalogue, env, gpus)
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
