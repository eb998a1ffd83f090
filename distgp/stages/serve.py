"""The `serve` verb, which answers HTTP requests from saved prompts."""

import importlib.util

from distgp.cluster import runtime
from distgp.errors import InputError
from distgp.settings import ServeSettings


def run(settings: ServeSettings) -> None:
    if not all(map(importlib.util.find_spec, ("fastapi", "prometheus_client", "uvicorn"))):
        raise InputError('serve needs its extra. Run `pip install ".[serve]"` in a clone of distgp.')
    from distgp.serving.app import checked_token
    from distgp.serving.server import serve_here

    token = checked_token(settings.token, settings.host)
    if settings.address is None:
        serve_here(settings, token)
        return
    with runtime.connect(settings.address):
        from distgp.cluster.serve import serve_on_ray

        serve_on_ray(settings, token)
