"""Message classes for the .proto files in ascend_files/schemas, and a reader of protobuf text.

`pip install` compiles the .proto files to one descriptor set, so install again after editing one.
The classes are made from it at run time, so mypy knows no fields, and a message's type is `Any`.
"""

import functools
import re
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from ge_emu.base.built_files import built_file
from ge_emu.base.errors import GeError, punctuation_hint, unknown_name
from ge_emu.base.files import Lines


@functools.cache
def _descriptors() -> descriptor_pool.DescriptorPool:
    pool = descriptor_pool.DescriptorPool()
    data = built_file("schemas.binpb").read_bytes()
    for file in descriptor_pb2.FileDescriptorSet.FromString(data).file:
        pool.Add(file)
    return pool


@functools.cache
def message_class(name: str) -> Any:
    """The class of the message with this full name, such as `om.Model`."""
    return message_factory.GetMessageClass(_descriptors().FindMessageTypeByName(name))


def parse_text(file: Lines, message_name: str, code: str | None = None) -> Any:
    """Parse a message in protobuf's text format. An error names the line and the choices."""
    try:
        return text_format.Parse(file.text, message_class(message_name)())
    except text_format.ParseError as error:
        lines = file.text.split("\n")
        number = min(error.GetLine() or len(lines), len(lines))
        line = lines[number - 1].partition("#")[0].strip()
        raise GeError(f"{file.origin}, line {number}: {_explain(error, line)}", code=code) from None


def _explain(error: text_format.ParseError, line: str) -> str:
    """Reword protobuf's error about `line`, adding the names that it would have taken."""
    reason = re.sub(r"^\d+:\d+ : ('.*': )?", "", str(error))
    if hint := punctuation_hint(line):
        return f"cannot read {line!r}{hint}"
    if match := re.search(r'"(\w+)" has no field named "(.*)"', reason):
        fields = _descriptors().FindMessageTypeByName(match[1]).fields_by_name
        return str(unknown_name("field", match[2], fields))
    if match := re.search(r'Enum type "(\w+)" has no value named (.*)\.', reason):
        values = _descriptors().FindEnumTypeByName(match[1]).values_by_name
        return str(unknown_name(match[1], match[2], values))
    if line:
        return f"cannot read {line!r}: {reason.rstrip('.')}"
    return reason
