"""The env server: `python -m evaluator.proxy.server`, as `serving` starts it.

It reads its orders from standard input, and writes its account to standard output a few times a
second. At the end of its input, which comes too if the judge is killed, it reports and exits.
"""

import functools
import json
import math
import os
import resource
import select
import socket
import sys
import time
from contextlib import suppress
from typing import Any

import numpy as np
from pydantic import ConfigDict, PositiveInt, ValidationError

from evaluator.documents.settings import Settings
from evaluator.games.interface import BudgetSpent, RuleBroken
from evaluator.games.settings import GameSettings
from evaluator.proxy.protocol import (
    ACTION,
    MAX_MESSAGE,
    VERSION,
    MessageKind,
    SpinWait,
    header,
    message,
)
from evaluator.proxy.referee import Referee, Refused, Session
from evaluator.proxy.terms import Terms

_REPORT_EVERY_S = 0.2
_STEP, _OK = header(MessageKind.STEP), header(MessageKind.OK)


class _Opening(Settings):
    model_config = ConfigDict(strict=True)

    count: PositiveInt
    slots: PositiveInt | None = None
    settings: dict[str, Any] | None = None


class Server:
    def __init__(self, listener: socket.socket, referee: Referee) -> None:
        self._listener, self._referee = listener, referee
        self._clients: dict[int, socket.socket] = {}
        self._tables: dict[int, Session] = {}
        self._poll = select.epoll()
        self._poll.register(listener, select.EPOLLIN)
        self._poll.register(sys.stdin, select.EPOLLIN)

    def serve(self) -> None:
        next_report, judge = 0.0, sys.stdin.fileno()
        lookout, look = SpinWait(), functools.partial(self._poll.poll, 0, 32)
        while True:
            if time.monotonic() >= next_report:
                self.report()
                next_report = time.monotonic() + _REPORT_EVERY_S
            ready = lookout.watch(look) or self._poll.poll(_REPORT_EVERY_S)
            for descriptor, events in ready:
                if descriptor in self._clients:
                    self._attend(descriptor, hung_up=bool(events & select.EPOLLHUP))
                elif descriptor != judge:
                    self._accept()
                elif len(ready) == 1:  # Only once all that the agent sent has been read.
                    return

    def report(self) -> None:
        print(self._referee.account().model_dump_json(), flush=True)

    def _accept(self) -> None:
        client, _ = self._listener.accept()
        if len(self._clients) >= 2 * self._referee.terms.max_envs:
            client.close()
            return
        client.setblocking(False)  # An agent that does not read must not stall the server.
        self._clients[client.fileno()] = client
        self._poll.register(client, select.EPOLLIN)

    def _attend(self, descriptor: int, hung_up: bool) -> None:
        client = self._clients[descriptor]
        try:
            request = client.recv(MAX_MESSAGE + 1)
        except OSError:
            request, hung_up = b"", True
        if hung_up and not request:
            self._drop(descriptor)
            return
        reply, attached = self._answer(descriptor, request)
        try:
            socket.send_fds(client, [reply], attached) if attached else client.send(reply)
        except OSError:
            self._drop(descriptor)

    def _answer(self, descriptor: int, request: bytes) -> tuple[bytes, list[int]]:
        began, table = time.monotonic(), self._tables.get(descriptor)
        try:
            if request[:2] == _STEP and table and len(request) == 2 + 4 * table.games.count:
                self._referee.step(table, np.frombuffer(request, ACTION, offset=2))
                self._referee.excuse(time.monotonic() - began)
                return _OK, []
            kind, body = _parse(request)
            if kind == MessageKind.OPEN and not table:
                table = self._tables[descriptor] = self._open(body)
                self._referee.excuse(time.monotonic() - began)
                return message(MessageKind.OK), [table.descriptor]
            return self._answer_question(kind, table), []
        except BudgetSpent:
            return header(MessageKind.SPENT), []
        except Refused as refusal:
            return message(MessageKind.REFUSED, why=str(refusal)), []
        except RuleBroken as broken:
            self._referee.break_rule(str(broken))
            return message(MessageKind.BROKEN, why=str(broken)), []

    def _open(self, body: bytes) -> Session:
        try:
            opening = _Opening.model_validate_json(body)
        except ValidationError:
            raise RuleBroken("a malformed message: OPEN needs a positive `count`.") from None
        return self._referee.open(opening.count, opening.slots, opening.settings or {})

    def _answer_question(self, kind: int, table: Session | None) -> bytes:
        if kind == MessageKind.HELLO:
            terms = self._referee.terms.model_dump()
            return message(
                MessageKind.OK, terms=terms, engine_sha256=self._referee.account().engine_sha256
            )
        if kind == MessageKind.BUDGET:
            steps, seconds = self._referee.budget()
            return message(
                MessageKind.OK, steps=steps if math.isfinite(steps) else None, seconds=seconds
            )
        if kind == MessageKind.RESET and table:
            self._referee.reset(table)
            return _OK
        if kind in (MessageKind.GET_STATE, MessageKind.SET_STATE):
            raise RuleBroken("a game's state was to be saved or loaded, which the rules forbid.")
        raise RuleBroken(f"a malformed message: kind {kind} is unknown, misplaced or misshapen.")

    def _drop(self, descriptor: int) -> None:
        self._poll.unregister(descriptor)
        self._clients.pop(descriptor).close()
        if (table := self._tables.pop(descriptor, None)) and self._referee.leave(table):
            os.close(table.descriptor)


def _parse(request: bytes) -> tuple[int, bytes]:
    if len(request) > MAX_MESSAGE:
        raise RuleBroken(f"an oversized message: the limit is {MAX_MESSAGE:,} bytes.")
    if len(request) < 2 or request[0] != VERSION:
        raise RuleBroken(f"a malformed message: it should begin with {VERSION}, and then its kind.")
    return request[1], request[2:]


def main() -> None:
    orders = json.loads(sys.stdin.readline())
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    listener = socket.socket(fileno=orders["listener"])
    played = GameSettings(**orders["played"])
    server = Server(listener, Referee(Terms(**orders["terms"]), orders["secret"], played))
    with suppress(BrokenPipeError):  # The judge has gone.
        server.serve()
        server.report()


if __name__ == "__main__":
    main()
