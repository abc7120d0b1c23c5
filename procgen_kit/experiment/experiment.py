"""The typed `Experiment`, and `check_experiment`, which builds one from a parsed YAML document."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from evaluator.documents.document import Document
from evaluator.documents.errors import InputError, suggestion
from evaluator.documents.settings import Settings
from evaluator.games.settings import GameSettings
from procgen_kit.experiment import listed
from procgen_kit.experiment.framework import check_framework, check_model_class, with_framework
from procgen_kit.experiment.legacy import Translation
from procgen_kit.experiment.level_sampler import check_level_sampler
from procgen_kit.experiment.notes import schedule_ends, setting_mistakes, setting_notes
from procgen_kit.experiment.options import declared_options
from procgen_kit.experiment.settings import AlgorithmSettings, AnyCase, EnvConfig, ModelConfig
from procgen_kit.experiment.space import is_sweep
from procgen_kit.plugins.catalogue import PluginRegistry
from procgen_kit.plugins.scan import PluginKind


class Stop(Settings):
    """Stopping conditions. Training ends as soon as any one of them is met."""

    timesteps_total: PositiveInt | None = 8_000_000
    time_total_s: PositiveFloat | None = None
    training_iteration: PositiveInt | None = None
    episode_reward_mean: float | None = None


class RolloutSettings(Settings):
    """How a rollout chooses checkpoints and samples actions, with or without the judge."""

    checkpoint: Annotated[Literal["last", "best"], AnyCase] = "last"
    ensemble: PositiveInt = 1
    temperature: NonNegativeFloat = 1.0
    repeat_penalty: NonNegativeFloat = 0.0


class WandbSettings(Settings):
    """Weights & Biases logging. The API key comes only from WANDB_API_KEY or `wandb login`."""

    project: str
    entity: str | None = None
    video_interval: PositiveInt | None = 50


class RunSettings(Settings):
    """An experiment's keys other than `config`. They can be validated without any plugin."""

    run: str
    env: str = "procgen_env_wrapper"
    stop: Stop = Stop()
    checkpoint_freq: NonNegativeInt = 1
    keep_checkpoints_num: PositiveInt | None = 5
    rollout: RolloutSettings = RolloutSettings()
    wandb: WandbSettings | None = None


class TopLevelSettings(RunSettings):
    """An experiment's top-level keys, as a file has them."""

    checkpoint_at_end: bool = True
    config: dict[str, Any]

    @pydantic.field_validator("checkpoint_at_end")
    @classmethod
    def _require_final_checkpoint(cls, enabled: bool) -> bool:
        if not enabled:
            raise ValueError("checkpoint_at_end cannot be false: every run saves one. Remove it.")
        return enabled


class Experiment(RunSettings):
    name: str
    config: AlgorithmSettings
    notes: tuple[str, ...] = ()
    """Warnings about settings that are valid, but may not be what the user intended."""

    def with_config(self, changes: Mapping[str, Any], **own_changes: Any) -> Self:
        """Return a copy with some keys of `config` changed, and some others. Nothing is checked."""
        config = self.config.model_copy(update=changes)
        return self.model_copy(update=own_changes | {"config": config})

    def __str__(self) -> str:
        game, model = self.config.env_config, self.config.model.custom_model
        return (
            f"{self.name}: {self.run} with {model} on {game.games_label} "
            f"({game.distribution_mode}, {game.levels})"
        )

    def resolved(self) -> dict[str, Any]:
        """Return every setting, including defaults, as plain data structured like the YAML file."""
        top_level = self.model_dump(mode="json", include=set(RunSettings.model_fields))
        return top_level | {"config": self.config.model_dump(mode="json", warnings=False)}


def check_experiment(
    name: str, document: Document, registry: PluginRegistry, stored: bool = False
) -> Experiment:
    """Validate `document` and import the plugins that it names. Raises `InputError` if invalid.

    If a run has been `stored` with these settings, a likely mistake in them is only a note.
    """
    if is_sweep(document):
        raise InputError(
            f"{document.origin}: this is a sweep, but this command needs a single experiment. "
            "Run it with ./run.sh sweep, and then use the best.yaml that it writes."
        )
    translation = Translation(document)
    document = translation.document
    top_level = document.read_as(TopLevelSettings)
    document.section("config", "env_config").read_as(EnvConfig)  # Fail before the slow imports.
    document = _with_plugins_resolved(with_framework(document, registry), top_level, registry)
    top_level = document.read_as(TopLevelSettings)

    algorithm = registry.load(PluginKind.ALGORITHM, top_level.run)
    if not hasattr(algorithm, "Settings"):
        raise InputError(
            f"{document.where('run')}: {top_level.run!r} cannot enforce the kit's limits. "
            "Make it a subclass of procgen_kit.rllib.batched.BatchedAlgorithm."
        )
    model_name = document.section("config", "model", "custom_model").data
    model = registry.load(PluginKind.MODEL, model_name)
    options = declared_options(model)
    option_keys = options.key_names() if options else None
    translation.document = document
    translation.translate_config(algorithm.Settings.key_names(), option_keys)
    document = translation.document
    check_framework(document, model, algorithm)
    check_model_class(document, model)
    section = document.section("config")
    settings = section.read_as(algorithm.Settings)
    section = _with_declared_options(section, settings, top_level.env, registry)
    config: AlgorithmSettings = section.read_as(algorithm.Settings)
    limit, envs = top_level.stop.timesteps_total, config.num_envs
    if limit and limit < envs:
        raise InputError(
            f"{document.where('stop', 'timesteps_total')}: timesteps_total is {limit}, "
            f"but a single step of all the envs counts as {envs}. Raise it to {envs} or more."
        )
    _check_schedule_unit(document, config, top_level.stop)
    _check_envs_for_each_game(section, config)
    check_level_sampler(section, config, registry)
    declares = bool(declared_options(registry.load(PluginKind.ENV, top_level.env)))
    if (mistakes := list(setting_mistakes(section, config, model, declares))) and not stored:
        raise InputError("\n".join(mistakes))
    shared = {key: getattr(top_level, key) for key in RunSettings.model_fields}
    experiment = Experiment.model_construct(name=name, config=config, **shared)
    limits = {"steps": limit, "seconds": top_level.stop.time_total_s, "budget": 1}
    notes = [*translation.notice(), *setting_notes(section, config, limits[config.schedule_by])]
    notes += [*mistakes, *algorithm.notes(experiment, registry)]
    return experiment.model_copy(update={"notes": tuple(notes)})


def _check_schedule_unit(document: Document, settings: AlgorithmSettings, stop: Stop) -> None:
    if settings.schedule_by != "budget":
        return
    if not (stop.timesteps_total or stop.time_total_s or stop.training_iteration):
        raise InputError(
            f"{document.where('config', 'schedule_by')}: schedule_by is budget, but the run has no "
            "limit. Set stop.timesteps_total or stop.time_total_s, or use `schedule_by: steps`."
        )
    for key, end in schedule_ends(settings):
        if end > 1:
            raise InputError(
                f"{document.where('config', key)}: {key} has the time {end:,.12g}, but "
                "under `schedule_by: budget` a time is a fraction of the run. Use times from 0 to "
                "1, or set `schedule_by: steps`."
            )


def _with_plugins_resolved(
    document: Document, top_level: TopLevelSettings, registry: PluginRegistry
) -> Document:
    """Return `document` with plugin names spelt as registered. Report all missing plugins."""
    model = document.section("config", "model").read_as(ModelConfig).custom_model
    callbacks = document.section("config", "callbacks").data
    references = [
        (PluginKind.ALGORITHM, ("run",), top_level.run),
        (PluginKind.ENV, ("env",), top_level.env),
        (PluginKind.MODEL, ("config", "model", "custom_model"), model),
        (PluginKind.CALLBACKS, ("config", "callbacks"), callbacks),
    ]
    problems = []
    for kind, keys, name in references:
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
    """Validate the options that plugins declare, and return `config` with their defaults added."""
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
        game = env_config.for_game(env_config.games[0]).game
        given = replace(section, data=game.model_dump() | env_config.own_options)
        # Include the game's keys, so that the error for `num_level` can suggest `num_levels`.
        schema = pydantic.create_model("EnvOptions", __base__=(options, GameSettings))
        checked = given.read_as(schema).model_dump(mode="json")
        config = config.replacing(["env_config"], checked | {"env_name": env_config.env_name})
    if sampler := settings.level_sampler:
        section = config.section("level_sampler", sampler.name)
        data = listed.check_entry(sampler, PluginKind.LEVEL_SAMPLER, section, registry)
        config = config.replacing(["level_sampler"], data)
    for key, field_info in type(settings).model_fields.items():
        for kind in (each for each in field_info.metadata if isinstance(each, PluginKind)):
            data = listed.check_listed(getattr(settings, key), kind, config.section(key), registry)
            config = config.replacing([key], data)
    return config


def _check_envs_for_each_game(config: Document, settings: AlgorithmSettings) -> None:
    games, envs = len(settings.env_config.games), settings.num_envs_per_env_runner
    needed = 2 * games if settings.overlap_sampling else games
    if games > 1 and envs < needed:
        raise InputError(
            f"{config.where('num_envs_per_env_runner')}: num_envs_per_env_runner is {envs}, which "
            f"is too few for {games} games. Raise it to {needed} or more."
        )
