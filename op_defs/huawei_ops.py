"""What Huawei's own ops, which ONNX does not have, have in common."""

from typing import Any

from ge_emu.dialect import Op, SourceNode


class HuaweiOp(Op, abstract=True):
    is_replaceable = True


def import_huawei(op: type[Op], n: SourceNode, **overrides: Any) -> Any:
    """As atc's plugins do, it passes over the attributes that the op does not have."""
    attrs = {a.name: n.attrs[a.name] for a in op.signature.attributes if a.name in n.attrs}
    return n.add(op, *op.signature.spread(n.inputs).values(), **attrs | overrides)
