"""Copy an evaluation's small files into benchmarks/results/, and its best agents into pretrained/.

    .venv/bin/python benchmarks/keep_evaluation.py evaluations/1a2b3c4d benchmarks/results/cpu-1m

Runs that have no result yet are skipped, so the command can be repeated as an evaluation goes on.
To report a one-game evaluation's CPU time, run it under `/usr/bin/time -f "%U %S" -a -o FILE`, and
then move that file into the evaluation's folder as cpu-time.txt.
"""

import argparse
import json
import shutil
from pathlib import Path

from evaluator.judging.digests import digest_of
from evaluator.judging.folder import EVALUATION, EvaluationFolder
from evaluator.judging.results import GameResult, is_conclusive
from evaluator.scoring.statistics import Estimate
from procgen_kit.runs.checkpoints import Checkpoint, write_checkpoint
from procgen_kit.runs.folder import RunFolder
from procgen_kit.runs.metrics import read_metrics

ROOT = Path(__file__).resolve().parents[1]
SOURCES = ROOT / "pretrained/sources.json"
# Users fine-tune the pretrained agents with this recipe, so they must have its network.
DEFAULT_RECIPE = "experiments/cpu.yaml"
STEPS_PER_ROW = 16_384


def keep_evaluation(source: EvaluationFolder, kept: EvaluationFolder) -> None:
    record = source.record()
    if not kept.path.resolve().is_relative_to(ROOT / "benchmarks/results"):
        raise SystemExit(f"{kept.path}: name a folder in benchmarks/results/.")
    # The secret is that of all the submission's evaluations, and benchmarks/ is in each snapshot.
    record = record.model_copy(update={"secret": digest_of(record.secret)})
    if kept.path.exists() and kept.record() != record:
        raise SystemExit(f"{kept.path} holds another evaluation. Name a new folder.")
    kept.path.mkdir(parents=True, exist_ok=True)
    EVALUATION.write(kept.path / "evaluation.json", record.model_dump(mode="json"))
    for file in source.path.glob("cpu-time.txt"):
        shutil.copy(file, kept.path)
    for game, seed in record.plan.pairs:
        if not ((result := source.result(game, seed)) and is_conclusive(result)):
            continue
        folder = source.game(game, seed)
        kept.game(game, seed).mkdir(parents=True, exist_ok=True)
        shutil.copy(folder / "result.json", kept.game(game, seed))
        for run in RunFolder.newest_first(folder / "outputs" / record.name)[:1]:
            copy = RunFolder(kept.path / run.path.relative_to(source.path))
            keep_run(run, copy, record.plan.experiment)
            can_ship = record.plan.experiment == DEFAULT_RECIPE and result.verdict.passed
            if can_ship and run.checkpoints() and beats_pretrained(result):
                ship_agent(Checkpoint.open(run.checkpoints()[-1]), result, kept)


def keep_run(run: RunFolder, copy: RunFolder, experiment: str) -> None:
    """Copy the settings without this machine's paths, how the run ended, and fewer metrics."""
    copy.path.mkdir(parents=True, exist_ok=True)
    for file in run.path.glob("progress.json"):
        shutil.copy(file, copy.path)
    record = run.record() | {"file": experiment}
    if record["started_from"]:
        record["started_from"] = f"checkpoints/{Path(record['started_from']).name}"
    copy.write_record(record)
    rows = {-(-row["timesteps_total"] // STEPS_PER_ROW): row for row in read_metrics(run.path)}
    lines = [f"{json.dumps(row)}\n" for row in rows.values()]
    (copy.path / "metrics.jsonl").write_text("".join(lines))


def pretrained_sources() -> dict[str, str]:
    """Map each game to the kept run from which its pretrained agent comes."""
    return json.loads(SOURCES.read_text()) if SOURCES.exists() else {}


def beats_pretrained(result: GameResult) -> bool:
    if not (source := pretrained_sources().get(result.game)):
        return True
    shipped = json.loads((ROOT / source / "result.json").read_text())
    return Estimate.of(result.returns).mean > Estimate.of(shipped["returns"]).mean


def ship_agent(saved: Checkpoint, result: GameResult, kept: EvaluationFolder) -> None:
    """Write the checkpoint to pretrained/ without its optimiser state, the larger part of it."""
    state = saved.state()
    state["policy"]["optimizers"] = []
    path = SOURCES.with_name(f"{result.game}.npz")
    write_checkpoint(path, saved.name, saved.experiment, saved.steps, state)
    source = kept.game(result.game, result.seed).resolve().relative_to(ROOT)
    sources = pretrained_sources() | {result.game: str(source)}
    SOURCES.write_text(json.dumps(sources, indent=2, sort_keys=True) + "\n")
    print(f"Wrote {path.relative_to(ROOT)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("evaluation", type=Path, help="a folder that --evaluate wrote")
    parser.add_argument("kept", type=Path, help="its new folder, in benchmarks/results/")
    options = parser.parse_args()
    keep_evaluation(EvaluationFolder(options.evaluation), EvaluationFolder(options.kept))
