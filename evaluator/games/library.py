"""Find OpenAI's build of the engine, fetching it on first need. Standard library only.

Its wheels stop at Python 3.10 and ask for NumPy 1, but they hold a plain C library that needs
neither. So they go in a folder of their own, out of sight of pip's resolver.
"""

import contextlib
import ctypes
import functools
import hashlib
import importlib
import importlib.util
import io
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path
from types import ModuleType

from evaluator.documents.errors import Failure

SERVER_VARIABLE = "PROCGEN_KIT_SERVER"
"""The judge sets this to the env server's socket."""

_WHEELS = """\
procgen==0.10.7 --hash=sha256:4b594d14e42f0f2166e59a9e294477b906eb99c90c3343b570b7124cbc865f53
gym3==0.3.3 --hash=sha256:bacc0e124f8ce5e1d8a9dceb85725123332954f13ef4e226133506597548838a
"""
_SYSTEM_LIBRARIES = {  # The Debian package and the Fedora package of each.
    "libglib-2.0.so.0": ("libglib2.0-0", "glib2"),
    "libgthread-2.0.so.0": ("libglib2.0-0", "glib2"),
    "libstdc++.so.6": ("libstdc++6", "libstdc++"),
}


def check_host() -> None:
    """Refuse, with the fix, a machine on which OpenAI's build cannot run."""
    if importlib.util.find_spec("procgen"):
        return
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise Failure(
            f"OpenAI's engine has no usable build for {platform.system()} on {platform.machine()}. "
            "Use x86-64 Linux (WSL 2 will do), or bring your own build: see docs/setup.md."
        )
    for library, (debian, fedora) in _SYSTEM_LIBRARIES.items():
        try:
            ctypes.CDLL(library)
        except OSError:
            raise Failure(
                f"The engine needs the system library {library}. Install it with "
                f"`sudo apt-get install {debian}` or `sudo dnf install {fedora}`."
            ) from None


def engine_folder(prefix: Path) -> Path:
    """Where the engine is kept for the Python environment at `prefix`."""
    return Path(os.environ.get("PROCGEN_KIT_ENGINE") or prefix / "procgen-engine").absolute()


def fetch(folder: Path) -> None:
    """Download the pinned wheels into `folder`, which appears whole or not at all."""
    check_host()
    print(f"Fetching OpenAI's Procgen engine (36 MB) into {folder}", file=sys.stderr)
    try:
        _download(folder)
    except OSError as error:
        fix = "Name a new folder in PROCGEN_KIT_ENGINE."
        raise Failure(
            f"{folder}: the engine cannot be put here ({error.strerror}). {fix}"
        ) from None


def _download(folder: Path) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        wheels, unpacked = Path(scratch, "wheels.txt"), Path(scratch, "engine")
        wheels.write_text(_WHEELS)
        command = [sys.executable, "-m", "pip", "install", "--no-deps", "--require-hashes"]
        command += ["--python-version=3.10", "--only-binary=:all:"]
        command += [f"--target={unpacked}", f"--requirement={wheels}"]
        pip = subprocess.run(command, capture_output=True, text=True)
        if pip.returncode:
            raise Failure(
                f"{pip.stderr}The engine could not be fetched: that needs pip and a package index. "
                "With no network, copy another machine's procgen-engine folder, and name it in "
                "PROCGEN_KIT_ENGINE."
            )
        if not (folder / "procgen").exists():  # Another process may have got there first.
            unpacked.rename(folder)


def locate() -> None:
    """Make `procgen` importable: the user's own if there is one, and otherwise OpenAI's."""
    if importlib.util.find_spec("procgen"):
        return
    folder = engine_folder(Path(sys.prefix))
    if not (folder / "procgen").exists():
        fetch(folder)
    sys.path.append(str(folder))
    importlib.invalidate_caches()


@functools.cache
def import_quietly(name: str) -> ModuleType:
    """Import a module that imports `gym`, without gym's notice that it is unmaintained."""
    with contextlib.redirect_stderr(io.StringIO()):
        return importlib.import_module(name)


def under_judge() -> bool:
    return bool(os.environ.get(SERVER_VARIABLE))


def load() -> ModuleType:
    if under_judge():
        raise Failure(
            "a local engine is refused under the judge, whose server must count every step. "
            "Open games through BatchedProcgen or ProcgenEnv, inside your env's creator."
        )
    locate()
    return import_quietly("procgen")


@functools.cache
def library_hash() -> str:
    """The SHA-256 of the engine's C library. Builds differ in their pixels, so results name it."""
    package = Path(str(load().__file__)).parent
    # A build from source lies in `.build`, a wheel's in `data/prebuilt`.
    library = max(package.glob("**/libenv.*[ob]"), key=lambda path: "prebuilt" in path.parts)
    return hashlib.sha256(library.read_bytes()).hexdigest()


def trial_command(python: str | Path) -> list[str]:
    """Fetches the engine and opens a game, apart: a build that does not suit the host can crash."""
    return [str(python), "-P", "-m", "evaluator.games.library"]


if __name__ == "__main__":
    try:
        load().ProcgenGym3Env(1, "coinrun", num_threads=0).close()
    except Failure as failure:
        sys.exit(str(failure))
