"""The client side of the env server, with the same interface as the local engine."""

import json
import math
import os
import platform
import socket
import struct
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evaluator.documents.errors import Failure
from evaluator.games import interface
from evaluator.games.interface import Budget, BudgetSpent, Games, GameSource, RuleBroken
from evaluator.games.library import SERVER_VARIABLE
from evaluator.games.settings import GameSettings
from evaluator.proxy import protocol
from evaluator.proxy.protocol import MAX_MESSAGE, MessageKind, SharedBuffer, SpinWait, Terms, header

_STEP, _OK = header(MessageKind.STEP), header(MessageKind.OK)
_STRONG_MEMORY_ORDER = platform.machine() == "x86_64"  # Needed to poll shared memory safely.
_CLOSED_MESSAGE = "the connection to the env server is closed."


class Connection:
    def __init__(self, address: str | Path | None = None) -> None:
        if not (address := address or os.environ.get(SERVER_VARIABLE)):
            raise Failure(f"{SERVER_VARIABLE} is not set: run this under `procgen-kit debug`.")
        self._owner_pid = os.getpid()
        self.reply_pending = False
        """Whether the last reply, known to be OK, is still unread in the socket."""
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        try:
            with protocol.short_path(Path(address)) as path:
                self._socket.connect(path)
        except OSError as error:
            raise Failure(f"cannot reach the env server at {address}: {error.strerror}.") from None

    def send(self, request: bytes) -> None:
        if os.getpid() != self._owner_pid:  # Parent and child would read each other's replies.
            raise Failure("this env was opened before a fork. Open one in each process instead.")
        try:
            self._socket.send(request)
            if self.reply_pending:  # Read it now, while the server handles the new request.
                self.reply_pending = False
                self._socket.recv(len(_OK))
        except OSError:
            raise Failure(_CLOSED_MESSAGE) from None

    def receive(self) -> Any:
        try:
            reply = self._socket.recv(MAX_MESSAGE)
        except OSError:
            raise Failure(_CLOSED_MESSAGE) from None
        return None if reply == _OK else _parse_reply(reply)

    def ask(self, kind: MessageKind) -> Any:
        self.send(header(kind))
        return self.receive()

    def open(self, count: int, slots: int | None, requested: dict[str, Any]) -> SharedBuffer:
        self.send(protocol.message(MessageKind.OPEN, count=count, slots=slots, settings=requested))
        reply, descriptors, _, _ = socket.recv_fds(self._socket, MAX_MESSAGE, 1)
        _parse_reply(reply)
        try:
            return SharedBuffer(descriptors[0], count)
        finally:
            os.close(descriptors[0])

    def close(self) -> None:
        self._socket.close()


def _parse_reply(reply: bytes) -> Any:
    if not reply:
        raise Failure(_CLOSED_MESSAGE)
    if reply[1] == MessageKind.SPENT:
        raise BudgetSpent("The step or time budget is used up. Save a checkpoint now and exit.")
    body = json.loads(reply[2:])
    if reply[1] != MessageKind.OK:
        raise (RuleBroken if reply[1] == MessageKind.BROKEN else Failure)(body["why"])
    return body


class RemoteSource(GameSource):
    """Opens envs in the env server. The server's counters, not these, determine the score."""

    def __init__(
        self,
        step_limit: float = math.inf,
        slots: int | None = None,
        address: str | Path | None = None,
    ) -> None:
        """`slots` is the total number of envs of a rollout that opens them in several calls."""
        super().__init__(step_limit)
        self.address, self.declared_slots = address, slots
        self._connection = Connection(address)
        hello = self._connection.ask(MessageKind.HELLO)
        self.terms = Terms(**hello["terms"])
        self.engine_sha256: str = hello["engine_sha256"]

    def budget(self) -> Budget:
        left = self._connection.ask(MessageKind.BUDGET)
        steps = math.inf if left["steps"] is None else left["steps"]
        return Budget(min(steps, super().budget().steps), left["seconds"])

    def close(self) -> None:
        super().close()
        self._connection.close()

    def _open(self, settings: GameSettings, count: int) -> "RemoteGames":
        return RemoteGames(self, settings, count)


class RemoteGames(Games):
    def __init__(self, source: RemoteSource, requested: GameSettings, count: int) -> None:
        """The server chooses the settings, and records any `requested` values that it ignored."""
        super().__init__(source, source.terms.game, count)
        self.connection = Connection(source.address)
        self._buffer = self.connection.open(count, source.declared_slots, requested.model_dump())
        self._pack = struct.Struct(f"<{count}i").pack
        self._spin_wait = SpinWait()
        self._last_counter = 0
        self.frames = self._buffer.frames
        self.live = self._buffer.live
        """A mask of the envs whose episodes are still scored. All True in training."""

    def reset(self) -> NDArray[np.uint8]:
        self.connection.ask(MessageKind.RESET)
        return self.frames

    def close(self) -> None:
        self.connection.close()

    def _send(self, actions: NDArray[np.integer]) -> None:
        try:
            packed = self._pack(*actions.tolist())
        except struct.error:  # An action overflows int32. Send -1, which the server also rejects.
            packed = self._pack(*[-1] * self.count)
        self._last_counter = self._buffer.step_counter[0]
        self.connection.send(_STEP + packed)

    def _step_is_ready(self) -> bool:
        return self._buffer.step_counter[0] != self._last_counter

    def _receive(self) -> interface.StepResult:
        if _STRONG_MEMORY_ORDER and self._spin_wait.spin(self._step_is_ready):
            self.connection.reply_pending = True
        else:
            self.connection.receive()
        rewards, ends = self._buffer.rewards.copy(), self._buffer.ends.copy()
        return interface.StepResult(self.frames, rewards, ends)
