"""Judge each run (a game and a seed) as a Ray task, with the CPUs and GPU that the rules allow."""

from collections.abc import Iterator
from contextlib import contextmanager

import ray

from evaluator.judging.evaluation import Executor
from evaluator.judging.folder import EvaluationFolder
from evaluator.judging.game import judge_game
from evaluator.judging.phase import CANCELLED, Cancelled
from evaluator.judging.results import GameResult
from evaluator.judging.task import GameTask
from evaluator.rules.rules import Rules
from procgen_kit.cluster.nodes import hide_unreserved_gpus, largest, live_nodes
from procgen_kit.cluster.session import ray_session


@contextmanager
def ray_executor(
    address: str, folder: EvaluationFolder, rules: Rules
) -> Iterator[tuple[Executor, int]]:
    """Yield the executor, and the number of runs that the cluster can judge at once."""
    # Workers import the evaluation's own copy of `evaluator`, as local env servers do.
    with ray_session(address, folder.judge, cpus=0, gpus=0):
        nodes = live_nodes()
        cpus = max(1, min(rules.instance.vcpus, largest(nodes).cpus))
        gpus = min(largest(nodes).gpus, 1 if rules.instance.gpu else 0)
        room = sum(min(n.cpus // cpus, n.gpus) if gpus else n.cpus // cpus for n in nodes)
        # A run on a lost node continues on another node. Each run gets a fresh worker.
        remote = ray.remote(num_cpus=cpus, num_gpus=gpus, max_calls=1, max_retries=2)(_judge)

        def execute(task: GameTask) -> GameResult:
            pending = remote.remote(task)
            while not ray.wait([pending], timeout=0.2)[0]:
                if CANCELLED.is_set():
                    ray.cancel(pending, force=True)
                    raise Cancelled
            return ray.get(pending)

        yield execute, max(1, room)


def _judge(task: GameTask) -> GameResult:
    hide_unreserved_gpus()
    return judge_game(task)
