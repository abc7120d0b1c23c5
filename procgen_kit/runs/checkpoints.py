"""Write, read and choose checkpoints.

A checkpoint is one `.npz` file of arrays and JSON, so loading it runs no pickled code.
"""

import json
import math
import secrets
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from evaluator.documents.document import Document
from evaluator.documents.errors import Failure, InputError
from evaluator.documents.parser import as_document
from evaluator.documents.storage import Format, atomic_file
from procgen_kit.experiment.experiment import RolloutSettings
from procgen_kit.experiment.file import with_overrides
from procgen_kit.experiment.settings import AlgorithmSettings
from procgen_kit.runs.folder import RunFolder, find_checkpoint, steps_of
from procgen_kit.runs.metrics import read_metrics

CHECKPOINT = Format("procgen-kit checkpoint", 1)
REPLAY_DATA = Format("procgen-kit replay data", 1)
T = TypeVar("T")
_INDEX = "index.json"
_CHECKPOINT_FIX = "Name a run's `step-*.npz` file. To use the previous one, move this file away."
_MAX_INFLATION, _ALWAYS_ALLOWED = 10, 2 * 10**6
_COMPRESSIONS = {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}
_SIGNS_OF_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError),
    # An array's header is in Python's syntax.
    *(SyntaxError, TokenError, OverflowError, LookupError, TypeError, ValueError),
)


class StoredOnce:
    """Arrays that never change, such as a replay buffer's batch, to put in a `state_dict`.

    They are written once, to the run's `replay/` folder, and checkpoints hold only their name.
    Only the latest checkpoint's are kept, and only a resumed run gets them back.
    """

    def __init__(self, value: Any) -> None:
        self.name = secrets.token_hex(8)
        self._value = value
        self._path: Path | None = None

    @classmethod
    def named(cls, name: str, folder: Path | None = None) -> "StoredOnce":
        stored = cls(None)
        stored.name = name
        stored._path = folder and folder / f"{int(name, 16):016x}.npz"
        return stored

    @property
    def exists(self) -> bool:
        return self._value is not None or bool(self._path and self._path.exists())

    @property
    def value(self) -> Any:
        if self._value is None and self._path:
            with _open_archive(self._path, "Delete it to resume without it.") as archive:
                index = REPLAY_DATA.unstamp(_read_index(archive), self._path)
                self._value = _decode(index["state"], _array_reader(archive), None)
        return self._value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StoredOnce) and other.name == self.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __deepcopy__(self, memo: Any) -> "StoredOnce":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """An env runner is sent only the name."""
        return StoredOnce.named, (self.name,)


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's metadata. Only `state()` loads the arrays and imports torch."""

    path: Path
    name: str
    experiment: dict[str, Any]
    steps: int
    _state: Any

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        with _open_archive(path) as archive:
            if archive.testzip():
                raise zipfile.BadZipFile
            index = CHECKPOINT.unstamp(_read_index(archive), path)
            match index:
                case {
                    "name": str(name),
                    "steps": int(steps),
                    "state": {"dict": list()} as state,
                    "experiment": {
                        "config": {"framework": str(), "metrics_num_episodes_for_smoothing": int()}
                    },
                } if steps >= 0:
                    experiment = as_document(index["experiment"], str(path)).data
                    return cls(path, name, experiment, steps, state)
            raise ValueError

    def state(self, replay_folder: Path | None = None) -> dict[str, Any]:
        """A `StoredOnce` in the state has its arrays only if they are in `replay_folder`."""
        with _open_archive(self.path) as archive:
            match state := _decode(self._state, _array_reader(archive), replay_folder):
                case {
                    "policy": dict(),
                    "wrappers": dict(),
                    "callbacks": dict(),
                    "tally": {"steps": int(), "seconds": int() | float()},
                }:
                    return state
            raise ValueError


def _read_index(archive: zipfile.ZipFile) -> Any:
    with archive.open(_INDEX) as file:
        return json.loads(file.read(archive.getinfo(_INDEX).file_size))  # No more than is declared.


def _array_reader(archive: zipfile.ZipFile) -> Callable[[str], NDArray[Any]]:
    unread = set(archive.namelist())

    def read_array(key: str) -> NDArray[Any]:
        unread.remove(f"{key}.npy")  # Otherwise one array could be loaded many times.
        with archive.open(f"{key}.npy") as file:
            return _read_array(file, archive.getinfo(file.name).file_size)

    return read_array


def _read_array(file: IO[bytes], size: int) -> NDArray[Any]:
    """NumPy allocates whatever the header declares, so that is first compared with the `size`."""
    npy = np.lib.format
    is_version_1 = npy.read_magic(file) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0)(
        file
    )
    if not 0 <= math.prod(shape) * dtype.itemsize <= size:
        raise ValueError
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)


@contextmanager
def _open_archive(path: Path, fix: str = _CHECKPOINT_FIX) -> Iterator[zipfile.ZipFile]:
    """Check how far the file unpacks, and turn any sign of damage into an `InputError`."""
    try:
        with zipfile.ZipFile(path) as archive:
            members, size = archive.infolist(), path.stat().st_size
            if sum(each.file_size for each in members) > _MAX_INFLATION * size + _ALWAYS_ALLOWED:
                raise InputError(
                    f"{path}: unpacks to over {_MAX_INFLATION} times its size plus "
                    f"{_ALWAYS_ALLOWED // 10**6} MB. Use the file as training wrote it."
                )
            # `zipfile` unpacks the other methods with no regard for the declared size.
            if {each.compress_type for each in members} - _COMPRESSIONS:
                raise zipfile.BadZipFile
            yield archive
    except _SIGNS_OF_DAMAGE:
        raise InputError(f"{path}: damaged, or not a procgen-kit checkpoint. {fix}") from None


def schedule_time(state: dict[str, Any], settings: AlgorithmSettings) -> float:
    """Return a checkpoint's position in its schedules, in the unit that `schedule_by` names."""
    return float((state["tally"] | {"budget": state.get("budget_used", 1)})[settings.schedule_by])


def passes_each_model_option(state: dict[str, Any]) -> bool:
    """Whether a checkpoint's model was given each option that it accepts, or else all or none."""
    return bool(state.get("each_model_option"))


def write_checkpoint(
    path: Path, name: str, experiment: dict[str, Any], steps: int, state: dict[str, Any]
) -> None:
    _write_archive(
        path, CHECKPOINT, {"name": name, "experiment": experiment, "steps": steps}, state
    )


def instances_in(state: Any, kind: type[T]) -> Iterator[T]:
    if isinstance(state, kind):
        yield state
    elif isinstance(state, Mapping | list | tuple):
        for item in state.values() if isinstance(state, Mapping) else state:
            yield from instances_in(item, kind)


def write_stored_once(folder: Path, data: StoredOnce) -> Path:
    if not (path := folder / f"{data.name}.npz").exists() and data.exists:
        _write_archive(path, REPLAY_DATA, {}, data.value)
    return path


def _write_archive(path: Path, format_: Format, index: dict[str, Any], state: Any) -> None:
    arrays: dict[str, NDArray[Any]] = {}
    index = index | {"state": _encode(state, "state", arrays)}
    path.parent.mkdir(exist_ok=True)
    with atomic_file(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(_INDEX, json.dumps(format_.stamp(index)))
        for key, array in arrays.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def _encode(value: Any, where: str, arrays: dict[str, NDArray[Any]]) -> Any:
    """Convert `value` to JSON. A type that JSON lacks becomes a one-key object that names it."""
    import torch

    def store(array: NDArray[Any]) -> str:
        key = where
        while key in arrays:
            key += "'"
        arrays[key] = array
        return key

    match value:
        case torch.Tensor(dtype=torch.bfloat16):
            return {"bf16": store(value.detach().float().cpu().numpy())}
        case torch.Tensor():
            return {"tensor": store(value.detach().cpu().numpy())}
        case np.ndarray() if not value.dtype.hasobject:
            return {"array": store(value)}
        case np.bool_() | np.integer() | np.floating():
            return _encode(value.item(), where, arrays)
        case float() if not math.isfinite(value):
            return {"float": str(value)}
        case None | bool() | int() | float() | str():
            return value
        case StoredOnce():
            return {"stored_once": value.name}
        case list() | tuple():
            items = [_encode(item, f"{where}/{i}", arrays) for i, item in enumerate(value)]
            return items if isinstance(value, list) else {"tuple": items}
        case Mapping():
            pairs = [
                [_encode(key, where, arrays), _encode(item, f"{where}/{key}", arrays)]
                for key, item in value.items()
            ]
            return {"dict": pairs}
    raise Failure(
        f"{where} is a {type(value).__name__}, which a checkpoint cannot hold. Have state_dict() "
        "return numbers, text, arrays and tensors, in lists, tuples and dicts."
    )


def _decode(value: Any, read_array: Callable[[str], NDArray[Any]], replay: Path | None) -> Any:
    import torch

    def decode(item: Any) -> Any:
        return _decode(item, read_array, replay)

    match value:
        case {"bf16": key}:
            return torch.from_numpy(read_array(key)).bfloat16()
        case {"tensor": key}:
            return torch.from_numpy(read_array(key))
        case {"array": key}:
            return read_array(key)
        case {"float": text}:
            return float(text)
        case {"tuple": items}:
            return tuple(decode(items))
        case {"stored_once": name}:
            return StoredOnce.named(name, replay)
        case {"dict": pairs}:
            return {decode(key): decode(item) for key, item in pairs}
        case list():
            return list(map(decode, value))
    return value


class CheckpointRanking:
    """Ranks checkpoints by `balanced_reward_mean` when each was saved. One without it ranks last.

    A run on several games is ranked by `balanced_score`. Rows that lack both keys have only
    `episode_reward_mean`. There, a mean over fewer than `window` episodes may be luck, so it ranks
    below any full window's.
    """

    def __init__(self, window: int, rows: Iterable[dict[str, Any]]) -> None:
        self._window = window
        self._ranks: dict[int, tuple[bool, float]] = {}
        for row in rows:
            self.add(row)

    def add(self, row: dict[str, Any]) -> None:
        if "balanced_reward_mean" in row:
            if (mean := row.get("balanced_score", row["balanced_reward_mean"])) is not None:
                self._ranks[row["timesteps_total"]] = True, mean
        elif (mean := row["episode_reward_mean"]) is not None:
            self._ranks[row["timesteps_total"]] = row["episodes_total"] >= self._window, mean

    def worst_first(self, checkpoints: Iterable[Path]) -> list[Path]:
        """Sort by mean return. A tie goes to the later checkpoint."""

        def rank(path: Path) -> tuple[bool, float, int]:
            return *self._ranks.get(steps_of(path), (False, -math.inf)), steps_of(path)

        return sorted(checkpoints, key=rank)


def select_checkpoints(latest: Path, window: int, settings: RolloutSettings) -> list[Path]:
    """The checkpoints to play from the run that `latest` belongs to, the latest or best first."""
    if settings.checkpoint == "last" and settings.ensemble == 1:
        return [latest]
    run = RunFolder(latest.parent.parent)
    ordered = run.checkpoints()
    if settings.checkpoint == "best":
        if not (run.path / "metrics.jsonl").exists():
            raise InputError(
                f"{run.path}: no metrics.jsonl, which is needed to find the best checkpoint. "
                "Name a checkpoint's file, or add --set rollout.checkpoint=last."
            )
        ranking = CheckpointRanking(window, read_metrics(run.path))
        ordered = ranking.worst_first([*ordered, *run.best_checkpoints()])
    return ordered[::-1][: settings.ensemble]


def checkpoints_at(path: Path, overrides: list[str]) -> tuple[list[Checkpoint], RolloutSettings]:
    """The checkpoints to play for a file or a folder, and their experiment's rollout settings."""
    latest = Checkpoint.open(find_checkpoint(path))
    document = with_overrides(Document(latest.experiment, str(latest.path)), overrides)
    settings = document.section("rollout").read_as(RolloutSettings)
    if path.is_file():
        selecting_keys = ("rollout.checkpoint", "rollout.ensemble")
        if any(each.lower().startswith(selecting_keys) for each in overrides):
            raise InputError(
                f"{path}: this is one checkpoint. To choose among a run's, name its folder."
            )
        return [latest], settings
    window = latest.experiment["config"]["metrics_num_episodes_for_smoothing"]
    return list(map(Checkpoint.open, select_checkpoints(latest.path, window, settings))), settings
