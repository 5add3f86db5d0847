"""Real servers, on loopback."""

import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import valkey
from pyarrow import fs

TOOLS = Path(__file__).resolve().parents[2] / ".tools"
BUCKET = "clickrank"


def program(name):
    found = shutil.which(name, path=f"{TOOLS / 'conda/bin'}{os.pathsep}{os.environ['PATH']}")
    return found or pytest.skip(f"needs {name}; `make tools` installs it")


def run_python(*arguments):
    subprocess.run([sys.executable, *map(str, arguments)], check=True)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, seconds=60, every=0.05):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(OSError):
            if result := condition():
                return result
        time.sleep(every)
    raise TimeoutError(f"waited {seconds} s for {condition}")


def start(command, log, **options):
    with open(log, "ab") as file:
        return subprocess.Popen(list(map(str, command)), stdout=file, stderr=file, **options)


def kill_tree(process):
    """A process that a test started, and its descendants."""
    with suppress(psutil.NoSuchProcess):
        for member in [psutil.Process(process.pid), *psutil.Process(process.pid).children(True)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


@contextmanager
def gcs_emulator(folder):
    """Gives its address."""
    port = free_port()
    command = [Path(sys.executable).with_name("gcp-storage-emulator"), "start", "--in-memory"]
    command += ["--host=127.0.0.1", f"--port={port}", f"--default-bucket={BUCKET}"]
    server = start(command, folder / "log", cwd=folder)
    try:
        wait_for(lambda: socket.create_connection(("127.0.0.1", port)).close() or True)
        yield f"http://127.0.0.1:{port}"
    finally:
        kill_tree(server)


class SeaweedFS:
    def __init__(self, folder):
        self._folder, self._weed = Path(folder), program("weed")
        servers = ["master", "volume", "filer", "s3"]
        self._ports = {f"{s}.port{kind}": free_port() for s in servers for kind in ("", ".grpc")}
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._ports['s3.port']}",
            "AWS_ACCESS_KEY_ID": "tester",
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(12),
            "AWS_REGION": "us-east-1",
        }

    def __enter__(self):
        key, secret = (self.environment[f"AWS_{n}"] for n in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY"))
        identity = {
            "name": "tester",
            "credentials": [{"accessKey": key, "secretKey": secret}],
            "actions": ["Admin", "Read", "Write", "List"],
        }
        (self._folder / "identities.json").write_text(json.dumps({"identities": [identity]}))
        command = [self._weed, "server", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3"]
        command += [f"-dir={self._folder}", f"-s3.config={self._folder / 'identities.json'}"]
        command += ["-master.volumeSizeLimitMB=1024", "-volume.max=60", "-master.telemetry=false"]
        command += ["-s3.port.iceberg=0"]
        command += [f"-{name}={port}" for name, port in self._ports.items()]
        self._process = start(command, self._folder / "log", cwd=self._folder)
        client = fs.S3FileSystem(
            access_key=key,
            secret_key=secret,
            region="us-east-1",
            endpoint_override=self.environment["AWS_ENDPOINT_URL"],
            allow_bucket_creation=True,
        )

        def writable():
            client.create_dir(BUCKET)
            with client.open_output_stream(f"{BUCKET}/ready") as file:
                return file.write(b"ready")

        try:
            wait_for(writable, every=0.5)
        except TimeoutError:
            kill_tree(self._process)
            raise
        return self

    def __exit__(self, *_):
        kill_tree(self._process)

    def new_prefix(self):
        return f"s3://{BUCKET}/{secrets.token_hex(4)}"

    def pause(self):
        self._process.send_signal(signal.SIGSTOP)

    def resume(self):
        self._process.send_signal(signal.SIGCONT)


class Valkey:
    """A server with a password, which keeps its data when it is stopped and started again."""

    def __init__(self, folder):
        self._folder, self._port, self.password = Path(folder), free_port(), secrets.token_hex(8)
        self.url = f"valkey://:{self.password}@127.0.0.1:{self._port}/0"
        self.client = valkey.from_url(self.url)

    def start(self):
        command = [program("valkey-server"), "--bind", "127.0.0.1", "--port", self._port]
        command += ["--dir", self._folder, "--appendonly", "yes", "--requirepass", self.password]
        self._process = start(command, self._folder / "valkey.log")

        def answers():
            with suppress(valkey.ConnectionError):
                return self.client.ping()

        wait_for(answers)
        return self

    def stop(self):
        self._process.terminate()
        self._process.wait()

    def pause(self):
        self._process.send_signal(signal.SIGSTOP)

    def resume(self):
        self._process.send_signal(signal.SIGCONT)

    __enter__ = start

    def __exit__(self, *_):
        kill_tree(self._process)
