"""Serves one request of the library: a C function, or one of the library's own."""

import re
import traceback
from collections.abc import Callable
from pathlib import Path

from ge_emu.base.errors import GeError, with_advice
from ge_emu.card.errors import AclError, Code, SegmentationFault
from ge_emu.card.mistakes import Mistake
from ge_emu.card.reports import CallSite
from ge_emu.compat.ascendcl.binding import bound_function
from ge_emu.compat.server.channel import CallReply, CallRequest
from ge_emu.compat.server.served_card import ServedCard

# The libraries that stand between a program's own code and a fault, or our handler of it.
_SYSTEM_LIBRARY = re.compile(r"$|lib(ascendcl|c|pthread|stdc\+\+|c\+\+|[at]san|clang_rt)[.-]")
_FAULTING_FRAME = 2  # after our handler, and the kernel's return from it


def _say_goodbye(card: ServedCard, request: CallRequest) -> int:
    card.program.has_said_goodbye = True
    card.end()
    return 0


def _report_fault(card: ServedCard, request: CallRequest) -> int:
    """Report that the CPU has touched device memory, at the program's own innermost frame."""
    address, *frames = request.words
    sites = []
    for index, frame in enumerate(frames):
        if frame:
            # Every other frame is a return address, which lies after its call.
            sites.append(card.code.call_site("", frame if index == _FAULTING_FRAME else frame - 1))
    own_sites = (
        site
        for site in sites
        if not (_SYSTEM_LIBRARY.match(Path(site.file).name) or site.source.is_in_standard_library)
    )
    with card.entered(next(own_sites, CallSite("", "", 0))):
        block = card.memory.block_at(address)
        card.report(Mistake.CPU_FAULTS_ON_DEVICE_MEMORY, str(block or f"{address:#x}"))
    return 0


_OWN_REQUESTS: dict[str, Callable[[ServedCard, CallRequest], int]] = {
    "goodbye": _say_goodbye,
    "fault": _report_fault,
    "python_mailbox": lambda card, request: card.program.python.resize(*request.words[:2]),
    "python_call": lambda card, request: card.program.python.serve(request.words[0]),
    "python_answer": lambda card, request: card.program.python.take_answer(),
    "python_abandon": lambda card, request: card.program.python.abandon(request.words[0]),
}


def serve(card: ServedCard, request: CallRequest) -> CallReply:
    """Do what the library asks."""
    word = _OWN_REQUESTS.get(request.name, _call_function)(card, request)
    return CallReply(word, card.is_initialised or bool(card.contexts))


def _call_function(card: ServedCard, request: CallRequest) -> int:
    """Make a C call, and return its result's word. No failure gets past this."""
    function = bound_function(request.name)
    with card.entered(card.code.site_of(request)):
        try:
            return function.call(card, request.arguments)
        except AclError as error:
            failure = error
        except SegmentationFault as fault:  # it has been reported
            mistake = Mistake.CPU_TOUCHES_DEVICE_MEMORY
            failure = AclError(Code.INVALID_PARAM, mistake, fault.subject, is_quiet=True)
        except (GeError, OSError, MemoryError) as error:
            failure = AclError(Code.FAILURE, Mistake.HOST_FAILURE, error=with_advice(error))
        except Exception:  # noqa: BLE001 - the program's other calls must still be served
            traceback.print_exc()
            failure = AclError(Code.INTERNAL_ERROR, Mistake.INTERNAL_ERROR)
        card.record_failure(failure)
        return function.failure(card, failure.code)
