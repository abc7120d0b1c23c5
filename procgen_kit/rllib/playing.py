"""Load checkpoints' policies, and play them. No Ray process is started."""

import math
import time
from collections.abc import Callable, Sequence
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
from procgen_kit.rllib.config import playing_policy
from procgen_kit.runs.checkpoints import Checkpoint
from procgen_kit.runs.rollouts import Rollout
from procgen_kit.sampling.building import EnvPlan, build_env, load_wrapper_states
from procgen_kit.sampling.ensemble import Ensemble
from procgen_kit.sampling.episodes import MOST_ENVS, play
from procgen_kit.sampling.sampler import Act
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
    on_progress: Callable[[int], None] = lambda episodes_done: None


def _to_play(checkpoint: Checkpoint, overrides: list[str]) -> Document:
    """The checkpoint's experiment: on all levels, unless `overrides` say otherwise."""
    trained = Document(checkpoint.experiment, str(checkpoint.path))
    return as_judged(with_overrides(trained, _ALL_LEVELS + overrides))[0]


def roll_out(
    checkpoints: Sequence[Checkpoint], overrides: list[str], catalogue: Catalogue, how: Play
) -> Rollout:
    """Several checkpoints play as one ensemble, in the first one's env."""
    members = [(c, check(c.name, _to_play(c, overrides), catalogue)) for c in checkpoints]
    checkpoint, experiment = members[0]
    for other, own in members[1:]:
        if _view(own, catalogue) != _view(experiment, catalogue):
            raise InputError(
                f"{other.path}: it was trained on another game, env or wrappers than "
                f"{checkpoint.path}, so they cannot play together. Leave it out."
            )
    trained = Document(checkpoint.experiment, str(checkpoint.path))
    if not (episodes := _episodes(members, catalogue, how)):
        raise InputError(f"--steps {how.step_limit}: no episode ended in so few. Raise it.")
    return Rollout(
        experiment=checkpoint.name,
        checkpoint=str(checkpoint.path.resolve()),
        ensemble=tuple(str(each.path.resolve()) for each in checkpoints[1:]),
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


def _view(experiment: Experiment, catalogue: Catalogue) -> object:
    """What decides the meaning of a network's inputs and actions."""
    wrappers = EnvPlan.of(experiment, catalogue).wrappers_in(rollout=True)
    return experiment.env, experiment.config.env_config, [(w.func, w.keywords) for w in wrappers]


def _episodes(
    members: list[tuple[Checkpoint, Experiment]], catalogue: Catalogue, how: Play
) -> list[Episode]:
    _, experiment = members[0]
    cpus, gpus = resources(experiment.config, *local_hardware())
    prepare_process(cpus, steady_shapes=False)
    seed_all(seeds(how.seed, Stream.LEARNING))
    seed, limit = seeds(how.seed, Stream.ROLLOUT), how.step_limit or math.inf
    envs = min(how.episodes, MOST_ENVS)
    with closing(game_source(seed, limit, envs, cpus)) as source:
        if how.video_folder:
            source.on_step = Camera(how.video_folder, experiment.config.env_config.env_name)
        plan = EnvPlan.of(experiment, catalogue)
        env = build_env(plan, experiment.config.env_config, source, envs, rollout=True)
        acts: list[Act] = []
        for checkpoint, own in members:
            state, policy = checkpoint.state(), playing_policy(own, catalogue, env, gpus)
            if not acts:
                load_wrapper_states(env, state["wrappers"])
            policy.load_state_dict(state["policy"])
            acts.append(policy.act)
        return play(
            env,
            source,
            Ensemble(acts) if len(acts) > 1 else acts[0],
            how.episodes,
            seed=seed,
            temperature=how.temperature,
            on_progress=how.on_progress,
        )
