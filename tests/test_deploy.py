"""The files in deploy/ give Snug and the router only flags that they take, and probe only routes that need no key."""

import configparser
import json
import re
import shlex
import subprocess
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import pytest
import yaml
from typer.testing import CliRunner

from snugllm.cli.app import app
from snugllm.server.admission.gate import HEALTH_ROUTES
from snugllm.spec.server_options import KEY_VARIABLE
from tests.support.roles import reserved_port
from tests.support.server import HTTP, eventually

ROOT = Path(__file__).parents[1]
DEPLOY = ROOT / "deploy"
PODS = {
    document["metadata"]["name"]: document["spec"]["template"]["spec"]
    for file in sorted(DEPLOY.glob("kubernetes/*.yaml"))
    for document in yaml.safe_load_all(file.read_text())
    if "template" in document["spec"]
}


@pytest.fixture
def serve(monkeypatch):
    """Gives the options, the host and the port with which these arguments would start a server."""
    calls = []
    monkeypatch.setattr("snugllm.server.serve.serve", lambda *arguments: calls.append(arguments))

    def run(arguments):
        result = CliRunner().invoke(app, arguments)
        assert result.exit_code == 0, result.output
        return calls[-1][1:]

    return run


@pytest.mark.parametrize(("name", "role"), [("snug", "both"), ("snug-prefill", "prefill"), ("snug-decode", "decode")])
def test_a_pod_serves_where_it_is_probed_with_a_key_and_time_to_stop(serve, name, role):
    (container,) = PODS[name]["containers"]
    options, host, port = serve(container["args"])
    assert (options.engine.role, host) == (role, "0.0.0.0")
    assert container["ports"] == [{"name": "http", "containerPort": port}]
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert container[probe]["httpGet"]["path"] in HEALTH_ROUTES
    variables = {each["name"]: each["valueFrom"] for each in container["env"]}
    assert variables[KEY_VARIABLE] == {"secretKeyRef": {"name": "snug", "key": "api-key"}}
    pause = int(container["lifecycle"]["preStop"]["exec"]["command"][-1])
    assert PODS[name]["terminationGracePeriodSeconds"] > pause + options.shutdown_timeout


def test_the_router_and_the_decode_node_name_the_same_prefill_nodes(serve):
    from vllm_router.launch_router import parse_router_args

    router = parse_router_args(PODS["snug-router"]["containers"][0]["args"])
    options, _, _ = serve(PODS["snug-decode"]["containers"][0]["args"])
    assert [url for url, _ in router.prefill_urls] == options.engine.peers


def test_the_unit_serves_on_loopback_with_time_to_stop(serve):
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(DEPLOY / "snug.service")
    options, host, _ = serve(shlex.split(unit["Service"]["ExecStart"].replace("$OPTIONS", ""))[1:])
    assert host == "127.0.0.1"
    assert unit["Service"].getint("TimeoutStopSec") > options.shutdown_timeout


def test_the_image_copies_files_that_exist_and_probes_the_default_port(serve):
    dockerfile = (DEPLOY / "Dockerfile").read_text()
    for copied in re.findall(r"^COPY (.*) \S+$", dockerfile, re.MULTILINE):
        assert all((ROOT / name).exists() for name in copied.split())
    assert json.loads(re.search(r"HEALTHCHECK [^\[]*(\[.*\])", dockerfile)[1])[-1] in HEALTH_ROUTES
    _, _, port = serve(["serve", "a/b"])
    assert f'"127.0.0.1", {port},' in (DEPLOY / "probe.py").read_text()


class Node(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if self.path == "/health" or self.headers["Authorization"] == "Bearer right" else 401)
        self.end_headers()

    def log_message(self, *_):
        pass


def test_the_router_lets_in_only_clients_with_the_nodes_key():
    def status(key, route="/liveness"):
        with suppress(httpx.TransportError):
            return HTTP.get(f"http://127.0.0.1:{port}{route}", headers={"Authorization": f"Bearer {key}"}).status_code

    with ThreadingHTTPServer(("127.0.0.1", 0), Node) as node, reserved_port() as port, reserved_port() as metrics_port:
        threading.Thread(target=node.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{node.server_port}"
        flags = ["--vllm-pd-disaggregation", "--prefill", url, "--decode", url, "--log-level", "error"]
        flags += ["--port", port, "--prometheus-port", metrics_port]
        with subprocess.Popen([sys.executable, DEPLOY / "router.py", *flags]) as router:
            try:
                eventually(lambda: status("wrong"))
                # This node serves no model, so the router is alive but not ready.
                for probe, expected in (("startupProbe", 200), ("livenessProbe", 200), ("readinessProbe", 503)):
                    route = PODS["snug-router"]["containers"][0][probe]["exec"]["command"][-1]
                    assert (status("wrong", route), status("right", route)) == (401, expected)
            finally:
                router.kill()
                node.shutdown()
