"""Finds the binary that an address of a running program's code lies in."""

import contextlib
import os
from pathlib import Path

from ge_emu.card.reports import CallSite
from ge_emu.compat.server.channel import CallRequest

_ELF_TYPE = slice(16, 18)
_FIXED_ADDRESS_TYPE = b"\2\0"  # ET_EXEC, which is loaded where it was linked


class CodeMap:
    """Turns the addresses of one process into call sites that outlive it."""

    def __init__(self, process: int) -> None:
        self._maps = Path(f"/proc/{process}/maps")
        self._known: dict[int, tuple[str, int]] = {}

    def site_of(self, request: CallRequest) -> CallSite:
        # A return address lies after its call.
        site = self.call_site(request.name, request.caller - 1)
        if request.origin:
            origin = self.call_site("", request.origin - 1)
            if not Path(origin.file).name.startswith("python"):  # its frames say nothing
                return site._replace(origin=(origin.file, origin.line))
        return site

    def call_site(self, name: str, address: int) -> CallSite:
        if address not in self._known:
            self._known[address] = self._find(address)
        return CallSite(name, *self._known[address], is_compiled=True)

    def _find(self, address: int) -> tuple[str, int]:
        """The binary, and the address as that file counts it. Code in no file has no name."""
        load_addresses: dict[str, int] = {}
        with contextlib.suppress(OSError):
            for line in os.fsdecode(self._maps.read_bytes()).splitlines():
                addresses, _, offset, _, _, *name = line.split(maxsplit=5)
                start, end = (int(part, 16) for part in addresses.split("-"))
                binary = "".join(name)
                if not int(offset, 16):
                    load_addresses[binary] = start
                if start <= address < end and binary.startswith("/"):
                    if _has_fixed_address(binary):
                        return binary, address
                    return binary, address - load_addresses.get(binary, start)
        return "", address


def _has_fixed_address(binary: str) -> bool:
    with contextlib.suppress(OSError), Path(binary).open("rb") as file:
        return file.read(_ELF_TYPE.stop)[_ELF_TYPE] == _FIXED_ADDRESS_TYPE
    return False
