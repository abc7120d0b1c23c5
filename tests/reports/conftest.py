"""Folders of runs, rollouts, sweeps and evaluations with known returns. Nothing is trained."""

import json

import pytest

from evaluator.games.settings import GameSettings
from evaluator.judging.folder import EvaluationFolder, EvaluationPlan
from evaluator.judging.results import GameResult, Usage, Verdict
from evaluator.judging.snapshot import select_files
from evaluator.rules.ranges import score_range
from evaluator.rules.rules import load_rules
from procgen_kit.experiment.space import SearchSpace
from procgen_kit.reports.paper.sections import make_sections
from procgen_kit.results.run_loader import RunLoader
from procgen_kit.runs.folder import RunFolder
from procgen_kit.runs.monitor import Progress
from procgen_kit.runs.rollouts import Rollout
from procgen_kit.sweeps.compared import METHOD
from procgen_kit.sweeps.plan import SweepPlan
from procgen_kit.sweeps.record import Sweep, TrialRecord, trial_name

BATCH = 999_424  # One of the step counts at which PPO's returns were published.
# So that the tests' short rollouts are no worse evidence than their training and their tests.
ONE_EPISODE = {"metrics_num_episodes_for_smoothing": 1, "evaluation_duration": 1}


class Results:
    def __init__(self, path):
        self.path, self._seeds = path, iter(range(1000))

    def run(
        self,
        name,
        game,
        train,
        test=(),
        *,
        mode="easy",
        levels=0,
        env=(),
        ending=("stopped", "timesteps_total"),
        stop=(),
        config=(),
        rollout=(),
        record=(),
        rows=(),
        parent=None,
    ):
        """Write a run with a batch for each of `train`. `rows` adds keys to each batch's row."""
        folder = RunFolder.create(parent or self.path / "runs", "run")
        env = {"env_name": game, "distribution_mode": mode, "num_levels": levels, **dict(env)}
        experiment = {
            "run": "BatchedPPO",
            "env": "procgen_env_wrapper",
            "stop": {"timesteps_total": 2_000_000, **dict(stop)},
            "rollout": dict(rollout),
            "config": {"env_config": env, **ONE_EPISODE, **dict(config)},
        }
        facts = {"name": name, "seed": next(self._seeds), "started": 0, "started_from": None}
        folder.write_record(facts | {"experiment": experiment} | dict(record))
        with (folder.path / "metrics.jsonl").open("w") as file:
            for i, value in enumerate(train):
                row = {"timesteps_total": BATCH * (i + 1), "time_total_s": 60 * (i + 1)}
                row |= {"episode_reward_mean": value, "episode_len_mean": 100 - i}
                row["learner"] = {"entropy": 2.5 - i, "kl": 0.01}
                if test and test[i] is not None:
                    row["evaluation"] = {"episode_reward_mean": test[i]}
                print(json.dumps(row | (rows[i] if rows else {})), file=file)
            file.write('{"version": 1, "timesteps_to')
        if ending:
            Progress(ending[0], reason=ending[1], diverged="NaN" in str(ending[1])).write(folder)
        return folder

    def rollout(self, run, returns, game=(), **changes):
        """Store a rollout of the last checkpoint, on all levels unless `game` says otherwise."""
        record, game = run.record(), dict(game)
        env = record["experiment"]["config"]["env_config"]
        if isinstance(env["env_name"], list):
            env["env_name"] = game["env_name"]
        (folder := run.path / "rollouts").mkdir(exist_ok=True)
        number = len(list(folder.iterdir()))
        facts = {
            "experiment": record["name"],
            "checkpoint": "step.npz",
            "trained_steps": 2 * BATCH,
            "trained_on": GameSettings(**env),
            "game": GameSettings(**env | {"num_levels": 0} | game),
            "temperature": 1,
            "seed": 0,
            "episodes_wanted": len(returns),
            "returns": returns,
            "lengths": [10] * len(returns),
            "finished": 1000 + number,
            "kit_version": "0",
            "engine_sha256": "0",
        }
        rollout = Rollout(**facts | changes)
        rollout.write(folder / f"{number}.json")
        return rollout

    def sweep(self, name, trials, **settings):
        """Write a sweep's record. Return the folder for each trial's runs."""
        key = METHOD if "compare" in settings else "config.lr"
        space = {key: SearchSpace("grid_search", trials)}
        plan = SweepPlan(name=name, experiment={}, space=space, sweep=settings)
        records = {trial_name(i): TrialRecord(point={key: i}) for i in range(len(trials))}
        (folder := self.path / name).mkdir(parents=True)
        Sweep(folder, plan, records).write()
        return [folder / "runs" / trial for trial in records]

    def evaluation(self, name, returns, mode="easy", verdict=Verdict.OK):
        """Write an evaluation of maze with a seed for each of `returns`. None is no result yet."""
        given = {"games": ["maze"], "seeds": len(returns), "distribution_mode": mode}
        rules = load_rules("full", {key: (value, "") for key, value in given.items()})
        (code := self.path.with_name("code")).mkdir(exist_ok=True)
        (code / f"{name}.yaml").touch()
        folder, files = EvaluationFolder(self.path / name), select_files(code, 30)
        folder.claim()
        folder.begin(EvaluationPlan.of(files, rules, f"{name}.yaml"), files, None)
        facts = {"game": "maze", "score_range": score_range("maze", mode), "provenance": {}}
        facts |= {"verdict": verdict, "training": Usage(steps=2 * BATCH)}
        for seed, value in enumerate(returns):
            if value is not None:
                folder.write_result(GameResult(seed=seed, returns=[value], **facts))
        return folder

    def sections(self, renames=(), order=()):
        """Load everything. The notes are left in `self.notes`, as one text."""
        found = RunLoader([self.path, self.path], renames)
        sections = make_sections(found, order)
        self.notes = "\n".join([*found.notes, *(n for each in sections for n in each.notes())])
        return sections

    def methods(self, **options):
        (section,) = self.sections(**options)
        return {each.name: each for each in section.methods}


@pytest.fixture
def results(tmp_path):
    return Results(tmp_path / "all")
