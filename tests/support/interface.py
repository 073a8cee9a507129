"""Lists the public interface of an installation, one fact a line, by using it from outside.

`test_interface.py` requires every fact in `releases/VERSION.txt` to hold today. To record a
release, add it as `installs.py` describes and run this, which installs it and writes its file:

    tests/tools/isolate .venv/bin/python tests/support/interface.py VERSION

A line such as `status .services[].pid: number` is a field of JSON, and its type where it was not
null. A change may add facts. It never edits a recorded file.
"""

import contextlib
import http.client
import json
import os
import re
import signal
import socket
import sys
import tempfile
from pathlib import Path

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

import installs
import rays
from harness import ROOT, SLEEP, TOOLS, Node, shell, toml, wait_for

RECORDED = ROOT / "tests" / "contract" / "releases"
UNKNOWN = "zzzzqq"
JSON_TYPES = {bool: "boolean", int: "number", float: "number", str: "text"}


def fields(path, value):
    """Yield the path and the type of everything in a JSON value."""
    if isinstance(value, dict):
        for key, item in value.items():
            by_resource = path.endswith((".resources", ".totals"))  # These depend on the machine.
            yield from fields(f"{path}.{'*' if by_resource else key}", item)
    elif isinstance(value, list):
        for item in value:
            yield from fields(f"{path}[]", item)
    if value is None or path.endswith(".wchan"):  # Some kernels hide a wait channel.
        yield path
    elif not path.endswith(" "):
        yield f"{path}: {JSON_TYPES.get(type(value), 'list' if type(value) is list else 'object')}"


def with_bare_fields(facts):
    """Add to each `FIELD: TYPE` the weaker fact `FIELD`, which is how a null is recorded."""
    return {*facts, *(fact.partition(": ")[0] for fact in facts)}


def outcome(node, situation, *words):
    """Run a command with `--json`, and yield its exit code and its fields."""
    done = node(*words, "--json", code=None)
    yield f"{' '.join(words)} exits {done.returncode} {situation}"
    if done.stdout:
        yield from fields(f"{words[0]} ", json.loads(done.stdout))


class UnixConnection(http.client.HTTPConnection):
    def connect(self):
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(self.timeout)
        self.sock.connect(self.host)


def route(node, method, path, body=None):
    """Ask the control socket, and yield the status and the fields of the answer."""
    with contextlib.closing(UnixConnection(f"{node.state}/control.sock", timeout=60)) as connection:
        connection.request(method, path, body and json.dumps(body))
        answer = connection.getresponse()
        lines = [json.loads(line) for line in answer.read().splitlines()]
    given = f" to {', '.join(body)}" if body else ""
    yield f"{method} {path} answers {answer.status}{given}"
    for line in lines:
        if method == "GET" or "type" not in line:
            yield from fields(f"{method} {path} ", line)
        elif line["type"] == "result":
            yield from fields(f"{method} {path} result ", line)
        elif path == "/v1/stop":  # Only this one is sure to last until progress is reported.
            yield from fields(f"{method} {path} {line['type']} ", line)


def health_port(node, *paths):
    for path in paths:
        status, body = node.http(path)
        yield f"port GET {path} answers {status}"
        yield f"port HEAD {path} answers {node.http(path, 'HEAD')[0]}"
        if path != "/metrics":
            yield from fields(f"port GET {path} ", json.loads(body))


def metrics(node):
    for family in text_string_to_metric_families(node.http("/metrics")[1]):
        for sample in family.samples:
            labels = ",".join(
                f"{label}={value}" if label in ("state", "cause", "component") else label
                for label, value in sorted(sample.labels.items())
            )
            yield f"metric {sample.name}{{{labels}}}: {family.type}"


def grpc_health(node, *services):
    with grpc.insecure_channel(node.status()["endpoints"]["grpc"]) as channel:
        for service in services:
            request = health_pb2.HealthCheckRequest(service=service)
            answer = health_pb2_grpc.HealthStub(channel).Check(request, timeout=30)
            yield f"grpc Check({service!r}) answers {answer.ServingStatus.Name(answer.status)}"


def python_of(node):
    return str(Path(node.program).with_name("python"))


def client_calls(node, *calls):
    """Call the installation's own `Client`, and yield the fields of each result."""
    results = ", ".join(f"Client().{call}" for call in calls)
    code = f"import json; from nodectl.client import Client; print(json.dumps([{results}]))"
    found = json.loads(installs.run(python_of(node), "-c", code, env=node.env))
    for call, result in zip(calls, found, strict=True):
        yield from fields(f"Client.{call.partition('(')[0]} ", result)


# The sections of a recorded file. Each is given a node that is not yet started.


def commands(node, words=()):
    """Yield the commands and options that `--help` lists, and whether each option has a value."""
    name = " ".join(["nodectl", *words])
    usage, _, rest = node(*words, "--help").stdout.partition("\nOptions:\n")
    options, _, below = rest.partition("\nCommands:\n")
    yield name
    yield from (f"{name} {word}" for word in re.findall(r"SERVICE|RAY_FLAGS", usage.split("\n")[0]))
    for spellings, value in re.findall(r"(?m)^  (-[\w-]+(?:, -[\w-]+)*)( \S+)?", options):
        for spelling in spellings.split(", "):
            alias = "" if spellings.endswith(spelling) else f" is {spellings.split()[-1]}"
            yield f"{name} {spelling}{' VALUE' if value else ''}{alias}"
    for word in re.findall(r"(?m)^  (\w\S*)", below):
        yield from commands(node, (*words, word))


def config(node):
    """Yield the keys and choices that `check` lists when it refuses an unknown one."""

    def faults_with_nonsense_at(paths):
        tables = {}
        for path in paths:
            *parents, key = path.split(".")
            table = tables
            for parent in parents:
                table = table.setdefault(parent, {})
            table[key] = UNKNOWN
        node.configure("".join(f"{key} = {toml(value)}\n" for key, value in tables.items()))
        return "\n".join(node.json("check", code=2)["faults"])

    keys = ["node", "ray", "services.NAME"]
    while keys:
        yield from keys
        refusals = faults_with_nonsense_at(keys)
        for key, choices in re.findall(rf'(\S+): "{UNKNOWN}" is none of (.*)', refusals):
            yield from (f"{key} = {choice}" for choice in choices.split(", "))
        refusals = faults_with_nonsense_at(f"{key}.{UNKNOWN}" for key in keys)
        known = re.findall(rf'(\S+): unknown key "{UNKNOWN}" \(known: (.*)\)', refusals)
        keys = [f"{table}.{key}" for table, listed in known for key in listed.split(", ")]


def client(node):
    yield from installs.run(python_of(node), TOOLS / "client_facts.py").splitlines()


def stopped_node(node):
    node.configure(one={"command": SLEEP, UNKNOWN: 1})
    for command in ("check", "start", "doctor"):
        yield from outcome(node, "with a bad config", command)
    node.configure(one={"command": SLEEP, "stop": {"drain": ["true"]}})
    for command in ("check", "doctor", "status", "ps", "nodes", "restart", "reload", "upgrade"):
        yield from outcome(node, "with the node down", command)
    yield from outcome(node, "with the node down", "stop", "--log-style=auto", "--log-color=auto")
    yield from outcome(node, "for bad usage", "status", f"--{UNKNOWN}")
    node.configure(one=shell("echo last words; exit 3") | {"type": "oneshot"})
    yield from outcome(node, "when a service fails", "start")
    node.configure(one=SLEEP)
    code = node("run", "--", "sh", "-c", "exit 9", code=None).returncode
    yield f"run exits {code} when its COMMAND exits 9"


def running_node(node):
    stubborn = shell("trap '' TERM; echo began; exec sleep 300")
    live = {"exec": ["test", "!", "-e", "hung"], "interval": 0.2, "timeout": 20, "failures": 1}
    services = {
        "plain": SLEEP,
        "hangs": shell("rm -f hung; echo began; exec sleep 300") | {"live": live},
        "stubborn": stubborn | {"stop": {"drain": ["sh", "-c", "exit 1"], "timeout": 1}},
    }
    node.configure(**services)
    yield from outcome(node, "once the node is ready", "start")
    yield from outcome(node, "when the node is ready", "status")
    yield from outcome(node, "on a running node", "ps", "--all")
    yield from outcome(node, "for an unknown service", "stop", UNKNOWN)
    yield from health_port(node, "/livez", "/readyz", "/readyz/plain", f"/readyz/{UNKNOWN}")
    yield from grpc_health(node, "", "plain")

    (node.folder / "hung").touch()
    os.kill(node.service("plain")["pid"], signal.SIGKILL)
    for name in ("hangs", "plain"):
        node.wait(name, restarts=1, ready=True)
    yield from outcome(node, "when they are ready again", "restart", "--rolling", "plain", "hangs")
    yield from outcome(node, "on a running node", "why")

    how = {"services": ["stubborn"], "wait": True, "by": "a test"}
    stop = {"grace_period": 2, "force": False, "drain": True, "reason": "a reason"}
    yield from route(node, "POST", "/v1/stop", how | stop)
    yield from outcome(node, "when a service is stopped", "status")
    yield from health_port(node, "/livez", "/readyz", "/readyz/stubborn", "/metrics")
    yield from grpc_health(node, "", "stubborn")
    yield from metrics(node)
    for path in ("/livez", "/readyz", "/v1/status", "/v1/processes?all=true", "/v1/nodes"):
        yield from route(node, "GET", path)
    yield from route(node, "POST", "/v1/start", how | {"timeout": 60})
    restart = how | stop | {"services": ["plain"], "timeout": 60, "rolling": False}
    yield from route(node, "POST", "/v1/restart", restart)
    yield from route(node, "POST", "/v1/stop", {UNKNOWN: 1})
    calls = ["stop('plain')", "start('plain')", "restart('plain')", "reload()"]
    yield from client_calls(node, "status()", "processes()", *calls)

    node.configure(one={UNKNOWN: 1})
    yield from outcome(node, "with a bad config", "reload")
    del services["hangs"]
    services["plain"] = ["sleep", "301"]
    services["stubborn"]["restart"] = "always"
    node.configure(node={"http": "127.0.0.1:1"}, added=SLEEP, **services)
    reload = {"dry_run": True, "wait": True, "timeout": 60, "by": "a test"}
    yield from route(node, "POST", "/v1/reload", reload)
    yield from outcome(node, "with a changed config", "reload")

    daemon = node.status()["pids"]["daemon"]
    yield from route(node, "POST", "/v1/upgrade", {"python": python_of(node), "by": "a test"})
    wait_for(lambda: node.status()["pids"]["daemon"] != daemon)
    yield from outcome(node, "on a running node", "upgrade")
    yield from outcome(node, "when no process is left", "stop", "--reason=done")
    for event in node.events():
        yield from fields(f"events {event['kind']} ", event)


def ray_node(node):
    rays.private(node)("start")
    wait_for(lambda: (ray := node.status()["ray"])["store"] and len(ray["checks"]) >= 3)
    yield from fields("status .ray", node.json("status")["ray"])
    yield from fields("port GET /readyz .ray", json.loads(node.http("/readyz")[1])["ray"])
    yield from (fact for fact in metrics(node) if "nodectl_ray" in fact)
    yield from outcome(node, "on a Ray node", "nodes")
    yield from route(node, "GET", "/v1/nodes")
    yield from client_calls(node, "nodes()")
    roles = {process["role"] for process in node.json("ps", "--all")}
    yield from (f"ps has the role {role}" for role in roles & {"gcs", "raylet", "keeper"})
    node("stop", "--force")
    yield from outcome(node, "after a Ray node", "prune", "--dry-run")


SECTIONS = [commands, config, client, stopped_node, running_node, ray_node]


def recorded(version, section):
    """Return the facts in one section of a release's file."""
    text = (RECORDED / f"{version}.txt").read_text()
    return set(text.split(f"\n## {section.__name__}\n")[1].split("\n\n")[0].splitlines())


def record(version):
    text = f"# nodectl {version}, commit {installs.RELEASES[version]}. Written by interface.py.\n"
    with tempfile.TemporaryDirectory(prefix="t", dir="/tmp") as scratch:
        program = installs.install_release(Path(scratch), version)
        for number, section in enumerate(SECTIONS):
            (folder := Path(scratch, str(number))).mkdir()
            node = Node(folder, "default", program=program)
            try:
                facts = set(section(node))
            finally:
                node.tear_down()
            facts -= {fact.partition(": ")[0] for fact in facts if ": " in fact}
            text += f"\n## {section.__name__}\n" + "".join(f"{fact}\n" for fact in sorted(facts))
    (RECORDED / f"{version}.txt").write_text(text)


if __name__ == "__main__":
    if not os.environ.get("ISOLATED"):
        sys.exit("This starts Ray, so run it under tests/tools/isolate.")
    record(sys.argv[1])
