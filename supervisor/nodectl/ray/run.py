"""One run of Ray, as the parts of its backend see it."""

import contextlib
import os
from collections.abc import Awaitable, Callable, Mapping, Sequence

from msgspec.structs import replace

from nodectl.core import text
from nodectl.core.exits import Kind
from nodectl.core.order import StopPlan
from nodectl.core.records import RayState
from nodectl.core.run import Member
from nodectl.core.spec import RaySpec
from nodectl.engine import blocking
from nodectl.engine.backend import Command
from nodectl.engine.context import Context
from nodectl.linux import procfs
from nodectl.ray import roles
from nodectl.ray.messages import NodeInfo
from nodectl.ray.rpc import Gcs, Login, Peers, Raylet
from nodectl.ray.settings import Settings

CALL_TIMEOUT = 2.0
_BLANK = RayState()


class RayRun:
    """The run's context, with Ray's part of the record and the connections to Ray."""

    def __init__(
        self, context: Context, settings: Settings, peers: Peers, users: Callable[[], set[int]]
    ) -> None:
        self.context = context
        self.settings = settings
        self.users = users
        """Returns the ids of the users that the node and its services run as."""
        self.warned_of_session = False
        self.watches: set[Callable[[], Awaitable[None]]] = set()
        """The functions that set the watches on the session's folders again."""
        self._peers = peers

    @property
    def spec(self) -> RaySpec:
        spec = self.context.service.spec.ray
        assert spec
        return spec

    @property
    def is_head(self) -> bool:
        return self.spec.address is None

    @property
    def keeps_state(self) -> bool:
        """Whether the GCS stores its tables where they outlive it."""
        return self.settings.uses_redis or self.uses_rocksdb

    @property
    def uses_rocksdb(self) -> bool:
        return bool(self.spec.durable) or self.settings.uses_rocksdb(self.spec.args)

    @property
    def was_asked(self) -> bool:
        """Whether the run is ending because of a requested stop or restart, and not a failure."""
        ended = self.context.service.exit
        return ended is not None and ended.kind is Kind.ASKED

    @property
    def ends_cluster(self) -> bool:
        """Whether the cluster's state is lost with the stop that is under way."""
        return self.is_head and not (self.keeps_state or self.context.service.serving)

    @property
    def plan(self) -> StopPlan:
        """The deadlines of the stop or of the raylet's heal. A second request can change them."""
        service = self.context.service
        if service.stop_plan:
            return service.stop_plan
        heal, stop = self.state.healing["raylet"], service.spec.stop
        kill_at = heal.kill_at or 0.0
        term_at = heal.drain_until or kill_at - stop.timeout
        return StopPlan(heal.exit.cause, stop.drain_timeout, stop.timeout, term_at, kill_at)

    @property
    def preempts(self) -> bool:
        """Whether this stop reports a preemption before its workers get SIGTERM."""
        order = self.context.service.spec.stop.interrupt
        return order != "workers-first" and not self.ends_cluster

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
    def anonymous_gcs(self) -> Gcs:
        return Gcs(self.gcs.address, Login(self.settings, token=""))

    @property
    def raylet(self) -> Raylet:
        """The connection to the raylet, which must have joined."""
        assert self.state.joined
        return self.raylet_at(self.state.joined.port)

    def raylet_at(self, port: int) -> Raylet:
        assert self.state.raylet
        return self._peers.raylet(text.join_address(self.state.raylet.node_ip, port))

    @property
    def node_id(self) -> str | None:
        joined, flags = self.state.joined, self.state.raylet
        return joined.node_id if joined else flags.node_id if flags else None

    async def members(self) -> list[Member]:
        return await self.context.read(self.context.members, CALL_TIMEOUT)

    def processes(self) -> list[procfs.Process]:
        """Return the run's processes. This reads no command lines, so it cannot block."""
        keeper = self.context.state.keeper
        found = procfs.descendants(keeper[0]) if keeper and procfs.find(keeper) else []
        return [process for process in found if process.alive]

    def roles(self, members: Sequence[Member]) -> dict[int, str]:
        known = {role: component.identity for role, component in self.state.components.items()}
        if not self.state.settled:
            known |= {role: p.identity for role, p in roles.components(members).items()}
            if leader := next((p for p in members if p.pid == self.context.service.pid), None):
                known["ray-start"] = leader.identity
        return roles.assign(members, known)

    async def other_nodes(self, timeout: float) -> list[NodeInfo]:
        """Return the cluster's other nodes that are not dead. The cost grows with the cluster."""
        own = self.state.raylet  # Read it first: the run may end during the call.
        return [
            node
            for node in await self.gcs.nodes(timeout)
            if node.state != "dead" and not (own and node.is_of(own))
        ]

    async def keep_token(self) -> None:
        """Store the token that Ray would read now, and use it for all later calls of this run."""
        if self.state.token is None and not self.settings.rotates_token:
            with contextlib.suppress(ValueError):
                token = (await self.settings.credentials()).token
                self._peers.login.keep(token)
                self.save(replace(self.state, token=token))

    async def command(self, argv: Sequence[str], env: Mapping[str, str]) -> Command:
        """Return a command for another process of this run, with the token that Ray started with.

        Since that start, the token file may have changed, or the working directory been removed.
        """
        folder, token = self.context.service.spec.directory, self.state.token
        is_gone = False
        with contextlib.suppress(TimeoutError):
            is_gone = not await blocking.call(folder, lambda: os.path.isdir(folder), CALL_TIMEOUT)
        if token:
            env = {**env, "RAY_AUTH_TOKEN": token}
            with contextlib.suppress(ValueError):
                if (await self.settings.credentials()).token == token:
                    del env["RAY_AUTH_TOKEN"]
        return Command(argv, env, "/" if is_gone else None)

    async def warn_of_worker_nodes(self) -> None:
        """Warn, once, if this head is being stopped while worker nodes are attached."""
        if self.is_head and self.state.raylet and not self.state.counted_workers:
            self.save(replace(self.state, counted_workers=True))
            if others := await self.other_nodes(CALL_TIMEOUT):
                attached = text.counted(len(others), "worker node")
                self.context.record("warning", f"this is the head, with {attached} still attached")
