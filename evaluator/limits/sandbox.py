"""Linux namespaces, through bubblewrap: no network, no other process, and few places to write."""

import functools
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

_BASE = [
    *("bwrap", "--unshare-all", "--die-with-parent", "--as-pid-1", "--cap-drop", "ALL"),
    *("--ro-bind", "/", "/", "--dev", "/dev", "--tmpfs", "/dev/shm", "--proc", "/proc"),
]


@functools.cache
def why_unavailable() -> str | None:
    """None if a sandbox works here. Only a launch can tell: many hosts forbid namespaces."""
    try:
        trial = subprocess.run([*_BASE, "true"], capture_output=True, text=True, timeout=30)
    except FileNotFoundError:
        return "bubblewrap is not installed (sudo apt-get install bubblewrap)"
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    return f"this host refuses namespaces ({trial.stderr.strip()})" if trial.returncode else None


def sandbox_command(
    tmp: Path,
    hidden: Iterable[Path],
    readable: Iterable[Path],
    writable: Iterable[Path],
    gpu: bool = False,
    network: bool = False,
) -> list[str]:
    """A prefix for a command. The host's files are read-only, and `tmp` stands in for /tmp."""
    command = [*_BASE, "--bind", str(tmp), "/tmp"]
    if network:
        command.append("--share-net")
        readable = [*readable, Path("/etc/resolv.conf").resolve()]  # Often a link into /run.
    # The host's services listen on sockets in /run, which a read-only mount leaves usable.
    covered = {path.resolve() for path in (Path("/run"), *hidden) if path.exists()}
    mounts = [(path, ["--tmpfs", str(path)]) for path in covered]
    for path in (Path(sys.prefix), Path(sys.base_prefix), *readable):
        for name in {path, path.resolve()}:
            # The rest of the host is there already.
            if name.exists() and any(name.is_relative_to(top) for top in (Path("/tmp"), *covered)):
                mounts.append((name, ["--ro-bind", str(name), str(name)]))
    mounts += [(path, ["--bind", str(path), str(path)]) for path in writable]
    for _, mount in sorted(mounts, key=lambda each: len(each[0].parts)):  # Outer ones first.
        command += mount
    for path in covered:  # Or they would be memory that nothing counts.
        command += ["--remount-ro", str(path)]
    for device in Path("/dev").glob("nvidia*") if gpu else ():
        command += ["--dev-bind", str(device), str(device)]
    return [*command, "--remount-ro", "/dev", "--"]
