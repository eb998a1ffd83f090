"""A real S3 server: seaweedfs, from conda-forge."""

import json
import os
import shutil
import socket
import socketserver
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

BUCKET = "s3://bucket"
WEED = shutil.which("weed", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
SERVICES = ("s3", "master", "volume", "filer")


def server_command(folder, address, ports):
    """`ports` are eight free ones. The first serves S3."""
    keys = {"accessKey": "test", "secretKey": "test-secret"}
    identity = {"name": "test", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    flags = [f"-{service}.port{kind}" for kind in ("", ".grpc") for service in SERVICES]
    return [
        *(WEED, "server", f"-dir={folder}", f"-ip={address}", f"-ip.bind={address}", "-master.telemetry=false"),
        *("-master.volumeSizeLimitMB=64", "-s3", f"-s3.config={folder / 's3.json'}", "-s3.port.iceberg=0"),
        *(f"{flag}={port}" for flag, port in zip(flags, ports, strict=True)),
    ]


def client_environment(address, port):
    return {
        "AWS_ENDPOINT_URL": f"http://{address}:{port}",
        "AWS_ENDPOINT_URL_S3": f"http://{address}:{port}",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def make_bucket():
    """Returns once the server that the environment names takes writes."""
    from pyarrow import fs

    storage, name = fs.FileSystem.from_uri(f"{BUCKET}?allow_bucket_creation=true")
    deadline = time.monotonic() + 120
    while True:
        try:
            storage.create_dir(name)
            with storage.open_output_stream(f"{name}/ready") as stream:
                stream.write(b"ready")
            return
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.5)


@contextmanager
def unreliable(intercept):
    """Yield the query of a URI that reaches the server through a proxy on loopback.

    `intercept(head)` sees the start of each request. It may take its time, and returns True to answer with a 503.
    """
    upstream = ("127.0.0.1", int(os.environ["AWS_ENDPOINT_URL"].rpartition(":")[2]))

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError), socket.create_connection(upstream) as server:
                threading.Thread(target=self.reply, args=(server,), daemon=True).start()
                while data := self.request.recv(1 << 16):
                    if data.startswith((b"GET /", b"HEAD /", b"PUT /", b"POST /", b"DELETE /")) and intercept(data):
                        self.request.sendall(b"HTTP/1.1 503 Busy\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
                        return
                    server.sendall(data)

        def reply(self, server):
            with suppress(OSError):
                while data := server.recv(1 << 16):
                    self.request.sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield f"?region=us-east-1&scheme=http&endpoint_override=127.0.0.1:{proxy.server_address[1]}"
        finally:
            proxy.shutdown()
