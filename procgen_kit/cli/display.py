"""Show progress: a bar on a terminal, and plain lines elsewhere."""

import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self, TextIO

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from evaluator.documents.text import format_duration
from procgen_kit.experiment.experiment import Experiment
from procgen_kit.reports.evaluations import LiveTable
from procgen_kit.runs.monitor import Progress
from procgen_kit.runs.spec import RunSpec
from procgen_kit.streams import open_output

_PLAIN_EVERY_S = 10.0
_RAY_MARKERS = (":actor_name:", ":task_name:", ":job_id:")  # Lines for Ray's log monitor.


def plain_console(file: TextIO | None = None) -> Console:
    """A console that prints users' text literally: brackets and colons are not read as markup."""
    return Console(file=file, markup=False, highlight=False, emoji=False, soft_wrap=True)


def print_report(parts: Iterable[RenderableType]) -> None:
    console = plain_console()
    console.width = max(console.width, 200)  # Let a table overflow rather than cut figures.
    for part in parts:
        console.print(part)


class ProgressDisplay:
    """Shows status lines on a duplicate of stdout or stderr, so it survives their redirection."""

    def __init__(self, plain: bool = False, on_stderr: bool = False) -> None:
        sys.stdout.flush()
        self._file = open_output(os.dup(2 if on_stderr else 1))
        self._console = plain_console(self._file)
        self._live = None
        if self._console.is_interactive and not plain:
            streams: Any = {"redirect_stdout": False, "redirect_stderr": False}
            self._live = Live(console=self._console, transient=True, **streams)
        self._printed_at = time.monotonic()
        self._status = self._topic = ""

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._live:
            self._live.stop()
        self._file.close()

    def say(self, line: str) -> None:
        self._console.print(line)

    def show(self, done: float | None, status: str, topic: str = "") -> None:
        """Show a bar and `status`. Without a terminal, print every 10 s and on a new `topic`."""
        row = Table.grid(padding=(0, 1))
        row.add_row(ProgressBar(1, done or 0, width=12, pulse=done is None), Text(status))
        self.show_either(row, status, topic)

    def show_runs(self, table: LiveTable) -> bool:
        """Print each run that has just finished, and show the others. Return whether any has."""
        for line in (finished := list(table.newly_finished())):
            self.say(line)
        self.show_either(*table.render())
        return bool(finished)

    def show_either(self, live_view: RenderableType, status: str, topic: str = "") -> None:
        """Show `live_view` on a terminal, and print `status` anywhere else."""
        if self._live:
            self._live.update(live_view)
            return
        due = topic != self._topic or time.monotonic() - self._printed_at >= _PLAIN_EVERY_S
        if due and status != self._status:  # Do not repeat a line at a debugger's prompt.
            self._printed_at, self._status, self._topic = time.monotonic(), status, topic
            self.say(status)


def describe(progress: Progress, experiment: Experiment) -> tuple[float | None, str]:
    """The finished fraction of the run (None if unknown), and its status line."""
    if progress.phase == "starting":
        return None, "Starting"
    stop = experiment.stop
    limit = f"/{stop.timesteps_total:,}" if stop.timesteps_total else ""
    parts = [f"{progress.steps:,}{limit} steps", f"{progress.phase} {progress.phase_done:.0%}"]
    if progress.steps_per_second:
        parts.append(f"{progress.steps_per_second:,.0f} steps/s")
    if progress.score is not None:
        parts.append(f"return {progress.mean_return:.2f}, score {progress.score:.3f}")
    if progress.seconds_left is None:
        return None, " | ".join(parts)
    parts.append(f"{format_duration(progress.seconds_left)} left")
    return progress.seconds / (progress.seconds + progress.seconds_left), " | ".join(parts)


@contextmanager
def showing_progress(spec: RunSpec, display: ProgressDisplay) -> Iterator[None]:
    """Show the run's progress and the new lines of its `output.log`, from a thread."""
    run = spec.run
    finished = threading.Event()
    run.output_log.touch()

    def watch(position: int) -> None:
        last = False
        while not last:
            last = finished.wait(0.2)
            lines, position = _new_lines(run.output_log, position)
            for line in lines:
                if not line.startswith(_RAY_MARKERS):
                    display.say(line)
            progress = Progress.read(run)
            if progress.phase not in ("stopped", "failed"):
                topic = "starting" if progress.phase == "starting" else "training"
                display.show(*describe(progress, spec.experiment), topic)

    thread = threading.Thread(target=watch, args=(run.output_log.stat().st_size,), daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()


def _new_lines(path: Path, position: int) -> tuple[list[str], int]:
    with path.open("rb") as file:
        file.seek(position)
        whole_lines, newline, _ = file.read().rpartition(b"\n")
    return whole_lines.decode(errors="replace").splitlines(), position + len(whole_lines + newline)
