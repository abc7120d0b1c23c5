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
from procgen_kit.experiment.experiment import Experiment, check_experiment
from procgen_kit.experiment.file import with_overrides
from procgen_kit.experiment.judged import apply_judge_rules
from procgen_kit.experiment.settings import EnvConfig
from procgen_kit.learning.execution.gpu_check import choose_gpu_share
from procgen_kit.learning.execution.hardware import allowed_cpus, choose_threads, prepare_process
from procgen_kit.learning.seeds import Stream, seed_all, seed_sequence, wrapper_seeds
from procgen_kit.plugins.catalogue import PluginRegistry
from procgen_kit.rllib.config import build_policy
from procgen_kit.runs.checkpoints import Checkpoint, passes_each_model_option, schedule_time
from procgen_kit.runs.rollouts import Rollout
from procgen_kit.sampling.episodes import MAX_ROLLOUT_ENVS, Ensemble, VideoRecorder, play_episodes
from procgen_kit.sampling.games import engine_sha256, game_source
from procgen_kit.sampling.make_env import EnvFactory, make_env
from procgen_kit.sampling.sampler import Act
from procgen_kit.sampling.wrapper_state import load_wrapper_states

_ALL_LEVELS = [
    "config.env_config.num_levels=0",
    "config.env_config.start_level=0",
    "config.env_config.use_sequential_levels=false",
]


@dataclass(frozen=True)
class RolloutOptions:
    episodes: int
    seed: int
    temperature: float = 1.0
    step_limit: int | None = None
    video_folder: Path | None = None
    on_progress: Callable[[int], None] = lambda episodes_done: None
    repeat_penalty: float = 0.0


def _experiment_of(saved: Checkpoint, overrides: list[str], registry: PluginRegistry) -> Experiment:
    """The checkpoint's experiment, on all levels unless `overrides` say otherwise."""
    document = with_overrides(Document(saved.experiment, str(saved.path)), _ALL_LEVELS + overrides)
    return check_experiment(saved.name, apply_judge_rules(document)[0], registry)


def run_rollout(
    checkpoints: Sequence[Checkpoint],
    overrides: list[str],
    registry: PluginRegistry,
    options: RolloutOptions,
) -> Rollout:
    """Play one checkpoint, or several as an ensemble in the first checkpoint's env."""
    members = [(each, _experiment_of(each, overrides, registry)) for each in checkpoints]
    checkpoint, experiment = members[0]
    for other, own in members[1:]:
        if _env_signature(own, registry) != _env_signature(experiment, registry):
            raise InputError(
                f"{other.path}: was trained with another game, env or wrappers than "
                f"{checkpoint.path}, so they cannot form an ensemble. Leave it out."
            )
    trained = Document(checkpoint.experiment, str(checkpoint.path))
    if not (episodes := _play(members, registry, options)):
        raise InputError(
            f"--steps {options.step_limit}: no episode ended in so few steps. Raise it."
        )
    return Rollout(
        experiment=checkpoint.name,
        checkpoint=str(checkpoint.path.resolve()),
        ensemble=tuple(str(each.path.resolve()) for each in checkpoints[1:]),
        trained_steps=checkpoint.steps,
        trained_on=trained.section("config", "env_config").read_as(EnvConfig).game,
        game=experiment.config.env_config.game,
        temperature=options.temperature,
        repeat_penalty=options.repeat_penalty,
        seed=options.seed,
        episodes_wanted=options.episodes,
        returns=tuple(episode.raw_return for episode in episodes),
        lengths=tuple(episode.steps for episode in episodes),
        finished=time.time(),
        kit_version=__version__,
        engine_sha256=engine_sha256(),
    )


def _env_signature(experiment: Experiment, registry: PluginRegistry) -> object:
    """The settings that determine what a network's observations and actions mean."""
    wrappers = EnvFactory.of(experiment, registry).wrappers_in(rollout=True)
    return experiment.env, experiment.config.env_config, [(w.func, w.keywords) for w in wrappers]


def _play(
    members: list[tuple[Checkpoint, Experiment]], registry: PluginRegistry, options: RolloutOptions
) -> list[Episode]:
    _, experiment = members[0]
    env_config = experiment.config.env_config
    threads = choose_threads(experiment.config, allowed_cpus())
    prepare_process(threads.network, steady_shapes=False)
    seed_all(seed_sequence(options.seed, Stream.LEARNING))
    seed = seed_sequence(options.seed, Stream.ROLLOUT)
    envs = min(options.episodes, MAX_ROLLOUT_ENVS)
    step_limit = options.step_limit or math.inf
    with closing(game_source(seed, step_limit, envs, threads.engine)) as source:
        if options.video_folder:
            source.on_step = VideoRecorder(options.video_folder, env_config.env_name)
        factory = EnvFactory.of(experiment, registry)
        env = make_env(factory, env_config, source, envs, rollout=True, seeds=wrapper_seeds(seed))
        acts: list[Act] = []
        for checkpoint, own in members:
            state, gpus = checkpoint.state(), choose_gpu_share(own.config)
            policy = build_policy(own, registry, env, gpus, passes_each_model_option(state))
            policy.now, policy.exploring = schedule_time(state, own.config), False
            if not acts:
                load_wrapper_states(env, state["wrappers"])
            policy.load_state_dict(state["policy"])
            acts.append(policy.act)
        act = Ensemble(acts) if len(acts) > 1 else acts[0]
        return play_episodes(
            env,
            source,
            act,
            options.episodes,
            seed=seed,
            temperature=options.temperature,
            repeat_penalty=options.repeat_penalty,
            on_progress=options.on_progress,
        )
