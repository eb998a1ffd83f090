"""Direct connections to a shard.

A training step asks each shard about ten times. As Ray calls, those cost several times what the step itself does, so
Ray only starts shards and tells where they are. A message is a list of JSON values and arrays; nothing is unpickled.
"""

import hmac
import json
import math
import secrets
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

#: How long a peer may be silent before the other side looks into it.
SILENCE_SECONDS = 5


class Address(NamedTuple):
    host: str
    port: int
    #: Opens a connection. It is handed out through Ray alone, and differs for each life of a shard.
    secret: bytes


def listen(host: str) -> socket.socket:
    """On a free port of this one address."""
    return socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


def connect(address: Address) -> socket.socket:
    line = socket.create_connection((address.host, address.port), SILENCE_SECONDS)
    line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    line.sendall(address.secret)
    return line


def send(line: socket.socket, values: Sequence[Any]) -> None:
    described = [{"type": v.dtype.str, "shape": v.shape} if isinstance(v, np.ndarray) else v for v in values]
    head = json.dumps(described).encode()
    arrays = (np.ascontiguousarray(v).reshape(-1).view(np.uint8) for v in values if isinstance(v, np.ndarray))
    rest = [memoryview(len(head).to_bytes(4, "big") + head), *(array.data for array in arrays)]
    while rest:
        sent = line.sendmsg(rest)
        while rest and sent >= len(rest[0]):
            sent -= len(rest.pop(0))
        if sent:
            rest[0] = rest[0][sent:]


def receive(line: socket.socket, on_silence: Callable[[], None] | None = None) -> list[Any]:
    """The next message. On each time-out `on_silence` is called, and may raise to end the wait."""
    head = _read(line, int.from_bytes(_read(line, 4, on_silence).data, "big"), on_silence)
    values = json.loads(head.tobytes())
    for number, value in enumerate(values):
        if isinstance(value, dict):
            size = np.dtype(value["type"]).itemsize * math.prod(value["shape"])
            values[number] = _read(line, size, on_silence).view(value["type"]).reshape(value["shape"])
    return values


def _read(line: socket.socket, size: int, on_silence: Callable[[], None] | None = None) -> np.ndarray:
    content = np.empty(size, np.uint8)
    rest = content.data
    while len(rest):
        try:
            count = line.recv_into(rest)
        except TimeoutError as error:
            if on_silence is None or error.errno:  # with a number, it is TCP that has given up
                raise
            on_silence()
            continue
        if not count:
            raise ConnectionError("the connection was closed")
        rest = rest[count:]
    return content


def serve(host: str, answer: Callable[[list[Any]], Sequence[Any]]) -> Address:
    """Answer messages for as long as this process lives, with one thread for each connection."""
    listener, secret = listen(host), secrets.token_bytes(32)

    def attend(line: socket.socket) -> None:
        with line, suppress(OSError):
            line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # ends the thread of a lost host
            line.settimeout(12 * SILENCE_SECONDS)
            if hmac.compare_digest(_read(line, len(secret)).tobytes(), secret):
                line.settimeout(None)
                while True:
                    send(line, answer(receive(line)))

    def accept() -> None:
        while True:
            with suppress(ConnectionError):
                threading.Thread(target=attend, args=(listener.accept()[0],), daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    return Address(host, listener.getsockname()[1], secret)
