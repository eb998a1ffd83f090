"""The middleware that authorises and limits every request, records its metrics, and keeps errors' text from clients."""

import asyncio
import hmac
import ipaddress
import time
from contextlib import suppress
from urllib.parse import urlsplit

from prometheus_client import CollectorRegistry, Counter, Histogram
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from distgp.log import logger
from distgp.serving.messages import CLIENT_SECONDS, MAX_BODY_BYTES

#: The routes that need no token. They show none of the data, and health probes and browsers send no token.
OPEN_ROUTES = ("/health", "/docs", "/openapi.json")
ROUTES = ("/predict", "/tasks", "/metrics", *OPEN_ROUTES)
SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 10.0)
_TOO_LARGE = f"The body is larger than the limit of {MAX_BODY_BYTES:,} bytes."


def is_loopback(host: str | None) -> bool:
    """Return whether a host is a loopback address or "localhost". No name is looked up."""
    with suppress(ValueError):
        address = ipaddress.ip_address(host or "")
        return (getattr(address, "ipv4_mapped", None) or address).is_loopback
    return host == "localhost"


def problem(status: int, detail: str, **headers: str) -> Response:
    return JSONResponse({"detail": detail}, status, headers)


def _is_local(scope: Scope, headers: Headers) -> bool:
    """Return whether a request comes from loopback and names a loopback host.

    The Host header guards against DNS rebinding, in which a web page points its own name at 127.0.0.1.
    """
    with suppress(ValueError):
        host = urlsplit(f"//{headers.get('host', 'localhost')}").hostname
        return is_loopback(host) and is_loopback((scope.get("client") or [None])[0])
    return False


def _limited(receive: Receive) -> Receive:
    """Limit the time that a body may take, and the size of one that has not stated its length."""
    size = 0
    deadline: float | None = asyncio.get_running_loop().time() + CLIENT_SECONDS

    async def limited() -> Message:
        nonlocal size, deadline
        try:
            async with asyncio.timeout_at(deadline):
                message = await receive()
        except TimeoutError:
            detail = f"The body did not arrive within {CLIENT_SECONDS} seconds."
            raise HTTPException(408, detail, {"Connection": "close"}) from None
        if deadline and message["type"] == "http.disconnect":
            raise HTTPException(499, "The client has gone.")
        if not message.get("more_body"):
            deadline = None
        size += len(message.get("body", b""))
        if size > MAX_BODY_BYTES:
            raise HTTPException(413, _TOO_LARGE)
        return message

    return limited


class Guard:
    """The ASGI middleware that every request passes through."""

    def __init__(self, app: ASGIApp, token: str | None, registry: CollectorRegistry) -> None:
        self.app = app
        self.token = token
        self.requests = Counter("distgp_requests", "Answered requests.", ("route", "status"), registry=registry)
        self.seconds = Histogram("distgp_request_seconds", "Their time.", ["route"], registry=registry, buckets=SECONDS)

    def _refusal(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        if self.token is None and not _is_local(scope, headers):
            return problem(403, "Without a token, this server answers only requests to and from localhost.")
        if self.token is not None and scope["path"] not in OPEN_ROUTES:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(given.encode(), self.token.encode()):
                detail = 'Send the server\'s token in the header "Authorization: Bearer TOKEN".'
                return problem(401, detail, **{"WWW-Authenticate": "Bearer"})
        length = headers.get("content-length", "")
        return problem(413, _TOO_LARGE) if length.isdecimal() and int(length) > MAX_BODY_BYTES else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        began = time.perf_counter()
        status = None

        async def sending(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await (self._refusal(scope) or self.app)(scope, _limited(receive), sending)
        except Exception:
            logger.exception("A request has failed.")
            if status is None:
                await problem(500, "The server has failed. Its log has the cause.")(scope, receive, sending)
        route = scope["path"] if scope["path"] in ROUTES else "other"
        self.requests.labels(route, status).inc()
        self.seconds.labels(route).observe(time.perf_counter() - began)
