"""Run the application in this process under uvicorn, and close stalled connections, which uvicorn would keep open."""

import asyncio
import os
import resource
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from distgp.errors import InputError
from distgp.log import logger
from distgp.prediction.predictor import LivePrompts
from distgp.serving.app import build_app
from distgp.serving.messages import CLIENT_SECONDS
from distgp.serving.replicas import further_replicas
from distgp.settings import ServeSettings
from distgp.signals import awaiting_stop

#: The seconds that running requests get after SIGTERM. Kubernetes kills a pod after 30.
GRACE_SECONDS = 25
#: The size of the kernel's send buffer. It is small, so that `Connection` can see the progress of a slow client.
UNSENT_BYTES = 1 << 16
#: Each open connection may hold a body in memory, so their number is bounded even where descriptors are plentiful.
MAX_CONNECTIONS = 1024


def connection_limit() -> int:
    """Return how many connections may be open. Half of the process's file descriptors are left for its arrays."""
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return MAX_CONNECTIONS if descriptors == resource.RLIM_INFINITY else min(MAX_CONNECTIONS, descriptors // 2)


class Connection(H11Protocol):
    """An HTTP connection that is dropped if its client takes too long to send its headers or to read an answer.

    Once too many are open, a new connection takes the place of the one that has waited longest for its client.
    """

    _timer: asyncio.Handle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_waiting()
        if len(self.connections) > connection_limit():
            idle = [one for one in self.connections if isinstance(one, Connection) and one._waits_for_client()]
            min(idle, key=lambda one: one._since)._drop()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._start_waiting()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._timer:
            self._timer.cancel()
        super().connection_lost(exc)

    def _is_in_request(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _waits_for_client(self) -> bool:
        return not self._is_in_request() or self.cycle.more_body or self.transport.get_write_buffer_size() > 0

    def _start_waiting(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._since = self.loop.time()
        self._timer = self.loop.call_later(CLIENT_SECONDS, self._check, self.transport.get_write_buffer_size())

    def _check(self, unsent_before: int) -> None:
        """Keep the connection if its client is reading, or if the application has its request and nothing is unsent."""
        unsent = self.transport.get_write_buffer_size()
        if unsent < unsent_before or (self._is_in_request() and not unsent):
            self._start_waiting()
        else:
            self._drop()

    def _drop(self) -> None:
        self.connections.discard(self)  # Do this at once, so that the next new connection drops another one.
        self.transport.abort()  # `close` would wait until the client has read everything.


def url(host: str, port: int) -> str:
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


def _listener(host: str, port: int, is_shared: bool = False) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, reuse_port=is_shared)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such host"
        raise InputError(f"Cannot listen on {url(host, port)} ({cause}). Choose another --host or --port.") from None


class Server(uvicorn.Server):
    #: Called when it begins to stop, so that its replicas finish their requests at the same time.
    on_stop: Callable[[], None] | None = None

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self.on_stop:
            self.on_stop()
        await super().shutdown(sockets)


def make_server(settings: ServeSettings, token: str | None) -> Server:
    config = uvicorn.Config(
        build_app(LivePrompts(settings.prompts, settings.store), token),
        http=Connection,
        ws="none",
        log_level="warning",
        proxy_headers=False,
        timeout_keep_alive=CLIENT_SECONDS,
        timeout_graceful_shutdown=GRACE_SECONDS,
    )
    return Server(config)


@contextmanager
def listening(settings: ServeSettings, on_stop: Callable[[int, FrameType | None], None]) -> Iterator[socket.socket]:
    """Yield a server's socket, which its replicas may share, and call `on_stop` on SIGTERM or Ctrl-C."""
    with _listener(settings.host, settings.port, (settings.replicas or 1) > 1) as listener, awaiting_stop(on_stop):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, UNSENT_BYTES)
        yield listener


def serve_here(settings: ServeSettings, token: str | None) -> None:
    """Serve prompts on this machine until SIGTERM or Ctrl-C."""
    _listener(settings.host, settings.port).close()  # Report a port that is in use before opening the prompts.
    server = make_server(settings, token)
    with listening(settings, server.handle_exit) as listener:
        settings = settings.model_copy(update={"port": listener.getsockname()[1]})
        with further_replicas(settings, token) as stop_replicas:
            server.on_stop = stop_replicas
            logger.info(f"Serving on {url(settings.host, settings.port)}, with its routes at /docs.")
            server.run([listener])
