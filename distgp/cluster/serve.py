"""Run the server's application as replicas of Ray Serve."""

import threading
from typing import Any

from fastapi import FastAPI
from ray import serve

from distgp.cluster import hosts
from distgp.cluster.worker import prepare_process
from distgp.config import Registry
from distgp.errors import DistgpError, InputError
from distgp.io.location import Location
from distgp.log import logger
from distgp.prediction.predictor import LivePrompts
from distgp.prediction.words import open_prompts
from distgp.serving.app import build_app, checked_token
from distgp.serving.messages import CLIENT_SECONDS
from distgp.serving.server import GRACE_SECONDS, url
from distgp.serving.worker import MAX_WAITING
from distgp.settings import ServeSettings
from distgp.signals import awaiting_stop

APPLICATION = "distgp"
DEFAULT_REPLICAS = 2
#: Requests wait in a replica's own queue, where small ones overtake large ones, and not in Ray's, where they cannot.
ONGOING_REQUESTS = 4 * MAX_WAITING


class Replica:
    def __init__(self, prompts: str, store: str | None, token: str | None, methods: dict) -> None:
        prepare_process()
        Registry.ADDED.update(methods)
        self._app = build_app(LivePrompts(prompts, store), token)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app


def _application(settings: ServeSettings, token: str | None) -> Any:
    deployment = serve.deployment(
        serve.ingress()(Replica),
        name="Predictor",
        num_replicas=settings.replicas or DEFAULT_REPLICAS,
        max_ongoing_requests=ONGOING_REQUESTS,
        max_queued_requests=MAX_WAITING,
        graceful_shutdown_timeout_s=GRACE_SECONDS,
        logging_config={"enable_access_log": False},
    )
    store = settings.store and Location.of(settings.store).uri
    return deployment.bind(Location.of(settings.prompts).uri, store, token, Registry.ADDED)


def application(arguments: dict[str, Any]) -> Any:
    """Build the application for a RayService's `import_path`. Its proxies listen everywhere, so it needs a token."""
    settings = ServeSettings.gather({"address": "auto", "host": "0.0.0.0", **arguments}, "serve")
    return _application(settings, checked_token(settings.token, settings.host))


def serve_on_ray(settings: ServeSettings, token: str | None) -> None:
    """Serve on the connected cluster until a signal comes, and then remove this application and no other."""
    saved = open_prompts(Location.of(settings.prompts), settings.store)
    for folder in (saved.folder, saved.store(settings.store).location):
        hosts.check_readable(folder)
    hosts.check_fit(settings.replicas or DEFAULT_REPLICAS, 0)
    if running := serve.status().applications:
        raise InputError(
            f'--address {settings.address}: Ray Serve already runs "{next(iter(running))}" there, and its host and '
            f"port hold for all. End that first, or deploy {__name__}:application beside it."
        )
    serve.shutdown()  # one that was left idle would keep its own host and port
    stopped = threading.Event()
    try:
        try:
            options = {"host": settings.host, "port": settings.port, "keep_alive_timeout_s": CLIENT_SECONDS}
            serve.start("HeadOnly", options, logging_config={"log_level": "WARNING"})
            serve.run(_application(settings, token), name=APPLICATION)
        except (RuntimeError, serve.exceptions.RayServeException) as error:
            raise DistgpError(f"Ray Serve did not start: {str(error).strip().splitlines()[-1]}") from None
        with awaiting_stop(lambda *_: stopped.set()):
            logger.info(f"Serving on {url(settings.host, settings.port)}, with its routes at /docs.")
            stopped.wait()
    finally:
        if APPLICATION in serve.status().applications:
            serve.delete(APPLICATION)  # which lets the replicas finish their requests
        if not serve.status().applications:
            serve.shutdown()
