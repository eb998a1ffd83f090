"""Requests a second that the server answers for 32 clients, against its own health route under the same load.

Each request asks for 100 two-class tasks about one node. The clients are coroutines on plain sockets, which cost little
beside the server. They share the machine with it.
"""

import asyncio
import json
import tempfile
import time
from functools import partial
from pathlib import Path

import daily
import harness
import numpy as np

import distgp

CLIENTS = 32
SECONDS = harness.sized(3, 0.3)


def request(route: str, body: dict | None = None) -> bytes:
    content = json.dumps(body) if body else ""
    head = f"{'POST' if body else 'GET'} {route} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {len(content)}\r\n\r\n{content}".encode()


async def client(port: int, requests: list[bytes], until: float) -> int:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    answered = 0
    while time.perf_counter() < until:
        writer.write(requests[answered % len(requests)])
        head = await reader.readuntil(b"\r\n\r\n")
        assert head.startswith(b"HTTP/1.1 200"), head
        await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
        answered += 1
    writer.close()
    return answered


def rate(port: int, requests: list[bytes]) -> float:
    async def load() -> float:
        start = time.perf_counter()
        clients = (client(port, requests[first::CLIENTS], start + SECONDS) for first in range(CLIENTS))
        return sum(await asyncio.gather(*clients)) / (time.perf_counter() - start)

    return asyncio.run(load())


def main() -> None:
    options = harness.arguments(__doc__, pinned=False)
    if options.only not in "Served requests":
        return
    with tempfile.TemporaryDirectory() as scratch:
        store = harness.store_of(options.work, options.dataset, workers=1)
        daily.tuned(Path(scratch), str(store), 100)
        ids = np.random.default_rng(0).integers(distgp.info(store)["nodes"], size=100 * CLIENTS).tolist()
        routes = {
            "one node and 100 tasks": [request("/predict", {"items": [{"id": one}]}) for one in ids],
            "the health route": [request("/health")] * CLIENTS,
        }
        for replicas in (1, 2):
            with daily.serving(Path(scratch, "prompts"), "--replicas", str(replicas)) as (_, port):
                rates = {name: partial(rate, port, requests) for name, requests in routes.items()}
                harness.compare(f"Served requests, --replicas {replicas}", "requests/s", rates, options.rounds)


if __name__ == "__main__":
    main()
