"""The gRPC probe. It is apart from the others, since loading gRPC takes 15 MB."""

import functools

import grpc

from nodectl.engine import shortage
from nodectl.engine.network_probes import ProbeError
from nodectl.engine.protobuf import HEALTH_CHECK, HealthReply, HealthRequest, HealthStatus

GRPC_OPTIONS = (
    ("grpc.enable_http_proxy", 0),
    # So that a new channel does not inherit the failures and the backoff of an earlier one.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_receive_message_length", 256 << 20),
    # A fixed window. The pings that size one would be a quarter of the cost of each check.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 4 << 20),
)


@functools.cache
def keep_running() -> grpc.aio.Channel:
    """Start gRPC for good, with a channel that never connects. Raises `HinderedError`.

    It would otherwise start anew for each probe, and it aborts if it then gets no descriptor.
    """
    shortage.check_now()
    return grpc.aio.insecure_channel("unix:/dev/null")


async def probe(address: str, service: str) -> None:
    keep_running()
    async with grpc.aio.insecure_channel(address, GRPC_OPTIONS) as channel:
        check = channel.unary_unary(
            HEALTH_CHECK, HealthRequest.SerializeToString, HealthReply.FromString
        )
        try:
            reply = await check(HealthRequest(service=service))
        except grpc.aio.AioRpcError as error:
            raise ProbeError(f"{address}: {error.code().name}") from None
    if reply.status != HealthStatus.SERVING:
        names = {status.value: status.name for status in HealthStatus}
        raise ProbeError(names.get(reply.status, f"status {reply.status}"))
