"""Ctrl-C inside onnxruntime. Python would see it only once the run has ended by itself."""

import contextlib
import signal
import socket
import threading
from collections.abc import Iterator
from typing import Any

running: set[Any] = set()  # the RunOptions of each run under way


@contextlib.contextmanager
def ending_runs_on_ctrl_c() -> Iterator[None]:
    """For the main thread of a command. A run then stops after its current kernel."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    reader, writer = socket.socketpair()

    def watch() -> None:
        with reader:
            while numbers := reader.recv(64):
                for options in running.copy() if signal.SIGINT in numbers else ():
                    options.terminate = True

    with writer:
        writer.setblocking(False)
        before = signal.set_wakeup_fd(writer.fileno())
        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            signal.set_wakeup_fd(before)
