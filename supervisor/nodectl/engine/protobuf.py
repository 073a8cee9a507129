"""Builds protobuf classes at import, since generated ones would tie users to one protobuf release.

That is also why gRPC's health protocol is here: `grpcio-health-checking` requires the newest
grpcio and protobuf, so installing it replaces those that the user's other packages need.
"""

import enum
from collections.abc import Mapping
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory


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
