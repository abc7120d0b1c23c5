"""Level seeds, chosen levels and saved states, on the real engine."""

from contextlib import closing

import numpy as np
import pytest

from evaluator.documents.errors import Failure
from evaluator.games import library
from evaluator.games.engine import LocalSource, SingleEpisode
from evaluator.games.native import NativeEngine, blank_frames
from evaluator.games.settings import GameSettings
from evaluator.rules.ranges import GAMES


def openai_env(game, level):
    options = {"num_levels": 1, "start_level": level, "distribution_mode": "easy"}
    return library.load().ProcgenGym3Env(1, game, num_threads=0, **options)


@pytest.mark.parametrize("game", GAMES)
def test_a_chosen_level_has_the_frames_and_rewards_of_a_one_level_env(game):
    """Each slot plays until it has been set to a second level, after a whole episode on another."""
    rng, chosen, twins = np.random.default_rng(0), [], {}

    def choose(slot, ended):
        chosen.append(int(rng.integers(10**9)))
        twins[slot] = openai_env(game, chosen[-1]), chosen[-1]
        return chosen[-1]

    with closing(LocalSource(np.random.SeedSequence(0), choose_level=choose)) as source:
        games, steps_left = source.open(GameSettings(env_name=game), 2), 40
        while steps_left := steps_left - (len(chosen) > 2):
            playing, actions = dict(twins), rng.integers(15, size=2)
            assert source.level_seeds().tolist() == [playing[i][1] for i in range(2)]
            for i, (twin, _) in playing.items():
                assert (twin.observe()[1]["rgb"][0] == games.frames[i]).all()
                twin.act(actions[i : i + 1])
            _, rewards, ends = games.step(actions)
            for i, (twin, _) in playing.items():
                reward, _, ended = twin.observe()
                assert (reward[0], ended[0]) == (rewards[i], ends[i])
            for episode in source.take_episodes():
                assert (episode.level_seed, episode.game) == (playing[episode.slot][1], game)


@pytest.mark.parametrize("threads", [1, 2])
def test_an_episode_s_level_seed_replays_it(threads):
    settings = GameSettings(env_name="leaper", num_levels=50, start_level=100)
    with closing(LocalSource(np.random.SeedSequence(0), threads=threads)) as source:
        games = source.open(settings, 16)
        for _ in range(30):
            games.step(np.full(16, 5))
        episodes = source.take_episodes()
    assert len({each.level_seed for each in episodes}) > 10
    for episode in episodes:
        assert episode.level_seed in settings.level_range
        with closing(SingleEpisode(settings, episode.level_seed)) as again:
            while not again.step(5)[1]:
                pass
            assert (again.raw_return, again.steps) == (episode.raw_return, episode.steps)


def test_what_would_abort_the_process_is_refused():
    engine = NativeEngine(GameSettings(env_name="maze", use_generated_assets=True), blank_frames(1))
    with pytest.raises(Failure, match="use_generated_assets"):
        engine.set_level(0, 1)
    engine.close()
    with pytest.raises(Failure, match="closed"):
        engine.act([0])
