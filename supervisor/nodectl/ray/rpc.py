"""Calls to the GCS and to a raylet. Each has a timeout, and fails with `CallError`."""

import functools
import time
from typing import Any, Literal

import grpc
from msgspec import Struct

from nodectl.core import text
from nodectl.core.ray import output
from nodectl.core.ray_state import StoreUsage
from nodectl.engine.network_probes import GRPC_OPTIONS
from nodectl.engine.protobuf import HEALTH_CHECK, HealthReply, HealthRequest, HealthStatus
from nodectl.ray import messages
from nodectl.ray.messages import CLASSES
from nodectl.ray.settings import Settings

_REFUSALS = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED)


class CallError(Exception):
    def __init__(self, why: str, *, refused: bool = False) -> None:
        super().__init__(why)
        self.refused = refused
        """Our credentials were refused, so trying again will not help."""


class NodeInfo(Struct, frozen=True):
    """One entry of the GCS's list of nodes."""

    id: str
    state: Literal["alive", "draining", "dead"]
    address: str = ""
    hostname: str = ""
    port: int = 0
    raylet_socket: str = ""
    started_ms: int = 0
    is_head: bool = False
    totals: dict[str, float] = {}
    activity: tuple[str, ...] = ()
    """In Ray's words, what keeps the node busy."""
    death_reason: int = 0
    death_text: str = ""

    @classmethod
    def of(cls, node: Any) -> "NodeInfo":
        draining = node.snapshot.state == messages.SNAPSHOT_DRAINING
        return cls(
            id=node.id.hex(),
            state="dead"
            if node.state == messages.NODE_DEAD
            else "draining"
            if draining
            else "alive",
            address=node.address,
            hostname=node.hostname,
            port=node.port,
            raylet_socket=node.raylet_socket,
            started_ms=node.started_ms,
            is_head=node.is_head,
            totals={amount.name: amount.value for amount in node.totals},
            activity=tuple(node.snapshot.activity),
            death_reason=node.death.reason,
            death_text=node.death.text,
        )

    @property
    def was_drained(self) -> bool:
        return self.death_reason in messages.DEATH_DRAINED or output.REMOVED in self.death_text


class Peer:
    def __init__(self, address: str, settings: Settings) -> None:
        self.address = address
        self._settings = settings
        self._channel: grpc.aio.Channel | None = None

    def _open(self) -> grpc.aio.Channel:
        if self._channel is None:
            try:
                tls = self._settings.tls()
            except ValueError as error:
                raise CallError(str(error), refused=True) from None
            self._channel = (
                grpc.aio.secure_channel(
                    self.address, grpc.ssl_channel_credentials(*tls), GRPC_OPTIONS
                )
                if tls
                else grpc.aio.insecure_channel(self.address, GRPC_OPTIONS)
            )
        return self._channel

    def disconnect(self) -> None:
        """Drop the channel, so that the next call resolves the name again and skips any backoff."""
        self._channel = None

    async def _call(self, path: str, request: Any, reply: Any, timeout: float) -> Any:
        token = self._settings.token()
        if not (token.isascii() and token.isprintable()):
            source = self._settings.token_source
            raise CallError(f"the token in {source} is not one line of ASCII", refused=True)
        channel = self._open()
        method = channel.unary_unary(path, type(request).SerializeToString, reply.FromString)
        metadata = (("authorization", f"Bearer {token}"),) if token else ()
        try:
            return await method(request, timeout=timeout, metadata=metadata)
        except grpc.aio.AioRpcError as error:
            self.disconnect()
            raise self._explain(error, timeout, token) from None

    def _explain(self, error: grpc.aio.AioRpcError, timeout: float, token: str) -> CallError:
        source = self._settings.token_source
        if error.code() in _REFUSALS:
            why = f"it refuses the token in {source}" if token else f"it wants a token in {source}"
            return CallError(f"{why} (use the head's)", refused=True)
        if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
            return CallError(f"no answer in {text.duration(timeout)}")
        details = error.details() or error.code().name
        if "SSL_ERROR_SSL" in details or "CERTIFICATE_VERIFY_FAILED" in details:
            reason = text.shorten(text.printable(details.rpartition("routines:")[2]), 100)
            advice = "RAY_USE_TLS and the certificates must match the head's"
            return CallError(f"TLS failed: {reason.strip(':')} ({advice})", refused=True)
        if "Connection refused" in details:
            details = "connection refused"
        elif "resolving" in details or "DNS" in details:
            details = "its name does not resolve"
        details = details.rpartition("last error: ")[2]
        return CallError(text.shorten(text.printable(details.replace(token or "\0", "***")), 200))

    async def _ray(self, method: str, reply: str, timeout: float, request: Any = None) -> Any:
        request = CLASSES["Empty"]() if request is None else request
        answer = await self._call(f"/ray.rpc.{method}", request, CLASSES[reply], timeout)
        if (status := getattr(answer, "status", None)) and status.code:
            raise CallError(text.printable(status.message))
        return answer


class Gcs(Peer):
    async def check(self, timeout: float) -> None:
        answer = await self._call(HEALTH_CHECK, HealthRequest(), HealthReply, timeout)
        if answer.status != HealthStatus.SERVING:
            raise CallError("it is not serving")

    async def check_tables(self, timeout: float) -> None:
        # The list of nodes comes from memory. A key is looked up where the tables are stored.
        key = CLASSES["Key"](key=b"nodectl")
        await self._ray("InternalKVGcsService/InternalKVExists", "Outcome", timeout, key)

    async def nodes(self, timeout: float) -> list[NodeInfo]:
        answer = await self._ray("NodeInfoGcsService/GetAllNodeInfo", "Nodes", timeout)
        return [NodeInfo.of(node) for node in answer.nodes]

    async def available(self, timeout: float) -> dict[str, dict[str, float]]:
        method = "NodeResourceInfoGcsService/GetAllAvailableResources"
        answer = await self._ray(method, "AllAvailable", timeout)
        return {node.id.hex(): {a.name: a.value for a in node.amounts} for node in answer.nodes}

    async def actor_pids(self, node_id: str, timeout: float) -> set[int]:
        answer = await self._ray("ActorInfoGcsService/GetAllActorInfo", "Actors", timeout)
        alive = (actor for actor in answer.actors if actor.state == messages.ACTOR_ALIVE)
        return {actor.pid for actor in alive if actor.place.node_id.hex() == node_id}

    async def drain(self, node_id: str, reason: str, deadline: float, timeout: float) -> None:
        request = CLASSES["DrainRequest"](
            id=bytes.fromhex(node_id),
            reason=messages.DRAIN_PREEMPTION,
            text=reason,
            deadline_ms=int((time.time() + deadline - time.monotonic()) * 1000),
        )
        method = "autoscaler.AutoscalerStateService/DrainNode"
        answer = await self._ray(method, "DrainReply", timeout, request)
        if not answer.accepted:
            raise CallError(text.printable(answer.text) or "it was turned down")

    async def unregister(self, node_id: str, expected: bool, why: str, timeout: float) -> None:
        reason = messages.DEATH_EXPECTED if expected else messages.DEATH_UNEXPECTED
        death = CLASSES["Death"](reason=reason, text=why)
        request = CLASSES["UnregisterRequest"](id=bytes.fromhex(node_id), death=death)
        await self._ray("NodeInfoGcsService/UnregisterNode", "Empty", timeout, request)


class Raylet(Peer):
    async def check(self, timeout: float) -> None:
        # Its gRPC health service answers from another thread. This call needs the main one.
        await self._ray("NodeManagerService/GetSystemConfig", "Empty", timeout)

    async def store_usage(self, timeout: float) -> StoreUsage:
        store = (await self._ray("NodeManagerService/GetNodeStats", "Stats", timeout)).store
        return StoreUsage(store.used, store.capacity)


class Peers:
    """Keeps one connection for each address."""

    def __init__(self, settings: Settings) -> None:
        self.gcs = functools.lru_cache(1)(lambda address: Gcs(address, settings))
        self.raylet = functools.lru_cache(1)(lambda address: Raylet(address, settings))
