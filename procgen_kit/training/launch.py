"""Train a run to its end. Ray is started only for env runners, or joined at an address."""

import traceback
from contextlib import ExitStack, chdir, closing
from dataclasses import replace

import ray

from evaluator.documents.errors import Failure
from evaluator.limits.capacity import count_cpus
from procgen_kit.cluster.nodes import (
    hide_unreserved_gpus,
    largest,
    live_nodes,
    remote_without_retries,
)
from procgen_kit.cluster.session import ray_session
from procgen_kit.learning.execution.gpu_check import wanted_gpu_share
from procgen_kit.learning.execution.hardware import MAX_THREADS, choose_threads
from procgen_kit.notes import record_notes_in, recording_notes
from procgen_kit.plugins.scan import Diverged, locate_error, located_failure
from procgen_kit.runs.monitor import fail_run
from procgen_kit.runs.spec import RunSpec
from procgen_kit.streams import redirect, redirected
from procgen_kit.training.loop import train_to_limit
from procgen_kit.training.run import TrainingRun
from procgen_kit.training.watchdog import watched


def train(spec: RunSpec, ray_address: str | None = None, debug: bool = False) -> None:
    """Train to a limit, or raise `TrainingFailed`. Call it under `supervise`, unless `debug`.

    With `debug`, output is not redirected to the run's logs, and errors keep their tracebacks.
    """
    submission = spec.registry.submission
    try:
        with ExitStack() as stack:
            stack.enter_context(recording_notes(spec.run.notes_file))
            if not debug:
                stack.enter_context(redirected(spec.run.output_log, spec.run.errors_log))
                stack.enter_context(watched(spec))
                stack.enter_context(chdir(submission))  # For plugins' relative paths.
            if ray_address or spec.remote_runners:  # Env runners need none of Ray's GPUs.
                wandb = bool(spec.experiment.wandb)
                stack.enter_context(ray_session(ray_address, submission, count_cpus(), 0, wandb))
            if ray_address:
                _train_on_cluster(spec)
            else:
                _train_here(spec)
    except (Exception, SystemExit) as error:
        with spec.run.errors_log.open("a") as log:
            traceback.print_exc(file=log)
        failure = fail_run(
            spec.run, locate_error(error, submission), diverged=isinstance(error, Diverged)
        )
        if debug and not isinstance(error, Failure):
            raise
        raise failure from None


def _train_here(spec: RunSpec) -> None:
    with closing(TrainingRun(spec)) as run:
        train_to_limit(run)


def _train_on_cluster(spec: RunSpec) -> None:
    node = largest(live_nodes())  # Ray never schedules a task that fits on no single node.
    settings = spec.experiment.config
    gpus = min(wanted_gpu_share(settings), node.gpus)
    cpus = choose_threads(settings, node.cpus).network
    if gpus and settings.num_cpus_for_main_process == "auto":  # The engine can use the GPU's vCPUs.
        cpus = max(1, min(node.cpus // node.gpus, MAX_THREADS))
    task = remote_without_retries(_train_in_worker, num_cpus=cpus, num_gpus=gpus, max_calls=1)
    pending = task.remote(replace(spec, threads=cpus))
    try:
        while not ray.wait([pending], timeout=0.2)[0]:  # Signal handlers run between the waits.
            pass
        failure = ray.get(pending)
    except ray.exceptions.RayError as error:
        raise Failure(
            "the training process died on the cluster. The usual causes are a lost node and a "
            "lack of memory: try a smaller batch."
        ) from error
    if failure:
        raise failure


def _train_in_worker(spec: RunSpec) -> Failure | None:
    """Train, and return any error's message and location, which only this process knows."""
    redirect(spec.run.output_log, spec.run.errors_log)
    record_notes_in(spec.run.notes_file)
    hide_unreserved_gpus()
    try:
        _train_here(spec)
    except Exception as error:
        traceback.print_exc()
        return located_failure(error, spec.registry.submission)
    return None
