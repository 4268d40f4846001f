"""`acl.rt` and `acl.mdl`: the exception callback, and what it can ask about a run that failed."""

from ge_emu.card.card import Card
from ge_emu.card.models import faults
from ge_emu.card.models.faults import OpDesc, TaskFault
from ge_emu.compat.pyacl.callbacks import as_callback
from ge_emu.compat.pyacl.calls import MDL, RT, Unsigned

_INVALID_ID = 2**32 - 1


@RT.call()
def set_exception_info_callback(card: Card, callback: object = None) -> None:
    """Set the one callback, or clear it with None."""
    card.exception_callback = None if callback is None else as_callback(card, callback)


@RT.getter(on_error=_INVALID_ID)
def get_device_id_from_exception_info(card: Card, fault: TaskFault) -> int:
    return fault.device


@RT.getter(on_error=_INVALID_ID)
def get_stream_id_from_exception_info(card: Card, fault: TaskFault) -> int:
    return fault.stream_id


@RT.getter(on_error=_INVALID_ID)
def get_task_id_from_exception_info(card: Card, fault: TaskFault) -> int:
    return fault.task_id


@RT.getter(on_error=_INVALID_ID)
def get_thread_id_from_exception_info(card: Card, fault: TaskFault) -> int:
    return fault.thread % 2**32


@RT.getter(on_error=_INVALID_ID)
def get_error_code_from_exception_info(card: Card, fault: TaskFault) -> int:
    return fault.code


@MDL.call(on_error=("", 0, 0, 0, 0))
def create_and_get_op_desc(
    card: Card, device: int, stream_id: int, task_id: int, name_room: Unsigned
) -> OpDesc:
    return faults.describe_op(card, device, stream_id, task_id, name_room)
