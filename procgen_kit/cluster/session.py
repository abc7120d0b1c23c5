"""Start an embedded Ray or join a cluster, and clean up its processes and files afterwards."""

import logging
import os
import secrets
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import ray
from ray._private import services
from ray._private.node import Node
from ray.tune.registry import _global_registry

from evaluator.documents.errors import Failure
from procgen_kit.plugins.libraries import worker_variables

_QUIET = {"logging_level": logging.ERROR, "log_to_driver": False}
_WANDB = ("WANDB_API_KEY", "WANDB_BASE_URL", "WANDB_ENTITY", "WANDB_MODE")


@contextmanager
def ray_session(
    address: str | None,
    submission: Path,
    cpus: int,
    gpus: int,
    wandb: bool = False,
    send: list[Path] | None = None,
) -> Iterator[str]:
    """Join the cluster at `address`, or start an embedded Ray with `cpus` and `gpus`.

    Yields a temporary folder for Tune's files. If `send` lists packages, Ray uploads them and the
    submission to the cluster's nodes, which then need no shared folder. With `wandb`, the workers
    get this process's credentials for Weights & Biases.
    """
    older = set(psutil.Process().children(recursive=True))
    on_sigterm = signal.getsignal(signal.SIGTERM)
    with ExitStack() as stack:
        # Restore plugins' registrations on exit: Ray takes them as it starts, then discards them.
        stack.callback(_global_registry._to_flush.update, dict(_global_registry._to_flush))
        scratch = stack.enter_context(_short_scratch_folder())
        with chdir(submission):  # Ray puts its driver's folder first on the workers' path.
            if address:
                _join(address, submission, wandb, send)
            else:
                variables = worker_variables(submission) | {"RAY_TMPDIR": scratch}
                stack.enter_context(mock.patch.dict(os.environ, variables))
                group = stack.enter_context(_self_killing_process_group(scratch))
                _start(scratch, group, cpus, gpus)
        stack.callback(_shut_down, older)
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own handler saves no checkpoint.
        yield scratch


def _join(address: str, submission: Path, wandb: bool, send: list[Path] | None) -> None:
    wanted: dict[str, Any] = {"env_vars": worker_variables(submission)}
    if wandb:
        wanted["env_vars"] |= {name: os.environ[name] for name in _WANDB if name in os.environ}
    if send is not None:
        del wanted["env_vars"]["PYTHONPATH"]
        wanted |= {"working_dir": str(submission), "py_modules": list(map(str, send))}
    try:
        with mock.patch.dict(os.environ, RAY_RUNTIME_ENV_IGNORE_GITIGNORE="1"):
            ray.init(address, runtime_env=wanted, **_QUIET)
    except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise Failure(
            f"--ray-address {address}: could not join a Ray cluster there ({error}). "
            "Check the address, or leave the flag out to use this machine."
        ) from None


@contextmanager
def _self_killing_process_group(scratch: str) -> Iterator[int]:
    """A process group that is killed when this block or this process ends, even by `kill -9`.

    Some of Ray's processes would otherwise outlive their driver by over a minute. A separate group
    also keeps Ray running when `timeout` sends SIGTERM to the command's group, so a run can save.
    """
    at_end_of_input = ["sh", "-c", 'read -r _; rm -rf -- "$0"; kill -KILL 0', scratch]
    with subprocess.Popen(at_end_of_input, stdin=subprocess.PIPE, process_group=0) as leader:
        yield leader.pid


def _start(scratch: str, group: int, cpus: int, gpus: int) -> None:
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex())  # Else Ray writes one in ~/.ray.
    plain_prefix = Path(scratch, "python")
    plain_prefix.symlink_to(sys.prefix)

    def launch(command: list[str], **options: Any) -> subprocess.Popen[bytes]:
        # Ray passes the path of Python to bash unquoted, and hangs if the path needs quoting.
        if not _needs_no_quoting(sys.prefix):
            escaped = sys.prefix.replace('"', '\\"')
            for spelling in (sys.prefix, escaped):
                command = [word.replace(spelling, str(plain_prefix)) for word in command]
        return subprocess.Popen(command, process_group=group, **options)

    # Only a cluster needs these three processes, each of which costs start-up time and memory.
    unneeded = {f"start_{name}": mock.DEFAULT for name in ("monitor", "log_monitor", "api_server")}
    with mock.patch.object(services, "ConsolePopen", launch), mock.patch.multiple(Node, **unneeded):
        try:
            ray.init(
                "local",
                num_cpus=cpus,
                num_gpus=gpus,
                include_dashboard=False,
                object_store_memory=100 * 2**20,  # Env runners send a batch in small chunks.
                _temp_dir=scratch,
                **_QUIET,
            )
        except Exception as error:  # Ray's start-up time-outs are plain `Exception`s.
            ray.shutdown()
            why = str(error).strip().partition("\n")[0] or type(error).__name__
            raise Failure(
                f"Ray failed to start ({why:.200}). The usual cause is a busy machine: try again."
            ) from error


def _short_scratch_folder() -> tempfile.TemporaryDirectory[str]:
    """Ray creates Unix sockets deep in this folder, and a socket's path must fit in 107 bytes."""
    parent = tempfile.gettempdir()
    short = parent if len(os.fsencode(parent)) <= 24 and _needs_no_quoting(parent) else "/tmp"
    return tempfile.TemporaryDirectory(prefix="ray-", dir=short, ignore_cleanup_errors=True)


def _needs_no_quoting(path: str) -> bool:
    return shlex.quote(path) == path


def _shut_down(older: set[psutil.Process]) -> None:
    """Shut Ray down, and kill what remains: its exiting workers and plugins' child processes."""
    started = set(psutil.Process().children(recursive=True)) - older
    ray.shutdown()
    for process in started:
        with suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(started, timeout=1)
