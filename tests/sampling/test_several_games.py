"""One agent on a list of games."""

import statistics

import pytest

from evaluator.documents.errors import InputError
from evaluator.rules.ranges import GAMES, score_range
from procgen_kit.runs.checkpoints import Checkpoint
from procgen_kit.runs.metrics import read_metrics
from procgen_kit.runs.rollouts import Rollout
from procgen_kit.sampling.several_games import game_of_each_env

GAME = "config.env_config.env_name"
TWO = f"{GAME}=[Leaper, bossfight]", "config.metrics_num_episodes_for_smoothing=2"


@pytest.mark.parametrize(
    "given, games",
    [("[maze]", ("maze",)), ("Maze, heist", ("maze", "heist")), ("ALL", GAMES)],
)
def test_a_list_of_games_is_read_as_people_write_it(experiment_from, given, games):
    config = experiment_from(f"{GAME}={given}", "config.num_envs_per_env_runner=16").config
    assert config.env_config.games == games


@pytest.mark.parametrize(
    "overrides, message",
    [
        ([f"{GAME}=[]"], "empty list"),
        ([f"{GAME}=[maze, Maze]"], "lists maze twice"),
        ([f"{GAME}=[maze, hiest]"], "Did you mean 'heist'"),
        ([f"{GAME}=all"], "too few for 16 games. Raise it to 16"),
        ([f"{GAME}=[maze, ninja]", "config.env_config.distribution_mode=memory"], "ninja has no"),
    ],
)
def test_a_bad_list_is_refused(experiment_from, overrides, message):
    with pytest.raises(InputError, match=message):
        experiment_from(*overrides)


@pytest.mark.parametrize(
    "path, layout",
    [
        ("config.num_envs_per_env_runner=5", "lllbb"),
        ("config.overlap_sampling=true", "lblb"),
        ("config.num_env_runners=2", "llbbllbb"),
    ],
)
def test_returns_and_scores_are_kept_for_each_game(train, path, layout):
    algorithm = train(
        *TWO,
        path,
        "stop={training_iteration: 3}",
        "config.rollout_fragment_length=168",  # Leaper's episodes take at most 500 steps.
        "config.metrics_num_episodes_for_smoothing=1",
        "config.minibatch_size=512",
        "config.num_epochs=1",
    )
    games, episodes = (
        game_of_each_env(algorithm.algorithm.settings),
        list(algorithm.counters.recent),
    )
    assert "".join(game[0] for game in games) == layout
    assert all(games[each.slot] == each.game for each in episodes)
    row, scores = read_metrics(algorithm.spec.run.path)[-1], []
    for game in ("leaper", "bossfight"):
        own = [each for each in episodes if each.game == game]
        assert row["games"][game]["episode_len_mean"] == statistics.fmean(e.steps for e in own)
        scores.append(score_range(game).score(statistics.fmean(e.raw_return for e in own)))
    assert row["score"] == pytest.approx(statistics.fmean(scores)) and "balanced_score" in row
    saved = Checkpoint.open(algorithm.spec.run.checkpoints()[-1]).state()["wrappers"]
    assert saved.keys() == {"leaper/NormalizeRewards", "bossfight/NormalizeRewards"}


def test_the_agent_resumes_and_is_tested_and_rolled_out_on_each_game(train, cli, tmp_path, capfd):
    tests = "config.evaluation_interval=100", "config.evaluation_duration=1"
    first = train(*TWO, *tests)
    second = train("stop.timesteps_total=320", resume=True)
    run = second.spec.run.path
    assert run == first.spec.run.path and run.name.startswith("leaper+bossfight-")
    assert "Note" not in capfd.readouterr().out
    assert read_metrics(run)[-1]["evaluation"]["games"].keys() == {"leaper", "bossfight"}

    assert "one game with --set" in cli("rollout", run, "--out", tmp_path / "one.json")[1]
    status, printed = cli("rollout", run, "--episodes=1")
    rollouts = [Rollout.read(path) for path in sorted(run.glob("rollouts/*"))]
    assert [(r.game.env_name, r.trained_on.env_name) for r in rollouts] == [
        ("bossfight", "bossfight"),
        ("leaper", "leaper"),
    ]
    mean = statistics.fmean(each.score.mean for each in rollouts)
    assert status == 0 and f"Mean score over 2 games: {mean:.3f}" in printed


def test_a_rollout_flag_that_cannot_be_obeyed_is_refused_before_training(cli, tiny, tmp_path):
    flags = "--set=config.env_config.env_name=maze+leaper", "--rollout", f"--out={tmp_path}/r.json"
    status, printed = cli("train", "-f", tiny, "--debug", *flags)
    assert status == 2 and "each of this agent's 2 games has a result" in printed, printed
    assert list(tmp_path.glob("outputs/tiny/*")) == []
