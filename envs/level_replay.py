"""Prioritized Level Replay (Jiang et al., 2021), with the paper's defaults for Procgen.

PLR replays the levels on which the value function is most wrong, since the agent has the most to
learn there, and also the levels whose scores are most out of date.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveFloat

from procgen_kit.experiment.settings import Fraction
from procgen_kit.learning.schedules import scheduled
from procgen_kit.plugins.catalogue import register_level_sampler
from procgen_kit.sampling.levels import LevelContext, LevelSampler
from procgen_kit.sampling.trajectories import Trajectory


class PrioritizedLevelReplay(LevelSampler):
    max_levels = 10_000  # Each choice takes time in proportion to the number of levels.
    TRANSIENT = ("unfinished",)  # A resumed run begins new episodes.

    def __init__(
        self,
        context: LevelContext,
        temperature: PositiveFloat = 0.1,  # The paper's β. Lower values favour the top ranks more.
        staleness_coeff: Fraction = 0.1,  # The paper's ρ: the share of replays chosen by staleness.
    ) -> None:
        super().__init__(context)
        self.temperature, self.staleness_coeff = temperature, staleness_coeff
        self.gamma = getattr(self.settings, "gamma", 0.999)
        self.gamma_schedule = getattr(self.settings, "gamma_schedule", None)
        self.now = context.now
        self.lam = getattr(self.settings, "lambda_", 0.95)
        self.scores = np.full(len(self.levels), np.nan)  # NaN until a level's first episode ends.
        self.last_chosen = np.zeros(len(self.levels))  # The value of `episodes` at that time.
        self.episodes = 0
        self.unfinished: list[list[float]] = [[] for _ in range(self.settings.num_envs)]

    def choose(self) -> int:
        """Replay with a probability equal to the fraction of levels seen, else try a new one."""
        self.episodes += 1
        seen = ~np.isnan(self.scores)
        if self.np_random.random() < seen.mean():
            staleness = self.episodes - self.last_chosen[seen]
            chances = replay_distribution(
                self.scores[seen], staleness, self.temperature, self.staleness_coeff
            )
            index = self.np_random.choice(np.flatnonzero(seen), p=chances)
        else:
            index = self.np_random.choice(np.flatnonzero(~seen))
        self.last_chosen[index] = self.episodes
        return self.levels[index]

    def on_trajectories(self, trajectories: list[Trajectory]) -> None:
        """Score each level by its latest whole episode's mean absolute GAE: the L1 value loss."""
        gamma = scheduled(self.gamma, self.gamma_schedule, self.now())
        for trajectory in sorted(trajectories, key=lambda each: each.steps.stop):
            magnitudes = self.unfinished[trajectory.slot]
            if not trajectory.cut_at_start:
                magnitudes.clear()
            magnitudes += absolute_advantages(trajectory, gamma, self.lam)
            if not trajectory.cut_at_end:
                index = self.levels.index(int(trajectory["level_seed"][0]))
                self.scores[index] = sum(magnitudes) / len(magnitudes)

    def state_dict(self) -> dict[str, Any]:
        return {"scores": self.scores, "last_chosen": self.last_chosen, "episodes": self.episodes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scores, self.last_chosen = state["scores"].copy(), state["last_chosen"].copy()
        self.episodes = state["episodes"]


def replay_distribution(
    scores: NDArray[Any], staleness: NDArray[Any], temperature: float, staleness_coeff: float
) -> NDArray[Any]:
    """(1 − ρ) P_score + ρ P_staleness, where P_score ∝ (1 / rank)^(1 / β) and rank 1 is highest."""
    ranks = 1 + np.argsort(np.argsort(-scores))
    by_score = (1 / ranks) ** (1 / temperature)
    by_staleness = staleness / staleness.sum()
    return (1 - staleness_coeff) * by_score / by_score.sum() + staleness_coeff * by_staleness


def absolute_advantages(trajectory: Trajectory, gamma: float, lam: float) -> list[float]:
    """The magnitudes of a trajectory's generalised advantage estimates, last step first."""
    next_values = trajectory["values_bootstrapped"] * ~trajectory["terminateds"]
    td_errors = trajectory["rewards"] + gamma * next_values - trajectory["vf_preds"]
    magnitudes, advantage = [], 0.0
    for td_error in reversed(td_errors.tolist()):
        advantage = td_error + gamma * lam * advantage
        magnitudes.append(abs(advantage))
    return magnitudes


register_level_sampler("plr", PrioritizedLevelReplay)
