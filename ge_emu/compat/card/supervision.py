"""Running a program as if nothing stood between it and its caller."""

import ctypes
import os
import resource
import signal
import subprocess
from collections.abc import Sequence
from typing import NoReturn

_PASSED_ON = {
    *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM),
}
_FROM_THE_TERMINAL = 0x80  # SI_KERNEL
_PR_SET_PDEATHSIG = 1


def supervise(command: Sequence[str]) -> int:
    """Its exit code, or minus the signal that ended it."""
    prctl, started, early = ctypes.CDLL(None).prctl, [], []  # type: ignore[var-annotated]

    def pass_on(number: int, frame: object = None) -> None:
        started[0].send_signal(number) if started else early.append(number)

    # One that is ignored, as under nohup, stays so for the program.
    numbers = {number for number in _PASSED_ON if signal.getsignal(number) != signal.SIG_IGN}
    before = {number: signal.signal(number, pass_on) for number in numbers}
    try:
        child = subprocess.Popen(
            command, close_fds=False, preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        )
        started.append(child)
        for number in early:
            pass_on(number)
        while child.poll() is None:
            info = signal.sigtimedwait({*numbers, signal.SIGCHLD}, 0.1)
            if info and info.si_signo in numbers:
                # A terminal sends Ctrl-C to the program as well, which must not get it twice.
                is_key = info.si_signo in (signal.SIGINT, signal.SIGQUIT)
                if not (is_key and info.si_code == _FROM_THE_TERMINAL):
                    pass_on(info.si_signo)
        return child.returncode
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def die_of(number: int) -> NoReturn:
    """So that a shell, too, sees how the program ended."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    raise SystemExit(128 + number)
