"""Project how long a round of an idea's runs will take."""

import heapq
from collections.abc import Iterable
from statistics import fmean

from evaluator.judging.folder import EvaluationFolder
from evaluator.judging.summary import EvaluationSummary
from procgen_kit.evaluation.judge import PendingRun

# The default recipe on one vCPU of a recent server, which stands in until a run has been timed.
_ASSUMED_STEPS_PER_SECOND = 2200
_ASSUMED_SECONDS_PER_EPISODE = 0.04
_ASSUMED_START_UP_SECONDS = 12
_ASSUMED_SET_UP_SECONDS = 10.0


class RunTimings:
    def __init__(self, folders: Iterable[EvaluationFolder]) -> None:
        """The folders have the same rules. One with no run yet is taken to be like the others."""
        summaries = list(map(EvaluationSummary, folders))
        self.measured = {
            summary.folder: fmean(r.training.wall_seconds + r.rollout.wall_seconds for r in passed)
            for summary in summaries
            if (passed := [each for each in summary.results.values() if each.verdict.passed])
        }
        rules = summaries[0].rules
        assumed = _ASSUMED_START_UP_SECONDS + rules.steps / _ASSUMED_STEPS_PER_SECOND
        assumed += rules.episodes * _ASSUMED_SECONDS_PER_EPISODE
        self._default = max(self.measured.values(), default=assumed)

    def seconds_for(self, runs: list[PendingRun], jobs: int) -> float:
        busy_until = [_ASSUMED_SET_UP_SECONDS] * min(jobs, len(runs))
        for run in runs:
            seconds = self.measured.get(run.folder, self._default)
            heapq.heapreplace(busy_until, busy_until[0] + seconds)
        return max(busy_until, default=0.0)
