"""Ctrl-C inside onnxruntime. Python would see it only once the run has ended by itself."""

import atexit
import contextlib
import os
import signal
import socket
import threading
import time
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


has_ended = threading.Event()


@atexit.register
def _await_daemons() -> None:
    """Python stops a daemon thread wherever it is, and inside onnxruntime that aborts."""
    has_ended.set()
    while running:
        time.sleep(0.005)


os.register_at_fork(after_in_child=running.clear)
