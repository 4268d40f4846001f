"""The ONNX ops that atc has a parser for, by domain and type, and at which opsets."""

from collections.abc import Container
from dataclasses import dataclass

from ge_emu.chips.rules import data_table

_ANY = range(2**63)


@dataclass(frozen=True)
class Opsets(Container[int]):
    spans: tuple[range, ...] = ()

    @classmethod
    def of(cls, text: str) -> "Opsets":
        """From `any`, or from text such as `11 16-18`."""
        ends = (span.split("-") for span in text.split())
        return cls(
            (_ANY,) if text == "any" else tuple(range(int(e[0]), int(e[-1]) + 1) for e in ends)
        )

    def __contains__(self, opset: object) -> bool:
        return any(opset in span for span in self.spans)

    def __bool__(self) -> bool:
        return bool(self.spans)

    def __str__(self) -> str:
        return " and ".join(f"{s[0]}" + f" to {s[-1]}" * (len(s) > 1) for s in self.spans)


_PARSERS = {
    (row["domain"], row["op"]): Opsets.of(row["opsets"]) for row in data_table("parsers.csv")
}


def parser_opsets(domain: str, op_type: str) -> Opsets:
    """The model's opset for that domain must be among them, whatever the op's own version."""
    return _PARSERS.get((domain or "ai.onnx", op_type), Opsets())
