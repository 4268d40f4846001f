"""Turns a C call into its pyACL twin, by the types of the table.

The twin gets the arguments in order, without the pointers that take results. Its results then fill
those pointers, in order. `adapters.py` has the calls that differ from that.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ge_emu.card.errors import AclError, Code
from ge_emu.card.memory import Span
from ge_emu.card.mistakes import Mistake
from ge_emu.card.reports import CallNames
from ge_emu.compat.ascendcl import pointers, values
from ge_emu.compat.ascendcl.adapters import ADAPTERS
from ge_emu.compat.ascendcl.pointers import ProgramFunction
from ge_emu.compat.ascendcl.table import VARIADIC, CFunction, CParameter, functions
from ge_emu.compat.ascendcl.values import STRING, WORD_BYTES
from ge_emu.compat.pyacl import CALLS
from ge_emu.compat.server.served_card import ServedCard

C_NAMES: CallNames = {
    "finalize": "aclFinalize",
    "set_device": "aclrtSetDevice",
    "set_context": "aclrtSetCurrentContext",
    "memcpy": "aclrtMemcpy",
    "malloc": "aclrtMalloc",
    "free": "aclrtFree",
    "malloc_host": "aclrtMallocHost",
    "free_host": "aclrtFreeHost",
    "process_report": "aclrtProcessReport",
    "get_desc": "aclmdlGetDesc",
    "get_output_dims": "aclmdlGetOutputDims",
    "get_cur_output_dims": "aclmdlGetCurOutputDims",
    "set_dynamic": "aclmdlSetDynamic",
    "get_dataset_tensor_desc": "aclmdlGetDatasetTensorDesc",
    "set_dataset_tensor_desc": "aclmdlSetDatasetTensorDesc",
    "set_input_aipp": "aclmdlSetInputAIPP",
    "dvpp_malloc": "acldvppMalloc",
    "dvpp_free": "acldvppFree",
    "dvpp_create_channel": "acldvppCreateChannel",
}

_ERROR = "aclError"
# Gives the twin's argument for a C argument's value.
_Converter = Callable[[ServedCard, Any], object]


class BoundFunction:
    """One C function. The card must be entered for each of its methods."""

    def __init__(self, declared: CFunction) -> None:
        self._returns = declared.returns
        self._twin = CALLS[declared.twin] if declared.twin else None
        self._adapter = ADAPTERS.get(declared.name)
        self._parameters = [p for p in declared.parameters if p.type != VARIADIC]
        self._types = [values.c_type(parameter.type) for parameter in self._parameters]
        self._converters = list(map(self._converter, self._parameters))

    def _converter(self, parameter: CParameter) -> _Converter | None:
        subject = pointers.subject_of(parameter.name)
        if parameter.type == STRING:
            return lambda card, address: self._text(card, address, subject)
        if values.is_function_pointer(parameter.type) and not self._adapter:
            return lambda card, address: ProgramFunction.at(card, address, subject)
        struct = values.pointee(parameter.type)
        if parameter.type.startswith("const") and values.is_struct(struct):
            return lambda card, address: pointers.read(card, address, struct, subject)
        return None

    def _text(self, card: ServedCard, address: int, subject: str) -> str:
        if not address:
            assert self._twin is not None
            if self._twin.needs_arguments:
                raise AclError(Code.INVALID_PARAM, Mistake.NULL_POINTER, subject)
            return ""
        card.program.follow_working_folder()  # it may be a path
        return card.program.read_string(address, subject)

    def call(self, card: ServedCard, words: bytes) -> int:
        """Make the call, and return its result's word."""
        if self._twin is None:
            raise AclError(Code.API_NOT_SUPPORTED, Mistake.NOT_MODELLED)
        arguments: list[object] = []
        targets: list[tuple[CParameter, Span | None]] = []
        for index, parameter in enumerate(self._parameters):
            value = self._types[index].from_buffer_copy(words, index * WORD_BYTES).value
            convert = self._converters[index]
            if parameter.is_result:  # a bad one is refused before the call has any effect
                targets.append((parameter, pointers.result_span(card, value, parameter)))
            else:
                arguments.append(convert(card, value) if convert else value)
        if self._adapter:
            result = self._adapter(card, self._twin, *arguments)
        else:
            result = self._twin.run(card, arguments)
        if self._returns != _ERROR:
            return self._word(card, result)
        results: Sequence[object] = result if isinstance(result, tuple) else [result]
        for (parameter, span), value in zip(targets, results):
            if span:
                data = values.to_bytes(values.pointee(parameter.type), value)
                span.write(np.frombuffer(data, np.uint8))
        return 0

    def failure(self, card: ServedCard, code: Code) -> int:
        """The result's word for a call that has failed."""
        if self._returns == _ERROR:
            return code
        return self._word(card, self._twin.on_error if self._twin else None)

    def _word(self, card: ServedCard, result: object) -> int:
        if result is None or self._returns == "void":
            return 0
        if isinstance(result, str):
            return card.strings.address_of(result)
        if isinstance(result, ProgramFunction):
            return result.address
        return int.from_bytes(values.to_bytes(self._returns, result), "little")


@functools.cache
def bound_function(name: str) -> BoundFunction:
    """The function of this name. One that only a later library has is not modelled."""
    return BoundFunction(functions().get(name) or CFunction(name, _ERROR, [], ""))
