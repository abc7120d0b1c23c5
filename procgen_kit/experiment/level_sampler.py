"""Check that an experiment's level sampler fits its other settings."""

import inspect

from evaluator.documents.document import Document
from evaluator.documents.errors import InputError
from procgen_kit.experiment.settings import AlgorithmSettings
from procgen_kit.plugins.catalogue import PluginRegistry
from procgen_kit.plugins.scan import PluginKind


def check_level_sampler(
    config: Document, settings: AlgorithmSettings, registry: PluginRegistry
) -> None:
    if not (entry := settings.level_sampler):
        return
    where, game = config.where("level_sampler"), settings.env_config
    sampler = registry.load(PluginKind.LEVEL_SAMPLER, entry.name)
    if not (isinstance(sampler, type) and hasattr(sampler, "max_levels")):
        raise InputError(
            f"{where}: {entry.name!r} should be a subclass of "
            "procgen_kit.sampling.levels.LevelSampler."
        )
    if inspect.isabstract(sampler):
        raise InputError(
            f"{where}: {entry.name!r} has no choose() method. Add one to {sampler.__name__}."
        )
    if sampler.max_levels and len(game.level_range) > sampler.max_levels:
        raise InputError(
            f"{where}: {entry.name} needs a set of at most {sampler.max_levels:,} levels, but this "
            f"experiment trains on {game.levels}. Set env_config.num_levels, for example to 200."
        )
    obstacles = {
        "num_env_runners": (settings.num_env_runners, "runs in the learner's process"),
        "use_generated_assets": (game.use_generated_assets, "needs the engine's saved states"),
        "use_sequential_levels": (game.use_sequential_levels, "needs one level in each episode"),
        "the exploration mode": (game.distribution_mode == "exploration", "needs several levels"),
    }
    for name, (is_set, why) in obstacles.items():
        if is_set:
            raise InputError(
                f"{where}: a level_sampler {why}, so it cannot be used with {name}. "
                "Remove one of them."
            )
