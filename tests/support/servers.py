"""Real servers for a test, on the loopback address."""

import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec
from pathlib import Path
from urllib.request import Request, urlopen

import pytest

ROOT = Path(__file__).parents[2]
WORKSPACE = ROOT / "workspace.yaml"
SCRIPTS_FIRST = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
RAY_NODES = """
import signal, sys
from ray.cluster_utils import Cluster

cluster, each = Cluster(), {"num_cpus": 1, "object_store_memory": 100_000_000}
cluster.add_node(gcs_server_port=int(sys.argv[1]), include_dashboard=False, num_gpus=0, **each)
cluster.add_node(num_gpus=2, **each)
print("both nodes", "are up")
signal.pause()
"""


@contextmanager
def dagster_process(program, *arguments):
    """In the working folder, with `home` there as its DAGSTER_HOME, and its output in dagster.log."""
    Path("home").mkdir(exist_ok=True)
    Path("home/dagster.yaml").write_text("telemetry: {enabled: false}\nnux: {enabled: false}\n")
    command = [Path(sys.executable).with_name(program), *arguments, "-w", WORKSPACE]
    with _process(command, "dagster.log", DAGSTER_HOME=str(Path("home").absolute())) as process:
        yield process


@contextmanager
def project_ui(command):
    """`dg dev` or `dagster dev`, as typed in a folder that `mtk init` made. Gives a function that asks its GraphQL."""
    port = _free_port()

    def ask(query):
        body, headers = json.dumps({"query": query}).encode(), {"Content-Type": "application/json"}
        with urlopen(Request(f"http://127.0.0.1:{port}/graphql", body, headers)) as response:
            return json.load(response)["data"]

    def is_up():
        assert process.poll() is None, Path("dagster.log").read_text()
        with suppress(OSError):
            return ask("{version}")

    script = f". ./env.sh && exec {command} --port {port}"
    with _process(["sh", "-c", script], "dagster.log", PATH=SCRIPTS_FIRST) as process:
        wait_for(is_up)
        yield ask


@contextmanager
def dagster_ui(*command):
    """Gives the URL of the web server that the command starts."""
    port = _free_port()
    with dagster_process(*command, "--host", "127.0.0.1", "--port", str(port)):
        wait_for(lambda: _is_listening(port))
        yield f"http://127.0.0.1:{port}"


@contextmanager
def s3_server(folder):
    """MinIO, with this process's s3:// URLs pointed at it."""
    if not (minio := shutil.which("minio")):
        pytest.skip("needs MinIO's server on PATH: conda-forge's minio-server")
    port, log = _free_port(), folder / "minio.log"
    command = [minio, "server", "--address", f"127.0.0.1:{port}", folder / "data"]
    keys = {"MINIO_ROOT_USER": "dummy-id", "MINIO_ROOT_PASSWORD": "dummy-secret"}
    with (
        _process(command, log, HOME=str(folder), MINIO_BROWSER="off", MINIO_UPDATE="off", **keys),
        pytest.MonkeyPatch.context() as patch,
    ):
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
        patch.setenv("AWS_ACCESS_KEY_ID", keys["MINIO_ROOT_USER"])
        patch.setenv("AWS_SECRET_ACCESS_KEY", keys["MINIO_ROOT_PASSWORD"])
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        wait_for(lambda: "API:" in log.read_text(), log=log)
        yield


@contextmanager
def web_server():
    """Python's own, for the working folder. It sends no ETag, and ignores ranges.

    Set its `refuse` to a function from a request to an error status or None, and its `hidden` to headers to leave out.
    """

    class Handler(SimpleHTTPRequestHandler):
        def send_head(self):
            return self.send_error(status) if (status := server.refuse(self)) else super().send_head()

        def send_header(self, name, value):
            if name not in server.hidden:
                super().send_header(name, value)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.host, server.refuse, server.hidden = f"127.0.0.1:{server.server_port}", lambda _: None, ()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def ray_cluster():
    """Two nodes of one CPU each. The second claims two GPUs, which Ray does not check."""
    if not find_spec("ray"):
        pytest.skip("needs the ray extra")
    # Socket paths must be short, so this is not under pytest's folder.
    with tempfile.TemporaryDirectory(dir="/tmp") as home, pytest.MonkeyPatch.context() as patch:
        # Even with usage reporting off, Ray would report that it is off, and without this file it would ask the
        # clouds' metadata addresses where it runs.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_USAGE_STATS_REPORT_URL", "none")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # which keeps it on the loopback address
        patch.setenv("RAY_AUTH_MODE", "token")
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
        port, log = _free_port(), Path(home, "ray.log")
        with _process(
            [sys.executable, "-uc", RAY_NODES, str(port)], log, HOME=home, RAY_TMPDIR=home, PYTHONPATH=str(ROOT)
        ) as nodes:
            wait_for(lambda: "both nodes are up" in log.read_text() or nodes.poll(), log=log)
            assert nodes.poll() is None, log.read_text()
            yield f"127.0.0.1:{port}"


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def _process(command, log_name, **variables):
    environment = os.environ | variables
    with (
        open(log_name, "w") as log,
        subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True) as process,
    ):
        try:
            yield process
        finally:
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(20)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def wait_for(condition, seconds=300, log="dagster.log"):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, Path(log).read_text()[-5000:]
        time.sleep(0.25)
    return value
