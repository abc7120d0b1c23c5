"""The training curve, as the env server sees it, in constant space however long training runs."""

from collections.abc import Collection

from evaluator.documents.settings import Settings

_MAX_BINS = 128
_MIN_SHARE_OF_STEPS = 0.1


class ReturnBins(Settings):
    """The balanced return at each episode's end, summed in bins of `width` steps."""

    width: int = 64
    episodes: tuple[int, ...] = ()
    return_sums: tuple[float, ...] = ()

    def curve(self, steps: int) -> list[tuple[int, float]]:
        """Return (steps at the bin's end, mean return) for each bin that has any."""
        bins = enumerate(zip(self.episodes, self.return_sums, strict=True), 1)
        return [(min(i * self.width, steps), total / count) for i, (count, total) in bins if count]


class LatestReturns:
    """The return of the latest episode of each env that one connection steps."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.steps = 0
        self.total = 0.0
        self.by_env: dict[int, float] = {}

    def add(self, env: int, raw_return: float) -> None:
        self.total += raw_return - self.by_env.get(env, 0.0)
        self.by_env[env] = raw_return


def balanced_return(connections: Collection[LatestReturns]) -> float | None:
    """Return the mean of every env's latest return, or None until each env has one.

    All envs start together, so the first episodes to end are the short ones. In maze those are all
    wins. Envs that are barely stepped, such as one opened to read the spaces, are left out.
    """
    most = max(each.steps for each in connections)
    in_use = [each for each in connections if each.steps >= _MIN_SHARE_OF_STEPS * most]
    if any(len(each.by_env) < each.count for each in in_use):
        return None
    return sum(each.total for each in in_use) / sum(each.count for each in in_use)


class CurveRecorder:
    def __init__(self, earlier: ReturnBins) -> None:
        self._width = earlier.width
        self._episodes, self._sums = list(earlier.episodes), list(earlier.return_sums)

    def add(self, step: int, raw_return: float) -> None:
        while (index := (step - 1) // self._width) >= _MAX_BINS:
            self._merge_pairs()
        if (missing := index + 1 - len(self._sums)) > 0:
            self._episodes += [0] * missing
            self._sums += [0.0] * missing
        self._episodes[index] += 1
        self._sums[index] += raw_return

    def bins(self) -> ReturnBins:
        episodes, sums = tuple(self._episodes), tuple(self._sums)
        return ReturnBins.model_construct(width=self._width, episodes=episodes, return_sums=sums)

    def _merge_pairs(self) -> None:
        starts = range(0, len(self._sums), 2)
        self._episodes = [sum(self._episodes[i : i + 2]) for i in starts]
        self._sums = [sum(self._sums[i : i + 2]) for i in starts]
        self._width *= 2
