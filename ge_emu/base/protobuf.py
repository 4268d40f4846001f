"""Classes for the protobuf messages of other programs, from a short schema of the fields in use."""

import re
from collections.abc import Mapping
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_FIELD = descriptor_pb2.FieldDescriptorProto


def message_classes(schema: Mapping[str, str]) -> dict[str, Any]:
    """Each message's fields are written as `1 int64* dim`, between commas. A * is repeated."""
    file = descriptor_pb2.FileDescriptorProto(name="schema.proto")
    for name, fields in schema.items():
        message = file.message_type.add(name=name)
        for number, kind, star, label in re.findall(r"(\d+) (\w+)(\*?) (\w+)", fields):
            field = message.field.add(name=label, number=int(number))
            field.label = _FIELD.LABEL_REPEATED if star else _FIELD.LABEL_OPTIONAL
            if kind in schema:
                field.type_name = f".{kind}"
            else:
                field.type = getattr(_FIELD, f"TYPE_{kind.upper()}")
                if star and kind not in ("bytes", "string"):
                    field.options.packed = True
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {n: message_factory.GetMessageClass(pool.FindMessageTypeByName(n)) for n in schema}
