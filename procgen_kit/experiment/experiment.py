"""The typed experiment, and the check that makes one from a document."""

import difflib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

from pydantic import (
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    create_model,
    field_validator,
)

from evaluator.documents.document import Document
from evaluator.documents.errors import InputError, suggestion
from evaluator.documents.settings import Settings
from evaluator.games.settings import GameSettings
from procgen_kit.experiment import listed
from procgen_kit.experiment.framework import check_framework, with_framework
from procgen_kit.experiment.legacy import Translation
from procgen_kit.experiment.options import declared_options
from procgen_kit.experiment.settings import AlgorithmSettings, AnyCase, EnvConfig, ModelConfig
from procgen_kit.experiment.space import is_sweep
from procgen_kit.plugins.catalogue import PluginRegistry
from procgen_kit.plugins.scan import PluginKind


class Stop(Settings):
    """Training ends at whichever of these comes first."""

    timesteps_total: PositiveInt | None = 8_000_000
    time_total_s: PositiveFloat | None = None
    training_iteration: PositiveInt | None = None
    episode_reward_mean: float | None = None


class RolloutSettings(Settings):
    """How the run is played, by the judge too."""

    checkpoint: Annotated[Literal["last", "best"], AnyCase] = "last"
    ensemble: PositiveInt = 1
    temperature: NonNegativeFloat = 1.0


class WandbSettings(Settings):
    """Weights & Biases. Its key is never here, but in WANDB_API_KEY or from `wandb login`."""

    project: str
    entity: str | None = None
    video_interval: PositiveInt | None = 50


class TopLevelSettings(Settings):
    """What can be checked without importing a plugin."""

    run: str
    env: str = "procgen_env_wrapper"
    stop: Stop = Stop()
    checkpoint_freq: NonNegativeInt = 1
    checkpoint_at_end: bool = True
    keep_checkpoints_num: PositiveInt | None = 5
    rollout: RolloutSettings = RolloutSettings()
    wandb: WandbSettings | None = None
    config: dict[str, Any]

    @field_validator("checkpoint_at_end")
    @classmethod
    def _always_saves(cls, wanted: bool) -> bool:
        if not wanted:
            raise ValueError(
                "checkpoint_at_end cannot be false: every run ends with one. Remove it."
            )
        return wanted


@dataclass(frozen=True)
class Experiment:
    name: str
    run: str
    env: str
    stop: Stop
    checkpoint_freq: int
    keep_checkpoints_num: int | None
    rollout: RolloutSettings
    wandb: WandbSettings | None
    config: AlgorithmSettings
    notes: tuple[str, ...] = field(default=(), compare=False)
    """What is allowed, but may not be what was meant."""

    def __str__(self) -> str:
        game, model = self.config.env_config, self.config.model.custom_model
        return (
            f"{self.name}: {self.run} with {model} on {game.env_name} "
            f"({game.distribution_mode}, {game.levels})"
        )

    def resolved(self) -> dict[str, Any]:
        """Every setting, defaults included, as plain data in the file's own shape."""
        return {
            "run": self.run,
            "env": self.env,
            "stop": self.stop.model_dump(mode="json"),
            "checkpoint_freq": self.checkpoint_freq,
            "keep_checkpoints_num": self.keep_checkpoints_num,
            "rollout": self.rollout.model_dump(mode="json"),
            "wandb": self.wandb and self.wandb.model_dump(mode="json"),
            "config": self.config.model_dump(mode="json"),
        }


def check_experiment(name: str, document: Document, registry: PluginRegistry) -> Experiment:
    """The experiment in `document`, with its plugins loaded, or an `InputError`."""
    if is_sweep(document):
        raise InputError(
            f"{document.origin}: this is a sweep, and one experiment is needed here. "
            "Run it with ./run.sh sweep, and then use the best.yaml that it writes."
        )
    translation = Translation(document)
    document = translation.document
    outline = document.read_as(TopLevelSettings)
    document.section("config", "env_config").read_as(EnvConfig)  # Quick, so before the imports.
    document = _with_plugins_resolved(with_framework(document, registry), outline, registry)
    outline = document.read_as(TopLevelSettings)

    algorithm = registry.load(PluginKind.ALGORITHM, outline.run)
    if not hasattr(algorithm, "Settings"):
        raise InputError(
            f"{document.where('run')}: {outline.run!r} cannot keep to the kit's limits. "
            "Make it a subclass of procgen_kit.rllib.batched.BatchedAlgorithm."
        )
    model = registry.load(
        PluginKind.MODEL, document.section("config", "model", "custom_model").data
    )
    options, translation.document = declared_options(model), document
    translation.translate_config(
        algorithm.Settings.key_names(), options.key_names() if options else None
    )
    document = translation.document
    check_framework(document, model, algorithm)
    section = document.section("config")
    section = _with_declared_options(
        section, section.read_as(algorithm.Settings), outline.env, registry
    )
    config: AlgorithmSettings = section.read_as(algorithm.Settings)
    limit, envs = outline.stop.timesteps_total, config.num_envs
    if limit and limit < envs:
        raise InputError(
            f"{document.where('stop', 'timesteps_total')}: timesteps_total is {limit}, "
            f"but {envs} games step together. Raise it to {envs} or more."
        )
    experiment = Experiment(
        name,
        outline.run,
        outline.env,
        outline.stop,
        outline.checkpoint_freq,
        outline.keep_checkpoints_num,
        outline.rollout,
        outline.wandb,
        config,
    )
    notes = [*translation.notice(), *_likely_typos(section, config.env_config)]
    notes += _overruled_by_schedules(section, config)
    return replace(experiment, notes=(*notes, *algorithm.notes(experiment, registry)))


def _likely_typos(config: Document, env_config: EnvConfig) -> Iterator[str]:
    """A user's env may take any key, but `num_level: 200` would silently train on all levels."""
    for key in env_config.own_options:
        for meant in difflib.get_close_matches(key, GameSettings.model_fields, n=1, cutoff=0.9):
            place = config.where("env_config", key)
            yield f"{place}: {key!r} goes to your env, not to the game. Did you mean {meant!r}?"


def _overruled_by_schedules(config: Document, settings: AlgorithmSettings) -> Iterator[str]:
    for key in settings.key_names():
        if config.section(key).data is not None and config.section(f"{key}_schedule").data:
            yield f"{config.where(key)}: {key} has no effect beside {key}_schedule. Remove one."


def _with_plugins_resolved(
    document: Document, outline: TopLevelSettings, registry: PluginRegistry
) -> Document:
    """`document` with each plugin's name as the plugin spells it. Names every missing one."""
    model = document.section("config", "model").read_as(ModelConfig).custom_model
    wanted = [
        (PluginKind.ALGORITHM, ("run",), outline.run),
        (PluginKind.ENV, ("env",), outline.env),
        (PluginKind.MODEL, ("config", "model", "custom_model"), model),
        (
            PluginKind.CALLBACKS,
            ("config", "callbacks"),
            document.section("config", "callbacks").data,
        ),
    ]
    problems = []
    for kind, keys, name in wanted:
        if name is None:
            continue
        try:
            document = document.replacing(keys, registry.resolve(kind, str(name)))
        except InputError as problem:
            problems.append(f"{document.where(*keys)}: {problem}")
    if problems:
        raise InputError("\n".join(problems))
    return document


def _with_declared_options(
    config: Document, settings: AlgorithmSettings, env: str, registry: PluginRegistry
) -> Document:
    """`config` with the options of each plugin that declares them checked and filled in."""
    model = registry.load(PluginKind.MODEL, settings.model.custom_model)
    keys = ("model", "custom_model_config")
    if options := declared_options(model):
        filled_in = config.section(*keys).read_as(options).model_dump(mode="json")
        config = config.replacing(keys, filled_in)
    elif hasattr(model, "option_names") and (names := model.option_names()) is not None:
        for key in set(settings.model.custom_model_config) - set(names):
            problem = f"the model's build() has no option {key!r}. {suggestion(key, names)}"
            raise InputError(f"{config.where(*keys, key)}: {problem}")
    if options := declared_options(registry.load(PluginKind.ENV, env)):
        section, env_config = config.section("env_config"), settings.env_config
        given = replace(section, data=env_config.game.model_dump() | env_config.own_options)
        # With the game's keys among the valid ones, `num_level` is offered `num_levels`.
        checked = given.read_as(create_model("EnvOptions", __base__=(options, GameSettings)))
        config = config.replacing(["env_config"], checked.model_dump(mode="json"))
    for key, about in type(settings).model_fields.items():
        for kind in (each for each in about.metadata if isinstance(each, PluginKind)):
            entries = listed.check_listed(
                getattr(settings, key), kind, config.section(key), registry
            )
            config = config.replacing([key], entries)
    return config
