"""`acl.rt`: devices, contexts and memory."""

from ge_emu.card import transfers
from ge_emu.card.card import Card
from ge_emu.card.memory import MemoryKind
from ge_emu.card.pitched_copies import PitchedCopy
from ge_emu.card.streams import DeviceContext
from ge_emu.compat.pyacl.calls import RT, Unsigned

# The run modes
ACL_DEVICE = 0
ACL_HOST = 1


@RT.call()
def set_device(card: Card, device: int) -> None:
    card.set_device(device)


@RT.call(cleans_up=True)
def reset_device(card: Card, device: int) -> None:
    card.reset_device(device)


@RT.call(on_error=0)
def get_device(card: Card) -> int:
    return card.probe_context().device


@RT.call(on_error=0)
def get_device_count(card: Card) -> int:
    return card.settings.devices


@RT.call(on_error=0)
def get_run_mode(card: Card) -> int:
    return ACL_DEVICE if card.settings.is_board else ACL_HOST


@RT.call(on_error=0)
def create_context(card: Card, device: int) -> int:
    return card.create_context(device).handle


@RT.call(on_error=0)
def get_context(card: Card) -> int:
    return card.probe_context().handle


@RT.call()
def set_context(card: Card, context: DeviceContext) -> None:
    card.set_context(context)


@RT.call(cleans_up=True)
def destroy_context(card: Card, context: DeviceContext) -> None:
    card.destroy_context(context)


@RT.call(on_error=0)
def malloc(card: Card, size: Unsigned, policy: int) -> int:
    """Allocate device memory. The policy for huge pages has no effect here."""
    return transfers.allocate(card, MemoryKind.DEVICE, size)


@RT.call(on_error=0)
def malloc_align32(card: Card, size: Unsigned, policy: int) -> int:
    """Allocate device memory. Here it is padded like any other block."""
    return transfers.allocate(card, MemoryKind.DEVICE, size)


@RT.call(on_error=0)
def malloc_cached(card: Card, size: Unsigned, policy: int) -> int:
    """Allocate device memory. No cache stands between it and the CPU here."""
    return transfers.allocate(card, MemoryKind.DEVICE, size)


@RT.call()
def mem_flush(card: Card, address: Unsigned, size: Unsigned) -> None:
    """Check the range. There is no cache to write back."""
    card.span(address, size, "the range")


@RT.call()
def mem_invalidate(card: Card, address: Unsigned, size: Unsigned) -> None:
    """Check the range. There is no cache to empty."""
    card.span(address, size, "the range")


@RT.call(cleans_up=True)
def free(card: Card, address: Unsigned) -> None:
    transfers.free(card, MemoryKind.DEVICE, address)


@RT.call(on_error=0)
def malloc_host(card: Card, size: Unsigned) -> int:
    return transfers.allocate(card, MemoryKind.HOST, size)


@RT.call(cleans_up=True)
def free_host(card: Card, address: Unsigned) -> None:
    transfers.free(card, MemoryKind.HOST, address)


@RT.call(on_error=(0, 0))
def get_mem_info(card: Card, attribute: int) -> tuple[int, int]:
    return transfers.memory_info(card, attribute)


@RT.call()
def memcpy(
    card: Card, target: Unsigned, limit: Unsigned, source: Unsigned, count: Unsigned, kind: int
) -> None:
    transfers.copy(card, target, limit, source, count, kind)


@RT.call()
def memcpy_async(
    card: Card,
    target: Unsigned,
    limit: Unsigned,
    source: Unsigned,
    count: Unsigned,
    kind: int,
    stream: Unsigned,
) -> None:
    transfers.copy_async(card, target, limit, source, count, kind, stream)


@RT.call()
def memcpy2d(
    card: Card,
    target: Unsigned,
    target_pitch: Unsigned,
    source: Unsigned,
    source_pitch: Unsigned,
    width: Unsigned,
    height: Unsigned,
    kind: int,
) -> None:
    PitchedCopy(target, target_pitch, source, source_pitch, width, height).run(card, kind)


@RT.call()
def memcpy2d_async(
    card: Card,
    target: Unsigned,
    target_pitch: Unsigned,
    source: Unsigned,
    source_pitch: Unsigned,
    width: Unsigned,
    height: Unsigned,
    kind: int,
    stream: Unsigned,
) -> None:
    PitchedCopy(target, target_pitch, source, source_pitch, width, height).queue(card, kind, stream)


@RT.call()
def memset(card: Card, target: Unsigned, limit: Unsigned, value: int, count: Unsigned) -> None:
    transfers.fill(card, target, limit, value, count)


@RT.call()
def memset_async(
    card: Card, target: Unsigned, limit: Unsigned, value: int, count: Unsigned, stream: Unsigned
) -> None:
    transfers.fill_async(card, target, limit, value, count, stream)
