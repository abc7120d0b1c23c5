"""Games that run in the env server, behind the same interface as the engine's."""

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
from evaluator.games.interface import (
    Budget,
    BudgetSpent,
    Games,
    GameSource,
    RuleBroken,
    StepResult,
)
from evaluator.games.library import SERVER_VARIABLE
from evaluator.games.settings import GameSettings
from evaluator.proxy.protocol import (
    MAX_MESSAGE,
    MessageKind,
    SharedBuffer,
    SpinWait,
    header,
    message,
    short_path,
)
from evaluator.proxy.terms import Terms

_STEP, _OK = header(MessageKind.STEP), header(MessageKind.OK)
_SEES_WRITES_IN_ORDER = platform.machine() == "x86_64"
_GONE = "the connection to the env server is closed."


class Connection:
    def __init__(self, address: str | Path | None = None) -> None:
        if not (address := address or os.environ.get(SERVER_VARIABLE)):
            raise Failure(f"{SERVER_VARIABLE} is not set: run this under `procgen-kit evaluate`.")
        self._owner = os.getpid()
        self.unread = False
        """Whether the last reply is known to be OK, and has been left in the socket."""
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        try:
            with short_path(Path(address)) as path:
                self._socket.connect(path)
        except OSError as error:
            raise Failure(f"no env server answers at {address}: {error.strerror}.") from None

    def send(self, request: bytes) -> None:
        if os.getpid() != self._owner:  # Parent and child would take each other's replies.
            raise Failure("this env was opened before a fork. Open one in each process instead.")
        try:
            self._socket.send(request)
            if self.unread:  # Now, while the server is at work.
                self.unread = False
                self._socket.recv(len(_OK))
        except OSError:
            raise Failure(_GONE) from None

    def receive(self) -> Any:
        try:
            reply = self._socket.recv(MAX_MESSAGE)
        except OSError:
            raise Failure(_GONE) from None
        return None if reply == _OK else _body(reply)

    def ask(self, kind: MessageKind) -> Any:
        self.send(header(kind))
        return self.receive()

    def open(self, count: int, slots: int | None, wishes: dict[str, Any]) -> SharedBuffer:
        self.send(message(MessageKind.OPEN, count=count, slots=slots, settings=wishes))
        reply, descriptors, _, _ = socket.recv_fds(self._socket, MAX_MESSAGE, 1)
        _body(reply)
        try:
            return SharedBuffer(descriptors[0], count)
        finally:
            os.close(descriptors[0])

    def close(self) -> None:
        self._socket.close()


def _body(reply: bytes) -> Any:
    if not reply:
        raise Failure(_GONE)
    if reply[1] == MessageKind.SPENT:
        raise BudgetSpent("The steps or the time have run out. Save now, and exit.")
    body = json.loads(reply[2:])
    if reply[1] != MessageKind.OK:
        raise (RuleBroken if reply[1] == MessageKind.BROKEN else Failure)(body["why"])
    return body


class RemoteSource(GameSource):
    """Its counts are a convenience for the agent: the ones that matter are the server's."""

    def __init__(
        self,
        step_limit: float = math.inf,
        slots: int | None = None,
        address: str | Path | None = None,
    ) -> None:
        """`slots` is how many games a rollout will open in all, if not all at once."""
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
    def __init__(self, source: RemoteSource, wishes: GameSettings, count: int) -> None:
        """The server chooses the settings; it notes any `wishes` that it does not meet."""
        super().__init__(source, source.terms.game, count)
        self.connection = Connection(source.address)
        self._board = self.connection.open(count, source.declared_slots, wishes.model_dump())
        self._pack = struct.Struct(f"<{count}i").pack
        self._lookout, self._turn = SpinWait(), 0
        self.frames = self._board.frames
        self.live = self._board.live
        """Which games' episodes still count. In training, all."""

    def reset(self) -> NDArray[np.uint8]:
        self.connection.ask(MessageKind.RESET)
        return self.frames

    def close(self) -> None:
        self.connection.close()

    def _send(self, actions: NDArray[np.integer]) -> None:
        try:
            packed = self._pack(*actions.tolist())
        except struct.error:  # Too large for the wire. It is still the server's to refuse.
            packed = self._pack(*[-1] * self.count)
        self._turn = self._board.turn[0]
        self.connection.send(_STEP + packed)

    def _stepped(self) -> bool:
        return self._board.turn[0] != self._turn

    def _receive(self) -> StepResult:
        if _SEES_WRITES_IN_ORDER and self._lookout.watch(self._stepped):
            self.connection.unread = True
        else:
            self.connection.receive()
        return StepResult(self.frames, self._board.rewards.copy(), self._board.ends.copy())
