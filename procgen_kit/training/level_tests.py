"""Test the policy during training, on levels that it has not seen."""

from typing import Any

from procgen_kit.experiment.settings import EnvConfig
from procgen_kit.learning.seeds import Stream, seed_sequence
from procgen_kit.runs.returns import summarise_episodes, training_returns_are_biased
from procgen_kit.sampling.episodes import play_test_episodes, unseen_levels
from procgen_kit.training.run import TrainingRun


def is_test_due(run: TrainingRun, steps_before: int) -> bool:
    """Tests come at the experiment's intervals, and after the last batch within its limits."""
    settings, counters = run.spec.experiment.config, run.counters
    batches, steps = settings.evaluation_interval, settings.evaluation_interval_steps
    iteration = counters.iteration + 1
    if batches and iteration % batches == 0:
        return True
    if steps and counters.steps // steps > steps_before // steps:
        return True
    out_of_steps = counters.steps - steps_before > run.envs.source.budget().steps
    is_last = out_of_steps or iteration == run.spec.experiment.stop.training_iteration
    return is_last and bool(batches or steps)


def run_tests(run: TrainingRun) -> dict[str, Any]:
    """Return the `evaluation` section of a row of metrics."""
    settings = run.spec.experiment.config
    run.policy.exploring = False
    try:
        metrics = _test_on(run, unseen_levels(settings.env_config))
        if training_returns_are_biased(dict(settings)):
            metrics["training_levels"] = _test_on(run, settings.env_config)
    finally:
        run.policy.exploring = True
    return metrics


def _test_on(run: TrainingRun, config: EnvConfig) -> dict[str, Any]:
    episodes = {
        game: play_test_episodes(
            run.envs.factory,
            config.for_game(game),
            run.envs.wrapper_states(),
            run.policy.act,
            run.spec.experiment.config.evaluation_duration,
            seed_sequence(run.spec.seed, Stream.TESTS, run.counters.steps),
            lambda done: run.heartbeat("testing", done),
        )
        for game in config.games
    }
    return summarise_episodes(episodes, config)
