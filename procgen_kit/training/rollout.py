"""Load checkpoints' policies, and play them. No Ray process is started."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evaluator import __version__
from evaluator.documents.document import Document
from evaluator.documents.errors import InputError
from evaluator.games.interface import Episode, Games, PlayedStep
from evaluator.limits.capacity import count_cpus
from procgen_kit.experiment.experiment import Experiment, check_experiment
from procgen_kit.experiment.file import with_overrides
from procgen_kit.experiment.judged import apply_judge_rules
from procgen_kit.experiment.settings import EnvConfig
from procgen_kit.learning.columns import Columns, select_rows
from procgen_kit.learning.execution.gpu_check import choose_gpu_share
from procgen_kit.learning.execution.hardware import choose_threads, prepare_process
from procgen_kit.learning.saliency import saliency
from procgen_kit.learning.seeds import Stream, seed_all, seed_sequence, wrapper_seeds
from procgen_kit.plugins.catalogue import PluginRegistry
from procgen_kit.rllib.config import build_policy
from procgen_kit.rllib.policy_attributes import restore_policy_attributes
from procgen_kit.runs.checkpoints import Checkpoint, passes_each_model_option, schedule_time
from procgen_kit.runs.rollouts import Rollout
from procgen_kit.sampling.batched import BatchedEnv
from procgen_kit.sampling.episodes import Ensemble, count_rollout_envs, play_episodes
from procgen_kit.sampling.games import engine_sha256, game_source
from procgen_kit.sampling.make_env import EnvFactory, make_env
from procgen_kit.sampling.recording import MAX_VIDEOS, DatasetRecorder, VideoRecorder
from procgen_kit.sampling.wrapper_state import load_wrapper_states, states_for_games

_ALL_LEVELS = [
    "config.level_sampler=null",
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
    saliency: bool = False
    dataset_folder: Path | None = None


def experiment_of(saved: Checkpoint, overrides: list[str], registry: PluginRegistry) -> Experiment:
    """The checkpoint's experiment, on all levels unless `overrides` say otherwise."""
    document = with_overrides(Document(saved.experiment, str(saved.path)), _ALL_LEVELS + overrides)
    if (sampler := document.section("config", "level_sampler")).data:
        raise InputError(f"{sampler.origin}: a level_sampler is used only in training.")
    return check_experiment(saved.name, apply_judge_rules(document)[0], registry, stored=True)


def run_rollouts(
    checkpoints: Sequence[Checkpoint],
    overrides: list[str],
    registry: PluginRegistry,
    options: RolloutOptions,
) -> Iterator[Rollout]:
    """Play one checkpoint, or several as an ensemble. Yield a result for each of their games."""
    members = [(each, experiment_of(each, overrides, registry)) for each in checkpoints]
    checkpoint, experiment = members[0]
    for other, own in members[1:]:
        if _env_signature(own, registry) != _env_signature(experiment, registry):
            raise InputError(
                f"{other.path}: was trained with another game, env or wrappers than "
                f"{checkpoint.path}, so they cannot form an ensemble. Leave it out."
            )
    config = experiment.config.env_config
    for game in config.games:
        yield _roll_out_game(members, config.for_game(game), registry, options)


def load_policy(
    experiment: Experiment, state: dict[str, Any], registry: PluginRegistry, env: BatchedEnv
) -> Any:
    """Build the policy of a checkpoint's `state`, ready to play in `env`."""
    gpus = choose_gpu_share(experiment.config)
    policy = build_policy(experiment, registry, env, gpus, passes_each_model_option(state))
    policy.now, policy.exploring = schedule_time(state, experiment.config), False
    policy.on_global_var_update({"timestep": state["tally"]["steps"]})
    policy.load_state_dict(state["policy"])
    restore_policy_attributes(policy, state.get("attributes", {}).get("policy", {}))
    return policy


def _env_signature(experiment: Experiment, registry: PluginRegistry) -> object:
    """The settings that determine what a network's observations and actions mean."""
    wrappers = EnvFactory.of(experiment, registry).wrappers_in(rollout=True)
    return experiment.env, experiment.config.env_config, [(w.func, w.keywords) for w in wrappers]


def _roll_out_game(
    members: list[tuple[Checkpoint, Experiment]],
    config: EnvConfig,
    registry: PluginRegistry,
    options: RolloutOptions,
) -> Rollout:
    (checkpoint, _), (game,) = members[0], config.games
    stored = Document(checkpoint.experiment, str(checkpoint.path))
    trained = stored.section("config", "env_config").read_as(EnvConfig)
    with ExitStack() as stack:
        dataset = None
        if options.dataset_folder:
            envs = count_rollout_envs(options.episodes)
            dataset = DatasetRecorder(options.dataset_folder / game, options.episodes, envs)
            stack.callback(dataset.close)
        episodes = _play(members, config, registry, options, dataset)
    if not episodes:
        raise InputError(
            f"--steps {options.step_limit}: no episode ended in so few steps. Raise it."
        )
    rollout = Rollout(
        experiment=checkpoint.name,
        checkpoint=str(checkpoint.path.resolve()),
        ensemble=tuple(str(each.path.resolve()) for each, _ in members[1:]),
        trained_steps=checkpoint.steps,
        trained_on=trained.for_game(game if game in trained.games else trained.games[0]).game,
        game=config.game,
        temperature=options.temperature,
        repeat_penalty=options.repeat_penalty,
        seed=options.seed,
        episodes_wanted=options.episodes,
        returns=tuple(episode.raw_return for episode in episodes),
        lengths=tuple(episode.steps for episode in episodes),
        level_seeds=tuple(e.level_seed for e in episodes if e.level_seed is not None),
        finished=time.time(),
        kit_version=__version__,
        engine_sha256=engine_sha256(),
    )
    if dataset:
        by_episode = {"returns", "lengths", "level_seeds"}
        dataset.write_index(rollout.model_dump(mode="json", exclude=by_episode))
    return rollout


def _play(
    members: list[tuple[Checkpoint, Experiment]],
    config: EnvConfig,
    registry: PluginRegistry,
    options: RolloutOptions,
    dataset: DatasetRecorder | None,
) -> list[Episode]:
    _, experiment = members[0]
    threads = choose_threads(experiment.config, count_cpus())
    prepare_process(threads.network, steady_shapes=False)
    seed_all(seed_sequence(options.seed, Stream.LEARNING))
    seed = seed_sequence(options.seed, Stream.ROLLOUT)
    envs = count_rollout_envs(options.episodes)
    step_limit = options.step_limit or math.inf
    videos = None
    if options.video_folder:
        videos = VideoRecorder(options.video_folder, min(envs, MAX_VIDEOS))
    recorders = [each for each in (videos, dataset) if each]

    def record(games: Games, step: PlayedStep) -> None:
        for recorder in recorders:
            recorder(games, step)

    def draw_saliency(inputs: Columns) -> None:
        if options.saliency and videos and (slots := videos.recording):
            maps = saliency(policies[0], select_rows(inputs, slots))
            videos.saliency = dict(zip(slots, maps, strict=True))

    with closing(game_source(seed, step_limit, envs, threads.engine)) as source:
        source.on_step = record if recorders else None
        factory = EnvFactory.of(experiment, registry)
        env = make_env(factory, config, source, envs, rollout=True, seeds=wrapper_seeds(seed))
        policies: list[Any] = []
        for checkpoint, own in members:
            state = checkpoint.state()
            if not policies:
                load_wrapper_states(
                    env, states_for_games(state["wrappers"], config.games), training=False
                )
            policies.append(load_policy(own, state, registry, env))
        acts = [policy.act for policy in policies]
        return play_episodes(
            env,
            source,
            Ensemble(acts) if len(acts) > 1 else acts[0],
            options.episodes,
            seed=seed,
            temperature=options.temperature,
            repeat_penalty=options.repeat_penalty,
            on_progress=options.on_progress,
            before_step=draw_saliency,
        )
