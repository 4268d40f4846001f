"""The exception callback, which hears of each run of a model that fails.

A whole model is one task here, and the tensors inside it lie in no memory of the card. So a
fault's tensors are the model's inputs and outputs, where a card gives those of one op.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ge_emu.card.callbacks import call_back
from ge_emu.card.card import Card
from ge_emu.card.errors import AclError, Code
from ge_emu.card.handles import Handle
from ge_emu.card.mistakes import Mistake
from ge_emu.card.models.datasets import TensorDesc


@dataclass(eq=False)
class TaskFault(Handle):
    """A run that failed. Its handle lasts as long as the callback."""

    noun = "exception info"
    device: int
    stream_id: int
    thread: int
    op_name: str
    inputs: list[TensorDesc]
    outputs: list[TensorDesc]
    task_id: int = 0
    code: int = int(Code.MODEL_EXECUTE)


class OpDesc(NamedTuple):
    """A name, and two arrays of descs. An array is the handle of its first desc."""

    name: str
    inputs: int
    input_count: int
    outputs: int
    output_count: int


def announce(card: Card, fault: TaskFault) -> None:
    """Call the exception callback, if there is one, on the thread that found the fault."""
    callback = card.exception_callback
    if callback is None:
        return
    fault.task_id = card.faults[-1].task_id + 1 if card.faults else 0
    card.faults.append(fault)
    call = card.call
    handle = card.register(fault, must_be_freed=False)
    try:
        card.unlocked(lambda: call_back(card, call, callback, handle))
    finally:
        card.unregister(fault)


def describe_op(card: Card, device: int, stream_id: int, task_id: int, name_room: int) -> OpDesc:
    """Describe a recent fault. The application must destroy both arrays."""
    ids = device, stream_id, task_id
    fault = next((f for f in card.faults if (f.device, f.stream_id, f.task_id) == ids), None)
    if fault is None:
        raise AclError(Code.GE_FAILURE, Mistake.NO_SUCH_FAULT)
    needed = len(fault.op_name.encode()) + 1
    if name_room < needed:
        mistake = Mistake.SETTING_BUFFER_TOO_SMALL
        raise AclError(Code.INVALID_PARAM, mistake, "the op's name", needed=needed, size=name_room)
    inputs = _register_array(card, fault.inputs)
    outputs = _register_array(card, fault.outputs)
    return OpDesc(fault.op_name, inputs, len(fault.inputs), outputs, len(fault.outputs))


def _register_array(card: Card, descs: Sequence[TensorDesc]) -> int:
    if not descs:
        return 0
    first, *rest = (replace(desc) for desc in descs)
    first.followers = tuple(rest)
    for desc in rest:
        card.register(desc, must_be_freed=False)
    return card.register(first)
