"""An agent runs the plugins that are in its submission when it is loaded, in any thread."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import procgen_kit

WRAPPER = """\
from procgen_kit.plugins.catalogue import register_wrapper
from procgen_kit.sampling.batched import BatchedWrapper
from shade import SHADE

class Flat(BatchedWrapper):
    def reset(self):
        return self.env.reset() * 0 + SHADE

register_wrapper("flat", Flat)
"""
NOTEBOOK = """\
import sys
from pathlib import Path
import procgen_kit

run, first, second = map(Path, sys.argv[1:])
agents = [procgen_kit.load(run, submission=first) for _ in range(2)]
assert type(agents[0].module) is type(agents[1].module)
(first / "shade.py").write_text("SHADE = 22")
agents += [procgen_kit.load(run, submission=each) for each in (first, second, first)]
print(*(agent.make_env().reset()[0].max() for agent in agents))
"""


@pytest.mark.slow
def test_an_edit_and_another_submission_reach_new_agents_and_not_old_ones(submission, tmp_path):
    submission.write("envs/flat.py", WRAPPER)
    submission.write("shade.py", "SHADE = 1")
    assert submission.run_warm("--train", "--set=config.wrappers=[flat]")[0] == 0
    (run,) = submission.path.glob("outputs/*/*")
    other = shutil.copytree(submission.path, tmp_path / "other")
    (other / "shade.py").write_text("SHADE = 133")
    command = [sys.executable, "-c", NOTEBOOK, run, submission.path, other]
    assert subprocess.check_output(command, text=True).split() == ["1", "1", "22", "133", "22"]


def test_threads_get_the_answers_that_one_thread_gets(train, root):
    agent = procgen_kit.load(train().spec.run.path, submission=root)
    batches = np.split(agent.make_env(8, seed=0).reset()[0], 4) * 50
    with ThreadPoolExecutor(4) as threads:
        assert np.array_equal(
            list(threads.map(agent.values, batches)), list(map(agent.values, batches))
        )
