"""Protobuf classes and the gRPC health probe. Loading gRPC takes 15 MB, so this is imported late.

gRPC's health protocol is defined here because `grpcio-health-checking` requires the newest grpcio
and protobuf, so installing it replaces the versions that the user's other packages need.
"""

import enum
import functools
from collections.abc import Mapping
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from nodectl.engine import blocking
from nodectl.engine.probes import ProbeError
from nodectl.linux.fs import OutOfResourcesError


def classes(schema: Mapping[str, Mapping[int, str]]) -> dict[str, Any]:
    """Return a class for each message. A field is its number and "[repeated] TYPE NAME"."""
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="nodectl.proto", syntax="proto3")
    for message, fields in schema.items():
        declared = file.message_type.add(name=message)
        for number, declaration in fields.items():
            *repeated, kind, name = declaration.split()
            added = declared.field.add(name=name, number=number)
            added.label = field.LABEL_REPEATED if repeated else field.LABEL_OPTIONAL
            if kind in schema:
                added.type, added.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                added.type = getattr(field, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in schema
    }


HEALTH_SERVICE = "grpc.health.v1.Health"
HEALTH_CHECK = f"/{HEALTH_SERVICE}/Check"
HealthRequest, HealthReply = classes(
    {"HealthRequest": {1: "string service"}, "HealthReply": {1: "int32 status"}}
).values()


class HealthStatus(enum.IntEnum):
    UNKNOWN = 0
    SERVING = 1
    NOT_SERVING = 2
    SERVICE_UNKNOWN = 3


GRPC_OPTIONS = (
    ("grpc.enable_http_proxy", 0),
    # So that a new channel does not inherit the failures and the backoff of an earlier one.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_receive_message_length", 256 << 20),
    # A fixed flow-control window: BDP pings would be a quarter of the cost of each check.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 4 << 20),
)


@functools.cache
def keep_running() -> grpc.aio.Channel:
    """Keep gRPC initialised, with a channel that never connects. Raises `OutOfResourcesError`.

    gRPC would otherwise initialise for each probe, and it aborts if it then gets no descriptor.
    """
    if why := blocking.shortage():
        raise OutOfResourcesError(why)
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
