"""Ray's driver over a fake context and a fake cluster. Nothing is launched or called."""

import asyncio
from types import SimpleNamespace

from msgspec.structs import replace

from nodectl.core import events as e
from nodectl.core import probes
from nodectl.core.records import Check, Component, Joined, RayletFlags, RayState, StoreUsage
from nodectl.core.run import Member, Run
from nodectl.core.service import Phase, Service, step
from nodectl.core.spec import RaySpec, ServiceSpec
from nodectl.host.folder import Folder
from nodectl.ray.backend import RayBackend
from nodectl.ray.messages import NodeInfo, Work
from nodectl.ray.rpc import CallError
from nodectl.ray.run import RayRun
from nodectl.ray.settings import Settings

NODE_ID = "ab" * 28
HEAD = "10.0.0.1:6379"
PID = 1 << 23
"""Above any real one."""
FLAGS = RayletFlags(HEAD, "10.0.0.2", "/s/raylet", "/s/plasma", NODE_ID)
RAYLET = Member(
    *(PID + 2, 2, PID),
    [
        *("/ray/raylet", f"--gcs-address={HEAD}", "--node_ip_address=10.0.0.2"),
        *("--raylet_socket_name=/s/raylet", "--store_socket_name=/s/plasma"),
        f"--node_id={NODE_ID}",
    ],
)
GCS = Member(PID + 1, 1, PID, ["/ray/gcs_server"])
DASHBOARD = Member(PID + 3, 3, PID, ["python", "/ray/dashboard.py"])
WORKER = Member(PID + 4, 4, RAYLET.pid, ["ray::train"])
WELL = RayState(
    components={
        role: Component(process.identity, pgid=PID, argv=tuple(process.argv))
        for role, process in {"raylet": RAYLET, "gcs": GCS}.items()
    },
    settled=True,
    raylet=FLAGS,
    joined=Joined(NODE_ID, 7000),
    token="",
    checks=dict.fromkeys(["raylet", "plasma", "gcs"], Check()),
)


class FakeContext:
    def __init__(self, spec, ray):
        self.service = Service(spec, wanted=True, phase=Phase.RUNNING, ready=True, number=1)
        self.run = self.service.run
        self.state = Run(launched=True, detached=True, ray=ray)
        self.processes = [GCS, RAYLET, WORKER]
        self.written = ""
        self.signals, self.started, self.sent = [], [], []
        self.tracked, self.history, self.waves, self.ended = {}, [], None, None

    def __del__(self):
        for call in self.sent:
            call.close()

    def environment(self):
        return {}

    def outside_cgroup(self):
        return []

    async def read(self, work, timeout=None):
        return work()

    def last_pause(self):
        return 0.0

    def commit(self):
        pass

    async def evidence(self, first=()):
        return []

    async def look_before_kill(self, term_at, kill_at, signalled, found):
        pass

    def record_kill(self, seen, part=None):
        assert not seen

    async def dismiss_helper(self, purpose):
        pass

    def record_part(self, part, ended, output, evidence):
        self.history.append(("component", ended.cause))

    def send_signal(self, process, signum):
        self.signals.append((process.pid, signum))
        self.processes = [other for other in self.processes if other != process]

    def hang_up(self, process):
        self.send_signal(process, 1)

    async def start_beside(self, label, generation, command, streams):
        self.started.append((label, generation, command.argv))

    def members(self):
        return self.processes

    def output(self, most):
        return self.written

    async def until(self, condition, timeout=None):
        await asyncio.sleep(0)
        return bool(condition())

    def save(self, state):
        self.state = state

    def post(self, event):
        self.ended = event.exit if isinstance(event, e.Ended) else self.ended
        self.service = step(self.service, event, 0.0)[0]

    def record(self, kind, message):
        self.history.append((kind, message))

    def mark_skipped(self, probe, why):
        self.state = probes.with_skipped(self.state, probe, why)

    def store(self, write):
        write()

    def give_up(self, ended):
        self.ended = ended

    def track(self, labels):
        self.tracked |= labels

    def signal(self, plan, waves=None):
        self.waves = waves


class FakeCluster:
    """The GCS and the raylet in one."""

    address = HEAD

    def __init__(self):
        self.entry = NodeInfo(NODE_ID, "alive", "10.0.0.2", port=7000, raylet_socket="/s/raylet")
        self.away = False
        self.calls, self.others, self.table, self.workers = [], [], {}, ()

    def _called(self, name):
        if self.away:
            raise CallError("connection refused")
        self.calls.append(name)

    async def node(self, node_id, timeout):
        if self.away:
            raise CallError("connection refused")
        return self.entry if self.entry.id == node_id else None

    async def dashboard(self, timeout):
        return None

    async def keys(self, space, prefix, timeout):
        return [key for key in self.table if key.startswith(prefix)]

    async def values(self, space, keys, timeout):
        return {key: self.table[key] for key in keys}

    async def put(self, space, key, value, timeout):
        self.table[key] = value

    async def check_main_thread(self, timeout):
        self._called("check")

    async def work(self, timeout, owner):
        return Work(self.workers), {}

    async def has_nodes(self, timeout):
        self._called("has_nodes")
        return True

    async def nodes(self, timeout):
        self._called("nodes")
        return [self.entry, *self.others]

    async def check(self, timeout):
        return "{}"

    async def store_usage(self, timeout):
        return StoreUsage(0, 1)

    async def drain(self, node_id, reason, deadline, timeout):
        self._called("drain")

    async def unregister(self, node_id, *_):
        self._called("unregister")
        self.entry = replace(self.entry, state="dead")


def fake_backend(folder, head=False, state=WELL, private=False, users=()):
    """Return a driver, its context and its cluster. Its calls in the background are in `sent`."""
    spec = ServiceSpec(
        "ray", "ray", ("ray",), ray=RaySpec((), None if head else HEAD, private=private)
    )
    context, cluster = FakeContext(replace(spec, type="forking"), state), FakeCluster()
    peers = SimpleNamespace(gcs=lambda address: cluster, raylet=lambda address: cluster)
    ray = RayRun(context, Settings({}, "/"), peers, lambda: {*users})
    return RayBackend(ray, Folder(str(folder)), context.sent.append), context, cluster


def exited(label, code=None, signal=None):
    return {"label": label, "pid": PID, "code": code, "signal": signal, "ours": False, "oom": False}
