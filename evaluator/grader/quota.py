"""How many submissions a team has left. The hook and `status` both work it out from here."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

DAY = 24 * 3600


@dataclass(frozen=True)
class Quota:
    per_day: int
    per_round: int
    charged: Sequence[float]
    """When each submission of this round that counts was pushed."""

    @property
    def left_in_round(self) -> int:
        return max(0, self.per_round - len(self.charged))

    def left(self, now: float) -> int:
        return max(0, min(self.per_day - len(self._recent(now)), self.left_in_round))

    def frees_up(self, now: float) -> float | None:
        """When there will next be one more than now, if ever."""
        recent = self._recent(now)
        if not recent or self.left(now) == self.left_in_round:
            return None
        return recent[max(0, len(recent) - self.per_day)] + DAY

    def describe(self, now: float) -> str:
        if not self.per_round:
            return "The round is closed."
        words = (
            f"Submissions left: {self.left(now)} of {self.per_day} in 24 hours, "
            f"{self.left_in_round} of {self.per_round} in this round."
        )
        if when := self.frees_up(now):
            hours, minutes = divmod(int((when - now) // 60) + 1, 60)
            words += f" The next frees up at {format_time(when)}, in {hours} h {minutes} min."
        return words

    def _recent(self, now: float) -> list[float]:
        return sorted(pushed for pushed in self.charged if pushed > now - DAY)


def format_time(when: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(when))
