"""The contents of a report's tables: final returns, train against test, and the curves."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean, stdev

from evaluator.documents.text import pluralise
from procgen_kit.reports.paper.sections import Section
from procgen_kit.reports.paper.table_formats import Table, as_csv
from procgen_kit.results.measurements import SourceKind
from procgen_kit.results.methods import Method

_PUBLISHED = (("PPO", "train"), ("PPO", "test"), ("PPG", "train"))
_METHOD_COLUMNS = ("mode", "training_levels", "finished")


def returns_table(section: Section) -> Table:
    """Return the final returns, with a column for each method."""
    methods, shared = section.methods, section.shared_games
    body = [
        [game, *(_text(each.returns(game) if game in each.games else []) for each in methods)]
        for game in section.games
    ]
    summary = [
        ["seeds", *(_range_text(map(len, each.games.values())) for each in methods)],
        ["steps", *(_range_text(run.finals[0].steps for run in each.runs) for each in methods)],
        ["from", *(str(each.source) for each in methods)],
    ]
    if shared:
        means = (f"{each.mean_score(shared):.3f}" for each in methods)
        summary.insert(0, [f"mean score ({pluralise(len(shared), 'game')})", *means])
    header = ["game", *(section.label(each, final=True) for each in methods)]
    footnote = f"Final returns in {section.setting}{_spread_text(section)}."
    return Table(header, [body, summary], [footnote])


def returns_csv(section: Section) -> str:
    """Return CSV with one row for each method and game, in full precision."""
    header = ["method", "game", "seeds", *_statistic_names("return", "score"), "steps", "source"]
    rows = []
    for method in section.methods:
        for game, runs in method.games.items():
            numbers = (*_mean_and_std(method.returns(game)), *_mean_and_std(method.scores(game)))
            steps = round(fmean(run.finals[0].steps for run in runs))
            facts = (steps, str(method.source), *_method_facts(section, method))
            rows.append([method.name, game, len(runs), *numbers, *facts])
    return as_csv([*header, *_METHOD_COLUMNS], rows)


def generalization_table(section: Section) -> Table:
    """Return train, test, gap and published returns by game and method, then mean scores."""
    groups = [
        [_returns_row(section, each, game) for each in section.methods if game in each.games]
        for game in section.games
    ]
    if section.shared_games:
        groups.append([_scores_row(section, each) for each in section.methods])
    header = ["game", "method", "train", "test", "gap"]
    header += [f"{algorithm} {split}" for algorithm, split in _PUBLISHED]
    used = [i for i in range(len(header)) if i < 5 or any(r[i] != "-" for g in groups for r in g)]
    header[5:] = [f"publ. {each}" for each in header[5:]]
    groups = [[[row[i] for i in used] for row in group] for group in groups]
    footnotes = list(_generalization_footnotes(section, has_published=len(used) > 5))
    return Table([header[i] for i in used], groups, footnotes, text_columns=2)


def generalization_csv(section: Section) -> str:
    """Return the table in full precision, with each game's figures as returns and as scores."""
    header = ["method", "game", "seeds", "steps"]
    published_names = [f"published_{algorithm.lower()}_{split}" for algorithm, split in _PUBLISHED]
    header += [*_statistic_names("train", "test", "gap"), *published_names]
    header += [f"{name}_score" for name in ("train", "test", "gap", *published_names)]
    header += ["test_episodes", "source", "temperature", "repeat_penalty", *_METHOD_COLUMNS]
    rows: list[list[object]] = []
    for method in section.methods:
        source = method.gap_source or method.source
        settings = (source.temperature, source.repeat_penalty)
        known = method.gap_source or source.kind is not SourceKind.JUDGE
        facts = [_episodes(method), str(source), *(settings if known else (None, None))]
        facts += _method_facts(section, method)
        for game, runs in method.games.items():
            result = method.train_and_test(game)
            returns = [n for v in (result.train, result.test, result.gap) for n in _mean_and_std(v)]
            numbers = [*returns, *_published(method, game), *_scores(method, game)]
            rows.append([method.name, game, len(runs), result.steps, *numbers, *facts])
        if shared := section.shared_games:
            scores = _mean_scores(method, shared)
            blanks = [None] * (len(header) - 2 - len(scores) - len(facts))
            rows.append([method.name, "mean", *blanks, *scores, *facts])
    return as_csv(header, rows)


def curves_csv(section: Section) -> str:
    """Return CSV with one row for each point of each run's train and test curves."""
    header = ["method", "game", "seed", "split", "steps", "seconds", "return", "score"]
    rows = (
        [method.name, *point, *_method_facts(section, method)]
        for method in section.methods
        for point in _points(method)
    )
    return as_csv([*header, "source", *_METHOD_COLUMNS], rows)


def _points(method: Method) -> Iterator[list[object]]:
    for run in method.runs:
        train_source = "tests" if run.train_is_from_tests else "training"
        for split, curve, source in (
            ("train", run.train, train_source),
            ("test", run.test, "tests"),
        ):
            for steps, seconds, value in curve.tolist():
                score = method.score(run.game, value)
                yield [run.game, run.seed, split, int(steps), seconds, value, score, source]


def _returns_row(section: Section, method: Method, game: str) -> list[str]:
    result = method.train_and_test(game)
    own = map(_text, (result.train, result.test, result.gap))
    published = ("-" if each is None else f"{each:.2f}" for each in _published(method, game))
    return [game, section.label(method), *own, *published]


def _scores_row(section: Section, method: Method) -> list[str]:
    scores = _mean_scores(method, section.shared_games)
    cells = ("-" if each is None else f"{each:.3f}" for each in scores)
    return ["mean score", section.label(method), *cells]


def _published(method: Method, game: str) -> list[float | None]:
    """Return each of `_PUBLISHED` at the method's steps, or None where nothing was published."""
    steps = method.train_and_test(game).steps
    found = {(c.algorithm, c.split): c.at(steps) for c in method.games[game][0].published}
    return [found.get(each) for each in _PUBLISHED]


def _scores(method: Method, game: str) -> list[float | None]:
    """Return the scores for train, test, the gap, and each of `_PUBLISHED`."""
    result = method.train_and_test(game)
    returns = [_mean_and_std(result.train)[0], _mean_and_std(result.test)[0]]
    returns += _published(method, game)
    train, test, *published = (None if r is None else method.score(game, r) for r in returns)
    return [train, test, None if train is None or test is None else train - test, *published]


def _mean_scores(method: Method, games: list[str]) -> list[float | None]:
    columns = zip(*(_scores(method, game) for game in games), strict=True)
    return [None if None in column else fmean(column) for column in columns]


def _generalization_footnotes(section: Section, has_published: bool) -> Iterator[str]:
    yield f"Returns in {section.setting}{_spread_text(section)}. The gap is train minus test."
    if section.shared_games:
        games = pluralise(len(section.shared_games), "game")
        yield f"A mean score is the mean over {games} of the normalised return."
    names = defaultdict(list)
    for method in section.methods:
        seeds = _range_text(map(len, method.games.values()))
        steps = _range_text((run.gaps or run.finals)[0].steps for run in method.runs)
        source = f"from {method.gap_source}"
        if not method.gap_source:
            source = f"from {method.source} only"
        if episodes := _episodes(method):
            source += f", with {pluralise(episodes, 'test episode')} for each run"
        noun = "seed" if seeds == "1" else "seeds"
        names[f"{seeds} {noun}, {steps} steps, {source}."].append(section.label(method))
    for text, labels in names.items():
        is_shared = len(labels) == len(section.methods) > 1
        yield f"{'All methods' if is_shared else '; '.join(labels)}: {text}"
    if has_published:
        yield "Published (publ.) returns are at the same number of steps, and at temperature 1."
    else:
        yield "No returns were published for this setting and number of steps."


def _spread_text(section: Section) -> str:
    has_seeds = any(len(runs) > 1 for each in section.methods for runs in each.games.values())
    return ": mean ± standard deviation over seeds" if has_seeds else ""


def _episodes(method: Method) -> int | None:
    """The fewest test episodes of any run. Tests during training store only their mean."""
    fewest = min(len((run.gaps or run.finals)[0].returns) for run in method.runs)
    return fewest if fewest > 1 else None


def _method_facts(section: Section, method: Method) -> list[object]:
    return [section.mode, method.levels, method.finished]


def _statistic_names(*quantities: str) -> list[str]:
    return [f"{each}_{statistic}" for each in quantities for statistic in ("mean", "std")]


def _range_text(values: Iterable[int]) -> str:
    ordered = sorted(values)
    return " to ".join(f"{each:,}" for each in sorted({ordered[0], ordered[-1]}))


def _mean_and_std(values: Sequence[float]) -> tuple[float | None, float | None]:
    return fmean(values) if values else None, stdev(values) if len(values) > 1 else None


def _text(values: Sequence[float]) -> str:
    mean, deviation = _mean_and_std(values)
    if mean is None:
        return "-"
    return f"{mean:.2f}" if deviation is None else f"{mean:.2f} ± {deviation:.2f}"
