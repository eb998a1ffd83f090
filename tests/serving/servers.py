"""A real server in a process of its own, and a client."""

import http.client
import json
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import pandas as pd


class Server:
    def __init__(self, process, port):
        self.process = process
        self.port = port

    def request(self, route, body=None, **headers):
        """The status, and the JSON or else the text."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        body = json.dumps(body).encode() if isinstance(body, dict | list) else body
        connection.request(
            "GET" if body is None else "POST", route, body, {"Content-Type": "application/json"} | headers
        )
        response = connection.getresponse()
        text = response.read().decode()
        connection.close()
        return response.status, json.loads(text) if "json" in response.headers["content-type"] else text

    def sent(self, content):
        """A socket on which these bytes, or this request to /predict, have been sent."""
        if isinstance(content, dict):
            body = json.dumps(content)
            head = f"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n"
            content = f"{head}Content-Type: application/json\r\n\r\n{body}".encode()
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=120)
        connection.sendall(content)
        return connection

    def metric(self, name):
        """The sum of the series that match this pattern."""
        return sum(map(float, re.findall(rf"^{name} (\S+)$", self.request("/metrics")[1], re.MULTILINE)))

    def predict(self, **body):
        status, answer = self.request("/predict", body)
        assert status == 200, answer
        return pd.DataFrame(answer["predictions"])

    def wait_for(self, condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.1)

    @contextmanager
    def clients(self, count, body):
        """They ask again and again. Yields the statuses so far."""
        statuses = []
        done = threading.Event()

        def ask():
            while not done.wait(0.02):
                try:
                    statuses.append(self.request("/predict", body)[0])
                except OSError as error:
                    statuses.append(error)

        threads = [threading.Thread(target=ask) for _ in range(count)]
        for thread in threads:
            thread.start()
        try:
            yield statuses
        finally:
            done.set()
            for thread in threads:
                thread.join()


@contextmanager
def serving(*arguments, verb="serve", prelude="", **popen):
    """`prelude` is Python code that runs in the server's process before the command does."""
    command = [sys.executable, "-c", f"{prelude}\nfrom distgp.cli import main; main()", verb, *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **popen) as process:
        try:
            said = ""
            while not (found := re.search(r"Serving on http://\S+:(\d+)", said)):
                line = process.stderr.readline()
                assert line, said
                said += line
            threading.Thread(target=process.stderr.read, daemon=True).start()
            yield Server(process, int(found[1]))
        finally:
            process.send_signal(signal.SIGTERM)
            process.wait(60)
