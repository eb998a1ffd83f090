"""A real server under large requests, too many requests, and clients that stall or leave."""

import http.client
import select
import time
from contextlib import ExitStack

import pandas as pd
import psutil
import pytest

from tests.communities import IDS, tag
from tests.serving.servers import serving

pytest.importorskip("fastapi")
SMALL = {"items": [{"id": IDS[0]}], "tasks": ["quick0"]}
WAITING = "distgp_waiting_requests{.*}"
ENDLESS = {"top": 1}
LONG_ANSWER = {"items": [{"id": name} for name in IDS], "all_classes": True}
#: It shortens the limits, and makes every top list propagate labels without end, so that no test depends on timing.
PRELUDE = """
import resource
from distgp.ops.pagerank import Diffusion
from distgp.prediction import top_lists
from distgp.serving import messages, worker

resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
messages.CLIENT_SECONDS = 2
worker.LARGE_SIZE, worker.MAX_WAITING_LARGE = 100, 3

def endless(self, request):
    Diffusion(self.spec.graph)(top_lists.torch.tensor([0]), top_lists.torch.ones(1, 1), 10**12, 0.1)

top_lists.TopItems._best = endless
"""


@pytest.fixture(scope="module")
def server(tune_communities, tmp_path_factory):
    prompts = tmp_path_factory.mktemp("overloaded") / "prompts"
    tune_communities(labels=pd.concat([tag(f"quick{number}", number % 4) for number in range(10)]), out=prompts)
    with serving(prompts, "--port", 0, prelude=PRELUDE) as server:
        yield server


def test_small_requests_pass_large_ones_which_are_bounded_and_end_with_their_clients(server):
    expected = server.predict(**SMALL)
    with ExitStack() as stack:
        large = [stack.enter_context(server.sent(ENDLESS)) for _ in range(2)]
        server.wait_for(lambda: server.metric(WAITING) == 1)
        large += [stack.enter_context(server.sent(ENDLESS)) for _ in range(2)]
        server.wait_for(lambda: server.metric(WAITING) == 3)
        refusal = stack.enter_context(server.sent(ENDLESS)).recv(1000)
        assert refusal.startswith(b"HTTP/1.1 503") and b"retry-after: 1" in refusal
        pd.testing.assert_frame_equal(server.predict(**SMALL), expected)
        assert server.request("/health")[0] == 200
        assert not select.select(large, [], [], 0)[0]
    server.wait_for(lambda: server.metric('distgp_requests_total.*status="499"}') == 4)
    # This one is too large to overtake, so it is answered only once the endless ones have been given up.
    assert len(server.predict(items=[{"id": name} for name in IDS])) == 10 * len(IDS)


def test_clients_that_stall_are_dropped(server):
    head = b"POST /predict HTTP/1.1\r\nHost: localhost\r\n"
    with (
        server.sent(b"") as silent,
        server.sent(head) as half_headers,
        server.sent(head + b"Content-Length: 9\r\n\r\n{") as half_body,
        server.sent(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\nGET /hea") as second_request,
        server.sent(LONG_ANSWER) as never_reads,
    ):
        assert silent.recv(1) == half_headers.recv(1) == b""
        assert half_body.recv(12) == b"HTTP/1.1 408"
        assert second_request.makefile("rb").read().count(b"HTTP/1.1 200") == 1
        assert select.select([never_reads], [], [], 120)[0]
        process = psutil.Process(server.process.pid)
        server.wait_for(lambda: [one.status for one in process.net_connections()] == ["LISTEN"])


def test_a_client_that_reads_slowly_gets_its_whole_answer(server):
    with server.sent(LONG_ANSWER) as connection:
        response = http.client.HTTPResponse(connection)
        response.begin()
        body = b""
        while piece := response.read(1 << 14):
            body += piece
            time.sleep(0.1)
        assert len(body) == int(response.headers["content-length"]) > 700_000


def test_dropped_requests_do_not_stay_in_memory_behind_a_long_one(server):
    process = psutil.Process(server.process.pid)
    large = ENDLESS | {"items": [{"id": IDS[0]}] * 5000}

    def send_and_hang_up(times):
        for _ in range(times):
            with server.sent(large):
                server.wait_for(lambda: server.metric(WAITING) == 1)
            server.wait_for(lambda: server.metric(WAITING) == 0)
        return process.memory_info().rss

    with server.sent(ENDLESS):
        before = send_and_hang_up(5)
        assert send_and_hang_up(25) - before < 25e6  # Each of them takes about 2.5 MB.


def test_a_client_that_leaves_within_its_body_is_counted_as_gone(server):
    before = server.metric('distgp_requests_total.*status="499"}')
    server.sent(b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{").close()
    server.wait_for(lambda: server.metric('distgp_requests_total.*status="499"}') > before)


def test_more_stalled_connections_than_descriptors_shut_nobody_out(server):
    with ExitStack() as stack:
        running = stack.enter_context(server.sent(ENDLESS))
        assert len(server.predict(**SMALL)) == 1
        for _ in range(400):
            stack.enter_context(server.sent(b"POST /predict HTTP/1.1\r\n"))
        assert len(server.predict(**SMALL)) == 1
        assert len(psutil.Process(server.process.pid).net_connections()) < 140
        assert not select.select([running], [], [], 0)[0]
