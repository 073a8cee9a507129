"""One run of Ray, as the parts of its driver see it."""

import os
import time
from collections.abc import Sequence

from msgspec.structs import replace

from nodectl.core import events as e
from nodectl.core import text, units
from nodectl.core.ray import health, roles
from nodectl.core.ray.health import Setup
from nodectl.core.ray_state import RayState
from nodectl.core.run import Member
from nodectl.core.spec import RaySpec
from nodectl.engine.driver import RunContext
from nodectl.ray.rpc import Gcs, NodeInfo, Peers, Raylet
from nodectl.ray.settings import Settings

CALL_TIMEOUT = 2.0
_BLANK = RayState()


def setup_of(spec: RaySpec, settings: Settings) -> Setup:
    return Setup(spec.address, settings.uses_redis, spec.watch, settings.uses_rocksdb(spec.args))


class RayRun:
    """The run's context, with Ray's part of the record and the connections to Ray."""

    def __init__(self, context: RunContext, settings: Settings, peers: Peers) -> None:
        self.context = context
        self.settings = settings
        self._peers = peers

    @property
    def spec(self) -> RaySpec:
        spec = self.context.service.spec.ray
        assert spec
        return spec

    @property
    def setup(self) -> Setup:
        return setup_of(self.spec, self.settings)

    @property
    def ends_cluster(self) -> bool:
        """Whether the cluster's state is lost when this run ends."""
        return self.setup.is_head and not self.setup.keeps_state

    @property
    def state(self) -> RayState:
        return self.context.state.ray or _BLANK

    def save(self, state: RayState) -> None:
        self.context.save(replace(self.context.state, ray=state))

    @property
    def gcs(self) -> Gcs:
        """The connection to the GCS. A head's address is known only once its raylet is seen."""
        flags = self.state.raylet
        return self._peers.gcs(self.spec.address or (flags.gcs_address if flags else ""))

    @property
    def raylet(self) -> Raylet:
        """The connection to the raylet, which must have joined."""
        assert self.state.joined
        return self.raylet_at(self.state.joined.port)

    def raylet_at(self, port: int) -> Raylet:
        assert self.state.raylet
        return self._peers.raylet(units.join_address(self.state.raylet.node_ip, port))

    @property
    def node_id(self) -> str | None:
        joined, flags = self.state.joined, self.state.raylet
        return joined.node_id if joined else flags.node_id if flags else None

    def roles(self, members: Sequence[Member]) -> dict[int, str]:
        known = {role: component.identity for role, component in self.state.components.items()}
        if not self.state.settled:
            known |= {role: p.identity for role, p in roles.components(members).items()}
            if leader := next((p for p in members if p.pid == self.context.service.pid), None):
                known["ray-start"] = leader.identity
        return roles.assign(members, known)

    async def fetch_listing(self, timeout: float) -> NodeInfo | None:
        """Ask the GCS for this node's entry, store what it says, and return it."""
        assert self.node_id
        ours = await self.gcs.node(self.node_id, timeout)
        stopping = not self.context.service.serving
        self.save(health.after_listing(self.state, ours.state if ours else None, stopping))
        return ours

    def report_readiness(self) -> None:
        context, now = self.context, time.monotonic()
        if why := health.why_not_ready(self.state, self.setup, now):
            context.post(e.BecameUnready(context.run, why, outside=self.state.standby))
        elif health.is_ready(self.state, self.setup, now):
            # A cluster keeps the name of its session for as long as it keeps its state.
            context.post(e.BecameReady(context.run, os.path.basename(self.state.session or "")))

    async def warn_of_worker_nodes(self) -> None:
        """Say, once, that a head which is being stopped still has worker nodes."""
        if self.setup.is_head and self.state.raylet and not self.state.counted_workers:
            self.save(replace(self.state, counted_workers=True))
            own_id = self.node_id  # The run may be over before the answer comes.
            nodes = await self.gcs.nodes(CALL_TIMEOUT)
            if others := sum(node.state != "dead" and node.id != own_id for node in nodes):
                attached = text.counted(others, "worker node")
                self.context.record("warning", f"this is the head, with {attached} still attached")
