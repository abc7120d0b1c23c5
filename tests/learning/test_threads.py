"""Work that runs on torch's threads gives what one thread gives."""

import threading

import numpy as np
import pytest
import torch

from evaluator.games.engine import LocalSource
from evaluator.games.settings import GameSettings
from evaluator.rules.ranges import GAMES
from procgen_kit.learning.threads import in_parallel


@pytest.fixture(autouse=True)
def _two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_two_items_run_at_once_and_an_error_reaches_the_caller():
    both_began = threading.Barrier(2, timeout=60)

    def work(item):
        both_began.wait()
        if item:
            raise KeyError(item)

    with pytest.raises(KeyError, match="second"):
        in_parallel(work, ["", "second"])


@pytest.mark.parametrize("choose_level", [None, lambda slot, ended: slot + bool(ended)])
@pytest.mark.parametrize(
    "game", [*GAMES[:2], *(pytest.param(x, marks=pytest.mark.slow) for x in GAMES[2:])]
)
def test_a_split_engine_plays_what_one_engine_plays(game, choose_level):
    seed, rng = np.random.SeedSequence(1), np.random.default_rng(0)
    sources = [
        LocalSource(seed, threads=threads, choose_level=choose_level, in_parallel=in_parallel)
        for threads in (1, 2)
    ]
    whole, split = (each.open(GameSettings(env_name=game), 17) for each in sources)
    assert type(whole.native) is not type(split.native)
    assert np.array_equal(whole.reset(), split.reset())
    for actions in rng.integers(15, size=(300, 17)):
        assert all(map(np.array_equal, whole.step(actions), split.step(actions)))
        assert np.array_equal(whole.level_seeds, split.level_seeds)
    assert sources[0].take_episodes() == sources[1].take_episodes()


def test_soap_and_the_frame_difference_train_as_on_one_thread(train):
    def weights(threads):
        flags = ["optimizer=soap", "wrappers=[frame_difference]", "num_envs_per_env_runner=32"]
        flags += ["rollout_fragment_length=2", f"num_cpus_for_main_process={threads}", "lr=1e-2"]
        run = train(
            "stop.timesteps_total=64", "config.num_epochs=1", *(f"config.{x}" for x in flags)
        )
        return run.policy.model.state_dict()

    torch.testing.assert_close(weights(2), weights(1), atol=1e-4, rtol=0)
