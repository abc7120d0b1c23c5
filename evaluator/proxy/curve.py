"""The training curve, as the env server sees it, in constant space however long training runs."""

from evaluator.documents.settings import Settings

_MAX_BINS = 128


class ReturnBins(Settings):
    """The finished episodes, grouped by the step at which they ended into bins of `width` steps."""

    width: int = 64
    episodes: tuple[int, ...] = ()
    return_sums: tuple[float, ...] = ()

    def curve(self, steps: int) -> list[tuple[int, float]]:
        """Return (steps at the bin's end, mean return) for each bin in which an episode ended."""
        bins = enumerate(zip(self.episodes, self.return_sums, strict=True), 1)
        return [(min(i * self.width, steps), total / count) for i, (count, total) in bins if count]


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
