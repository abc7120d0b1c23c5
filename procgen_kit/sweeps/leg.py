"""One run's part of one stage. It can be begun again at any point, and repeats no saved work."""

import os
import shutil
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import yaml

from evaluator.documents.document import Document
from evaluator.documents.errors import InputError
from evaluator.documents.settings import Settings
from evaluator.documents.storing import Format
from procgen_kit.experiment.experiment import Experiment, Stop, check
from procgen_kit.plugins.blame import blame
from procgen_kit.plugins.catalogue import Catalogue
from procgen_kit.rllib.environment import before_importing_ray
from procgen_kit.rllib.job import Job
from procgen_kit.runs.checkpoints import Checkpoint
from procgen_kit.runs.choosing import chosen
from procgen_kit.runs.folder import RunFolder
from procgen_kit.runs.logs import redirect
from procgen_kit.runs.metrics import read_metrics
from procgen_kit.runs.progress import Progress
from procgen_kit.runs.pulse import INTERRUPTED
from procgen_kit.runs.starting import Start
from procgen_kit.sweeps.plan import Plan, Point
from procgen_kit.sweeps.record import Outcome
from procgen_kit.sweeps.storage import Storage, storage_at

OUTCOME = Format("procgen-kit outcome", 1)
_LOCK_WAIT_S = 120  # A lost node's worker can outlive the news of its loss.


class Leg(Settings):
    name: str
    trial: str
    run: str
    stage: int
    experiment: dict[str, Any]
    episodes: int
    """To play at its end."""
    came_from: str | None
    """Under PBT only: the trial whose state it starts from."""

    @classmethod
    def all_of(
        cls, plan: Plan, trial: str, point: Point, stage: int, came_from: str
    ) -> list["Leg"]:
        legs = []
        for game, seed in plan.pairs:
            document, last = plan.one_run(point, game, seed), stage == plan.stages
            if not last:
                stop = document.section("stop").read_as(Stop)
                steps = stop.timesteps_total or 0
                if seconds := stop.time_total_s:
                    document = document.replacing(
                        ["stop", "time_total_s"], seconds * stage / plan.stages
                    )
                document = document.replacing(
                    ["stop", "timesteps_total"], steps * stage // plan.stages
                )
            legs.append(
                cls(
                    name=plan.name,
                    trial=trial,
                    run=f"{game}-{seed}",
                    stage=stage,
                    experiment=document.data,
                    episodes=plan.sweep.episodes if last else 0,
                    came_from=came_from if plan.sweep.method == "pbt" else None,
                )
            )
        return legs

    @property
    def key(self) -> str:
        return f"runs/{self.trial}/{self.run}"

    def kept_at(self, trial: str, stage: int) -> str:
        return f"stages/{trial}/{stage}/{self.run}"


Guard = Callable[[RunFolder], AbstractContextManager[Any]]


def run_leg(
    leg: Leg, place: str, submission: Path | None, cpus: int, guard: Guard = nullcontext
) -> Outcome | None:
    """Call it in a process of its own, whose output it takes. None if it was asked to stop."""
    before_importing_ray()
    os.chdir(submission := submission or Path.cwd())
    storage = storage_at(place)
    with storage.working_in(leg.key) as folder, _locked(run := RunFolder(folder)), guard(run):
        if leg.came_from:
            _take_over(leg, run, storage)
        if not (outcome := stored_outcome(leg, folder)) or outcome.failure:
            redirect(run.output_log, run.errors_log)
            try:
                outcome = _train(leg, run, Catalogue(submission), cpus)
            except Exception as error:
                traceback.print_exc()
                outcome = Outcome(failure=blame(error, submission))
            if outcome:
                content = {"leg": leg.model_dump(mode="json"), **outcome.model_dump()}
                OUTCOME.write(folder / "outcome.json", content)
        if leg.came_from and outcome and not outcome.failure:
            storage.store(folder, leg.kept_at(leg.trial, leg.stage))
            storage.remove(leg.kept_at(leg.trial, leg.stage - 2))
    return outcome


def stored_outcome(leg: Leg, folder: Path) -> Outcome | None:
    if not (path := folder / "outcome.json").exists():
        return None
    stored = OUTCOME.read(path)
    return Outcome(**stored) if stored.pop("leg") == leg.model_dump(mode="json") else None


@contextmanager
def _locked(run: RunFolder) -> Iterator[None]:
    deadline = time.monotonic() + _LOCK_WAIT_S
    with ExitStack() as stack:
        while True:
            try:
                stack.enter_context(run.locked())
                break
            except InputError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.5)
        yield


def _take_over(leg: Leg, run: RunFolder, storage: Storage) -> None:
    """Become the run that it comes from, history and all, unless this very leg has begun here."""
    mark, own = run.path / "leg.txt", leg.model_dump_json()
    if mark.exists() and mark.read_text() == own:
        return
    identity = (run.path / "wandb-id").read_text() if (run.path / "wandb-id").exists() else None
    for path in (each for each in run.path.iterdir() if each.name != ".lock"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    if leg.stage > 1:
        storage.fetch(leg.kept_at(str(leg.came_from), leg.stage - 1), run.path)
    if identity:
        (run.path / "wandb-id").write_text(identity)
    mark.write_text(own)


def _train(leg: Leg, run: RunFolder, catalogue: Catalogue, cpus: int) -> Outcome | None:
    started, file = time.time(), run.path / "experiment.yaml"
    file.write_text(yaml.safe_dump({leg.name: leg.experiment}, sort_keys=False))
    document = Document(leg.experiment, str(file))
    experiment = check(
        leg.name, document.replacing(["config", "num_cpus_for_main_process"], cpus), catalogue
    )
    from procgen_kit.rllib.training import train_here

    last, seed = next(reversed(run.checkpoints()), None), experiment.config.seed or 0
    Start(file, experiment, run, seed, [], Checkpoint.open(last) if last else None, []).record(
        started
    )
    train_here(Job(experiment, catalogue.submission, run, seed, started, last))
    if (progress := Progress.read(run)).reason == INTERRUPTED:
        return None
    if leg.episodes:
        return Outcome(steps=progress.steps, score=_played(leg, run, experiment, catalogue))
    return Outcome(steps=progress.steps, score=_latest_score(run, experiment))


def _latest_score(run: RunFolder, experiment: Experiment) -> float:
    """On unseen levels, if the experiment tests on them. With no episode ended, the least."""
    rows, limits = read_metrics(run.path), experiment.config.env_config.score_range
    scored = [row["evaluation"] for row in rows if "evaluation" in row] or rows
    score = scored[-1]["score"] if scored else None
    return limits.score(limits.return_min) if score is None else float(score)


def _played(leg: Leg, run: RunFolder, experiment: Experiment, catalogue: Catalogue) -> float:
    from procgen_kit.rllib.playing import Play, roll_out

    window, how = experiment.config.metrics_num_episodes_for_smoothing, experiment.rollout
    checkpoints = [Checkpoint.open(each) for each in chosen(run.checkpoints()[-1], window, how)]
    play = Play(leg.episodes, experiment.config.seed or 0, how.temperature)
    rollout = roll_out(checkpoints, [], catalogue, play)
    (run.path / "rollouts").mkdir(exist_ok=True)
    rollout.write(run.path / "rollouts" / f"sweep-{rollout.trained_steps}.json")
    return rollout.score.mean
