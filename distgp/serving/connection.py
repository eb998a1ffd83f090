"""Close the connections of clients that stall, which uvicorn itself would keep open for ever."""

import asyncio
import resource

from uvicorn.protocols.http.h11_impl import H11Protocol

from distgp.serving.messages import CLIENT_SECONDS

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
        self.connections.discard(self)  # at once, so that the next new connection chooses another
        self.transport.abort()  # `close` would wait until the client has read everything
