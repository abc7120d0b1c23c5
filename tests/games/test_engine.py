import os
import subprocess
import sys

import numpy as np
import pytest

from evaluator.games import library
from evaluator.games.engine import LocalSource
from evaluator.games.interface import BudgetSpent, RuleBroken
from evaluator.games.settings import GAMES_BY_MODE, MAX_LEVELS, GameSettings
from evaluator.rules.ranges import GAMES


def make_source(seed=0, **options):
    return LocalSource(np.random.SeedSequence(seed), **options)


def test_the_game_list_matches_the_engine():
    assert list(GAMES) == library.load().env.ENV_NAMES


HASH_OF_FRAMES = """\
import hashlib
from evaluator.games import library

digest = hashlib.sha256()
for game in library.load().env.ENV_NAMES:
    envs = library.load().ProcgenGym3Env(200, game, rand_seed=0, num_threads=0)
    digest.update(envs.observe()[1]["rgb"].tobytes())
"""


def test_the_tests_copy_of_the_engine_renders_the_original_s_frames(root, original_engine):
    exec(HASH_OF_FRAMES, here := {})
    command = [sys.executable, "-c", HASH_OF_FRAMES + "print(digest.hexdigest())"]
    original = subprocess.check_output(command, cwd=root, env=os.environ | original_engine)
    assert original.decode().strip() == here["digest"].hexdigest()


@pytest.mark.parametrize("mode", GAMES_BY_MODE)
def test_every_mode_that_is_accepted_runs(mode):
    for game in GAMES_BY_MODE[mode]:
        games = make_source().open(GameSettings(env_name=game, distribution_mode=mode), 2)
        frames, _, _ = games.step([4, 4])
        assert frames.shape == (2, 64, 64, 3) and frames.dtype == np.uint8 and frames.any()


def test_a_mode_that_would_abort_the_engine_is_refused():
    with pytest.raises(ValueError, match="bigfish has no memory distribution_mode"):
        GameSettings(env_name="bigfish", distribution_mode="memory")


def test_episodes_are_recorded_by_slot_across_engines():
    source, rng = make_source(), np.random.default_rng(0)
    engines = [source.open(GameSettings(env_name="starpilot"), count) for count in (1, 3)]
    totals, lengths, expected = np.zeros(4), np.zeros(4, int), []
    for _ in range(300):
        steps = [games.step(rng.integers(15, size=games.count)) for games in engines]
        totals += np.concatenate([step.rewards for step in steps])
        lengths += 1
        for slot in np.flatnonzero(np.concatenate([step.ends for step in steps])):
            expected.append((slot, totals[slot], lengths[slot]))
            totals[slot] = lengths[slot] = 0
    assert any(raw_return > 0 for _, raw_return, _ in expected)
    assert [(e.slot, e.raw_return, e.steps) for e in source.take_episodes()] == expected
    assert (source.steps, source.take_episodes()) == (1200, [])


def test_the_step_that_would_exceed_the_limit_is_not_taken():
    source = make_source(step_limit=10)
    games = source.open(GameSettings(env_name="bigfish"), 4)
    games.step([0] * 4), games.step([0] * 4)
    with pytest.raises(BudgetSpent):
        games.step([0] * 4)
    assert (source.steps, source.budget().steps) == (8, 2)


@pytest.mark.parametrize(
    ("actions", "error"),
    [
        *[(actions, RuleBroken) for actions in ([-1, 0], [0, 15], [2**32, 0])],
        *[(actions, ValueError) for actions in ([0.0, 1.0], [0])],
    ],
)
def test_a_bad_action_is_refused(actions, error):
    with pytest.raises(error, match="action"):
        make_source().open(GameSettings(env_name="bigfish"), 2).step(actions)


def test_a_reset_in_mid_episode_is_refused():
    games = make_source().open(GameSettings(env_name="bigfish"), 1)
    games.reset(), games.step([4])
    with pytest.raises(RuleBroken, match="mid-episode"):
        games.reset()


def test_levels_depend_on_the_seed_but_not_on_the_thread_count():
    def frames(seed, threads):
        games = make_source(seed, threads=threads).open(GameSettings(env_name="maze"), 4)
        return games.step([1] * 4).frames.tobytes()

    assert frames(1, threads=0) == frames(1, threads=2) != frames(2, threads=0)


def test_a_user_installed_procgen_is_preferred(root, tmp_path):
    (tmp_path / "procgen" / ".build").mkdir(parents=True)
    (tmp_path / "procgen" / "__init__.py").touch()
    (tmp_path / "procgen" / ".build" / "libenv.so").write_bytes(b"abc")
    code = "from evaluator.games.library import *; print(library_hash())"
    path = {"PYTHONPATH": f"{tmp_path}:{root}"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=path, text=True)
    assert printed.startswith("ba7816bf8f01cfea")  # The SHA-256 of "abc".


def test_start_level_applies_when_num_levels_is_0():
    def first_frames(**levels):
        settings = GameSettings(env_name="maze", start_level=MAX_LEVELS - 2, **levels)
        games = LocalSource(np.random.SeedSequence(0)).open(settings, 16)
        return {frame.tobytes() for frame in games.frames}

    assert len(first_frames()) == 2 and first_frames() == first_frames(num_levels=2)


FORKED = """\
import os, numpy as np
from evaluator.documents.errors import Failure
from evaluator.games.engine import LocalSource
from evaluator.games.settings import GameSettings

games = LocalSource(np.random.SeedSequence(0), threads=2).open(GameSettings(env_name="maze"), 16)
if os.fork():
    os.wait()
try:
    print(len(games.step([4] * 16).ends), flush=True)
except Failure as failure:
    print(failure, flush=True)
games.close()
"""


def test_a_threaded_engine_refuses_a_forked_child_and_lets_it_exit(root):
    printed = subprocess.check_output([sys.executable, "-c", FORKED], cwd=root, timeout=120)
    assert printed.startswith(b"this env was opened before a fork") and printed.endswith(b"\n16\n")
