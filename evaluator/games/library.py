"""Locate OpenAI's engine, downloading it on first use. Needs no third-party package.

OpenAI's wheels declare Python 3.10 at most and NumPy 1, but they contain a plain C library that
needs neither. They are installed in a separate folder, where pip's resolver ignores them.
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
"""The environment variable in which the judge passes the path of the env server's socket."""
RESUME_VARIABLE = "PROCGEN_KIT_RESUME"
"""The environment variable that the judge sets when it continues an interrupted training."""

_WHEELS = """\
procgen==0.10.7 --hash=sha256:4b594d14e42f0f2166e59a9e294477b906eb99c90c3343b570b7124cbc865f53
gym3==0.3.3 --hash=sha256:bacc0e124f8ce5e1d8a9dceb85725123332954f13ef4e226133506597548838a
"""
_SYSTEM_LIBRARIES = {  # Library name: (Debian package, Fedora package).
    "libglib-2.0.so.0": ("libglib2.0-0", "glib2"),
    "libgthread-2.0.so.0": ("libglib2.0-0", "glib2"),
    "libstdc++.so.6": ("libstdc++6", "libstdc++"),
}


def check_host() -> None:
    """Raise `Failure`, with advice, if OpenAI's prebuilt engine cannot run on this machine."""
    if importlib.util.find_spec("procgen"):
        return
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise Failure(
            f"OpenAI's engine has no usable build for {platform.system()} on {platform.machine()}. "
            "Use x86-64 Linux (WSL 2 works), or build the engine yourself: see docs/setup.md."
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
    """Return the folder that holds the engine for the Python environment at `prefix`."""
    return Path(os.environ.get("PROCGEN_KIT_ENGINE") or prefix / "procgen-engine").absolute()


def fetch(folder: Path) -> None:
    """Download the pinned wheels and install them atomically in `folder`."""
    check_host()
    print(f"Fetching OpenAI's Procgen engine (36 MB) into {folder}", file=sys.stderr)
    try:
        _download(folder)
    except OSError as error:
        problem = f"{folder}: cannot install the engine here ({error.strerror})."
        raise Failure(f"{problem} Name a new folder in PROCGEN_KIT_ENGINE.") from None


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
                f"{pip.stderr}Could not download the engine, which needs pip and a package index. "
                "To install offline, copy the procgen-engine folder from another machine and set "
                "PROCGEN_KIT_ENGINE to its path."
            )
        if not (folder / "procgen").exists():  # Another process may have installed it meanwhile.
            unpacked.rename(folder)


def locate() -> None:
    """Make `procgen` importable. A copy that the user installed is preferred to OpenAI's wheel."""
    if importlib.util.find_spec("procgen"):
        return
    folder = engine_folder(Path(sys.prefix))
    if not (folder / "procgen").exists():
        fetch(folder)
    sys.path.append(str(folder))
    importlib.invalidate_caches()


@functools.cache
def import_quietly(name: str) -> ModuleType:
    """Import a module that imports `gym`, suppressing gym's notice that it is unmaintained."""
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
    """Return the C library's SHA-256. Results record it because builds render different pixels."""
    package = Path(str(load().__file__)).parent
    # A source build is in `.build`, and a wheel's library is in `data/prebuilt`.
    library = max(package.glob("**/libenv.*[ob]"), key=lambda path: "prebuilt" in path.parts)
    return hashlib.sha256(library.read_bytes()).hexdigest()


def initialise_engine() -> None:
    """Open and close one env. The engine then decodes its images: 2 s, once in each process."""
    load().ProcgenGym3Env(1, "coinrun", num_threads=0).close()


def engine_check_command(python: str | Path) -> list[str]:
    """Return a command that fetches and tests the engine. A bad build may crash that process."""
    return [str(python), "-P", "-m", "evaluator.games.library"]


if __name__ == "__main__":
    try:
        initialise_engine()
    except Failure as failure:
        sys.exit(str(failure))
