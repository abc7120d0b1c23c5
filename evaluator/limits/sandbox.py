"""A bubblewrap sandbox: no network by default, no view of other processes, few writable folders."""

import functools
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

_BASE = [
    *("bwrap", "--unshare-all", "--die-with-parent", "--as-pid-1", "--cap-drop", "ALL"),
    *("--ro-bind", "/", "/", "--dev", "/dev", "--tmpfs", "/dev/shm", "--proc", "/proc"),
]
_DEVICES = Path("/dev")
_GPU_DEVICES = ("nvidia*", "dxg")  # Under WSL 2, /dev/dxg is the GPU.
# From Ubuntu 23.10 on, AppArmor lets only programs with a profile use user namespaces.
_APPARMOR_ERRORS = ("setting up uid map", "RTM_NEWADDR")
_APPARMOR_FIX = (
    "echo 'abi <abi/4.0>, profile bwrap /usr/bin/bwrap flags=(unconfined) { userns, }' "
    "| sudo tee /etc/apparmor.d/bwrap && sudo systemctl reload apparmor"
)


@functools.cache
def why_unavailable() -> str | None:
    """Launch a test sandbox. Return why it failed (many hosts forbid namespaces), or None."""
    try:
        probe = subprocess.run([*_BASE, "true"], capture_output=True, text=True, timeout=30)
    except FileNotFoundError:
        return "bubblewrap is not installed (sudo apt-get install bubblewrap)"
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    if not probe.returncode:
        return None
    message = probe.stderr.strip()
    if any(error in message for error in _APPARMOR_ERRORS):
        message += f". On Ubuntu 24.04, allow them with `{_APPARMOR_FIX}`"
    return f"this host forbids namespaces ({message})"


def sandbox_command(
    tmp: Path,
    hidden: Iterable[Path],
    readable: Iterable[Path],
    writable: Iterable[Path],
    gpu: bool = False,
    network: bool = False,
) -> list[str]:
    """Return a command prefix that makes the host's files read-only and mounts `tmp` at /tmp."""
    command = [*_BASE, "--bind", str(tmp), "/tmp"]
    if network:
        command.append("--share-net")
        readable = [*readable, Path("/etc/resolv.conf").resolve()]  # Often a symlink into /run.
    # Always hide /run: host services' sockets there stay usable even on a read-only mount.
    hidden = {path.expanduser().resolve() for path in (Path("/run"), *hidden)} - {Path("/")}
    covered = {path for path in hidden if path.is_dir()}
    mounts = [(path, ["--tmpfs", str(path)]) for path in covered]
    for path in filter(Path.is_file, hidden):
        if not any(path.is_relative_to(top) for top in (Path("/tmp"), *covered)):
            mounts.append((path, ["--ro-bind", "/dev/null", str(path)]))
    for path in (Path(sys.prefix), Path(sys.base_prefix), *readable):
        for name in {path, path.resolve()}:
            # Only paths under /tmp or a hidden folder need a mount. The rest are already visible.
            if name.exists() and any(name.is_relative_to(top) for top in (Path("/tmp"), *covered)):
                mounts.append((name, ["--ro-bind", str(name), str(name)]))
    mounts += [(path, ["--bind", str(path), str(path)]) for path in writable]
    for _, mount in sorted(mounts, key=lambda each: len(each[0].parts)):  # Parent folders first.
        command += mount
    for path in covered:  # A writable tmpfs would let the agent use memory that is not counted.
        command += ["--remount-ro", str(path)]
    for pattern in _GPU_DEVICES if gpu else ():
        for device in _DEVICES.glob(pattern):
            command += ["--dev-bind", str(device), f"/dev/{device.name}"]
    return [*command, "--remount-ro", "/dev", "--"]
