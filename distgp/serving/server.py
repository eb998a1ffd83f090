"""Run the application in this process, under uvicorn."""

import os
import socket

import uvicorn

from distgp.errors import InputError
from distgp.log import logger
from distgp.prediction.predictor import LivePrompts
from distgp.serving.app import build_app
from distgp.serving.connection import Connection
from distgp.serving.messages import CLIENT_SECONDS
from distgp.settings import ServeSettings
from distgp.signals import awaiting_stop

#: After SIGTERM, requests in flight get so long. Kubernetes kills a pod after 30.
GRACE_SECONDS = 25
#: The kernel takes only this much of an answer ahead of its client, so that `Connection` sees a slow one's progress.
UNSENT_BYTES = 1 << 16


def url(host: str, port: int) -> str:
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


def _listener(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such host"
        raise InputError(f"Cannot listen on {url(host, port)} ({cause}). Choose another --host or --port.") from None


def serve_here(settings: ServeSettings, token: str | None) -> None:
    _listener(settings.host, settings.port).close()  # so that a taken port shows before the prompts are opened
    app = build_app(LivePrompts(settings.prompts, settings.store), token)
    config = uvicorn.Config(
        app,
        http=Connection,
        ws="none",
        log_level="warning",
        proxy_headers=False,
        timeout_keep_alive=CLIENT_SECONDS,
        timeout_graceful_shutdown=GRACE_SECONDS,
    )
    server = uvicorn.Server(config)
    with _listener(settings.host, settings.port) as listener, awaiting_stop(server.handle_exit):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, UNSENT_BYTES)
        logger.info(f"Serving on {url(settings.host, listener.getsockname()[1])}, with its routes at /docs.")
        server.run([listener])
