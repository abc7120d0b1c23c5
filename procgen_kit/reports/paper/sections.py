"""A report's sections: the methods of one distribution mode, in order, with labels and notes."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from evaluator.documents.text import pluralise
from evaluator.games.settings import GAMES_BY_MODE
from procgen_kit.results.measurements import SourceKind
from procgen_kit.results.methods import Method, ranked
from procgen_kit.results.names import check_order, levels_text, with_remarks
from procgen_kit.results.run_loader import RunLoader

MAX_DRAWN = 8
_MAX_NAMES_IN_NOTE = 8


@dataclass(frozen=True)
class Section:
    mode: str
    methods: list[Method]
    suffix: str = ""
    """Added to the names of the section's files, if the report has several modes."""

    @property
    def drawn(self) -> "Section":
        """The part of the section that fits in a figure."""
        return Section(self.mode, self.methods[:MAX_DRAWN], self.suffix)

    @property
    def games(self) -> list[str]:
        return sorted({game for each in self.methods for game in each.games})

    @property
    def shared_games(self) -> list[str]:
        """The games that every method has played. Only means over these are comparable."""
        return [game for game in self.games if all(game in each.games for each in self.methods)]

    @property
    def levels(self) -> list[int]:
        """The methods' numbers of training levels, with 0 (all levels) last."""
        return sorted({each.levels for each in self.methods}, key=lambda count: (not count, count))

    @property
    def setting(self) -> str:
        """The mode and the training levels, for a title."""
        texts = [levels_text(count) for count in self.levels]
        if len(texts) == 1:
            return f"{self.mode} mode, trained on {texts[0]}"
        return f"{self.mode} mode, training levels differ ({', '.join(texts)})"

    def label(
        self, method: Method, final: bool = False, curves: bool = False, shown_name: str = ""
    ) -> str:
        """The method's name and what sets it apart, beside its `final` returns or its `curves`."""
        remarks = []
        if len(self.levels) > 1:
            remarks.append(levels_text(method.levels))
        if any(each.options != method.options for each in self.methods):
            remarks.append(method.options)
        if not all(map(method.has_budget_of, self.methods)):
            remarks.append(method.budget)
        remarks = [each for each in remarks if each not in method.name]
        if not method.finished:
            remarks.append("unfinished")
        if games := method.games_ended_by_clock:
            remarks.append(f"out of time on {pluralise(len(games), 'game')}")
        if (count := len(method.runs[0].all_games)) and "in one agent" not in method.name:
            remarks.append(f"{count} games in one agent")
        shows_training = curves or not method.has_test_returns
        if shows_training and any(run.train_is_biased for run in method.runs):
            remarks.append("train is biased by its sampler or exploration")
        elif curves and method.runs[0].train_is_from_tests:
            remarks.append("train from tests")
        if final and not method.has_test_returns and any(m.has_test_returns for m in self.methods):
            remarks.append("training returns")
        return with_remarks(shown_name or method.name, remarks)

    def notes(self) -> Iterator[str]:
        drawn = self.drawn
        if len(self.methods) > MAX_DRAWN:
            counts = f"{MAX_DRAWN} of {len(self.methods)}"
            yield f"The figures show the first {counts} methods. The tables show all."
        if drawn.shared_games != drawn.games or self.shared_games != self.games:
            names = ", ".join(self.shared_games) or "none"
            if drawn.shared_games != self.shared_games:
                names += f" (in the figures: {', '.join(drawn.shared_games)})"
            yield f"Mean scores cover only the games that all methods played: {names}."
        if any(map(self.methods[0].unlike, self.methods)):
            yield (
                "The methods differ in training levels, game options or steps, as their names say. "
                "Only methods that are alike in these are ranked by score."
            )
        names_by_note = defaultdict(list)
        for method in self.methods:
            for note in self._method_notes(method):
                names_by_note[note].append(method.name)
        for note, methods in names_by_note.items():
            if len(methods) > _MAX_NAMES_IN_NOTE:
                more = len(methods) - _MAX_NAMES_IN_NOTE
                methods = [*methods[:_MAX_NAMES_IN_NOTE], f"{more} more"]
            yield f"{'; '.join(methods)}: {note}"

    def _method_notes(self, method: Method) -> Iterator[str]:
        runs = method.runs
        if not method.finished:
            reasons = dict.fromkeys(str(run.unfinished) for run in runs)
            yield f"no run is finished ({'; '.join(reasons)}), so the results are not final."
        if not method.has_test_returns and any(each.has_test_returns for each in self.methods):
            yield "only training returns are known, and they are not ranked with test returns."
        if runs[0].all_games:
            yield f"one agent trained on {len(runs[0].all_games)} games, and steps count them all."
        if games := method.games_ended_by_clock:
            yield (
                f"the clock ended training on {', '.join(games)}, but other games reached the "
                "step limit. Mean scores include these shorter runs."
            )
        cause = "a level sampler or epsilon-greedy exploration biases training's own episodes"
        if any(run.train_is_biased for run in runs):
            yield f"{cause}, and the training returns shown have that bias."
        elif runs[0].train_is_from_tests:
            yield f"{cause}, so training returns are from tests on uniformly drawn training levels."
        if not method.gap_source:
            yield f"no generalization gap. {_how_to_get_a_gap(method)}"


def _how_to_get_a_gap(method: Method) -> str:
    if method.source.kind is SourceKind.JUDGE:
        return (
            "Every judged run must pass, log its training returns with the kit, and keep the "
            "default `rollout` keys (temperature 1, no repeat_penalty)."
        )
    if method.runs[0].settings.use_sequential_levels:
        return "With use_sequential_levels, a training episode is not comparable with a test's."
    tests = "or train with config.evaluation_interval_steps."
    if not (levels := method.levels):
        return f"Roll out every run at temperature 1 without repeat_penalty, {tests}"
    flags = f"--set config.env_config.num_levels={levels}"
    if start := method.runs[0].settings.start_level:
        flags += f" --set config.env_config.start_level={start}"
    return f"Roll out every run twice at one temperature, once with {flags}, {tests}"


def make_sections(found: RunLoader, order: Sequence[str] = ()) -> list[Section]:
    """Return a section for each mode. Methods in `order` come first, and the rest best first."""
    positions = _positions(found, order)
    modes = [mode for mode in GAMES_BY_MODE if any(mode == each for each, _ in found.methods)]
    sections = []
    for mode in modes:
        methods = ranked([Method(n, runs) for (m, n), runs in found.methods.items() if m == mode])
        methods.sort(key=lambda method: positions.get(method.name, math.inf))
        sections.append(Section(mode, methods, f"-{mode}" if len(modes) > 1 else ""))
    return sections


def _positions(found: RunLoader, order: Sequence[str]) -> dict[str, int]:
    """Map methods to their places in `order`. A name in a sweep's `compare` means its trials."""
    names = dict.fromkeys(name for _, name in found.methods)
    check_order(order, [*names, *(n for n in order if n in found.compared and n not in names)])
    if not order and all(len(set(trials)) <= 1 for trials in found.compared.values()):
        order = [trial for trials in found.compared.values() for trial in trials]
    positions: dict[str, int] = {}
    for position, name in enumerate(order):
        for each in [name] if name in names else found.compared[name]:
            positions.setdefault(each, position)
    return positions


def count_runs(sections: list[Section]) -> int:
    """Count trainings, so an agent that trained on several games counts once."""
    return len({run.path for each in sections for method in each.methods for run in method.runs})
