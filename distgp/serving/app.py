"""The FastAPI application, which runs under uvicorn and in each replica of Ray Serve."""

import importlib.metadata
import os
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Gauge, Metric, ProcessCollector, generate_latest
from prometheus_client.registry import Collector

from distgp.errors import DistgpError, InputError
from distgp.log import logger
from distgp.prediction.predictor import LivePrompts, TooManyRows
from distgp.serving.guard import Guard, is_loopback, problem
from distgp.serving.messages import Health, Predictions, PredictRequest, Problem, Tasks, TaskSummary
from distgp.serving.questions import Asked
from distgp.serving.worker import Worker

TOKEN_VARIABLE = "DISTGP_TOKEN"
_PROBLEMS: dict[int | str, dict[str, Any]] = {status: {"model": Problem} for status in (400, 401, 408, 413, 422, 503)}
#: The seconds between two checks for appends and updates.
POLL_SECONDS = 0.5
#: The longest wait between checks. The wait doubles after each failure.
MAX_WAIT_SECONDS = 60


class Follower:
    """A background thread that loads the store's appends and the prompts' updates."""

    def __init__(self, prompts: LivePrompts) -> None:
        self.prompts = prompts
        #: The number of failures since the last success.
        self.failures = 0
        self._stopped = threading.Event()

    @contextmanager
    def following(self) -> Iterator[None]:
        threading.Thread(target=self._follow, name="distgp-follower", daemon=True).start()
        try:
            yield
        finally:
            self._stopped.set()

    def _follow(self) -> None:
        while not self._stopped.wait(min(POLL_SECONDS * 2 ** min(self.failures, 16), MAX_WAIT_SECONDS)):
            try:
                if self.prompts.refresh():
                    logger.info("Now answering from the changed store or prompts.")
                self.failures = 0
            except Exception as error:
                self.failures += 1
                is_foreseen = isinstance(error, DistgpError | OSError)
                logger.warning(f"still answering as before the latest change: {error}", exc_info=not is_foreseen)


class _OfReplica(Collector):
    """The metrics of a registry, each with a label that tells this process from the server's others."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self._registry = registry

    def collect(self) -> Iterator[Metric]:
        replica = {"replica": f"{os.uname().nodename}:{os.getpid()}"}
        for metric in self._registry.collect():
            metric.samples = [sample._replace(labels=replica | sample.labels) for sample in metric.samples]
            yield metric


def checked_token(token: str | None, host: str) -> str | None:
    """Return the bearer token, or None without one. Refuse to serve any host but loopback without a token."""
    token = (token or os.environ.get(TOKEN_VARIABLE, "")).strip()
    if not token and not is_loopback(host):
        raise InputError(f"--host {host} is open to other machines, so it needs a bearer token. Set {TOKEN_VARIABLE}.")
    if not (token.isascii() and token.isprintable()):
        raise InputError("The token must be printable ASCII, to fit a header.")
    return token or None


async def _bad_input(request: Request, error: Exception) -> Response:
    return problem(413 if isinstance(error, TooManyRows) else 400, str(error))


async def _bad_body(request: Request, error: Exception) -> Response:
    """Respond to an invalid request body by naming its first fault, without repeating the body."""
    assert isinstance(error, RequestValidationError)
    first = error.errors()[0]
    if first["type"] == "json_invalid":
        return problem(400, f"The body is not valid JSON: {first['ctx']['error']}, at character {first['loc'][-1]}.")
    if first["loc"] == ("body",):
        return problem(400, 'The body must be a JSON object, sent with "Content-Type: application/json".')
    place = ".".join(str(step)[:60] for step in first["loc"][1:4]).encode(errors="replace").decode()
    return problem(413 if first["type"] == "too_long" else 422, f"{place}: {first['msg']}.")


def build_app(prompts: LivePrompts, token: str | None) -> FastAPI:
    """Return the application that answers from these prompts, and that requires the `token` if there is one."""
    follower = Follower(prompts)
    worker = Worker()
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    outdated = Gauge("distgp_outdated", "Whether taking up a change has failed.", registry=registry)
    outdated.set_function(lambda: follower.failures > 0)
    waiting = Gauge("distgp_waiting_requests", "Requests that wait for their turn.", registry=registry)
    waiting.set_function(lambda: len(worker.waiting))

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with worker.thread, follower.following():
            yield

    app = FastAPI(title="distgp", version=importlib.metadata.version("distgp"), lifespan=lifespan, redoc_url=None)
    app.add_middleware(Guard, token=token, registry=registry)
    app.add_exception_handler(InputError, _bad_input)
    app.add_exception_handler(RequestValidationError, _bad_body)

    @app.post("/predict", response_model=Predictions, responses=_PROBLEMS)
    async def predict(request: PredictRequest, connection: Request) -> Response:
        """Return the rows that `distgp predict` gives for these items."""
        # The body has been read, so the only message that can still come says that the client has gone.
        body = await worker.answer(Asked(prompts.snapshot, request), connection.receive)
        return Response(body, media_type="application/json")

    @app.get("/tasks")
    async def tasks() -> Tasks:
        """List the tasks that have a prompt."""
        saved = prompts.snapshot.saved
        fields = {"kind", "classes", "labelled", "reliable"}
        tuned = (task for task in saved.tasks if task.error is None)
        return Tasks(
            tasks=[
                TaskSummary(task=one.name, level=saved.record.level, **one.model_dump(include=fields)) for one in tuned
            ]
        )

    @app.get("/health")
    async def health() -> Health:
        return Health(version=prompts.snapshot.version, outdated=follower.failures > 0)

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        """Return the server's metrics, in the text format of Prometheus."""
        return Response(generate_latest(_OfReplica(registry)), media_type=CONTENT_TYPE_LATEST)

    if token:  # This gives the /docs page a field for the token.
        schemes = {"bearer": {"type": "http", "scheme": "bearer"}}
        app.openapi()["components"]["securitySchemes"] = schemes
        app.openapi()["security"] = [{"bearer": []}]
    return app
