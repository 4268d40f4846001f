"""A pyACL program for any Python, beside neg.om. Each comment `# report:` has words of one."""

import copy
import ctypes
import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings
from pathlib import Path

import acl
import acl.rt
from acl import mdl


def ok(result):
    *values, code = result if isinstance(result, tuple) else [result]
    assert code == 0, (code, acl.get_recent_err_msg())
    return values[0] if values else None


def error_of(kind, function, *arguments):
    try:
        function(*arguments)
    except kind as error:
        return str(error)
    raise AssertionError(f"{function} raised nothing")


class Block:
    """It is freed in `__del__`, however late."""

    def __init__(self, size):
        self.address = ok(acl.rt.malloc(size, 0))
        self.dataset = mdl.create_dataset()
        ok(mdl.add_dataset_buffer(self.dataset, acl.create_data_buffer(self.address, size)))

    def __del__(self):
        acl.rt.free(self.address)


def bytes_need_no_numpy():
    data = os.urandom(3 * 2**20)
    host = ok(acl.rt.malloc_host(len(data)))
    ok(acl.rt.memcpy(host, len(data), acl.util.bytes_to_ptr(data), len(data), 0))
    assert acl.util.ptr_to_bytes(host, len(data)) == data
    ok(acl.rt.free_host(host))
    assert "numpy" not in sys.modules or "ge_emu" in sys.modules


def a_model_runs():
    import numpy as np

    os.chdir("models")
    model, desc = ok(mdl.load_from_file("neg.om")), mdl.create_desc()
    ok(mdl.get_desc(desc, model))
    assert ok(mdl.get_input_dims(desc, np.int64(0))) == {"name": "x", "dimCount": 2, "dims": [2, 3]}
    source, target, x = Block(24), Block(24), np.arange(6, dtype="f").reshape(2, 3)
    address, same = acl.util.numpy_contiguous_to_ptr(x)
    assert same is x
    ok(acl.rt.memcpy(source.address, 24, address, 24, 1))
    ok(mdl.execute(model, source.dataset, target.dataset))
    host = ok(acl.rt.malloc_host(24))
    view = acl.util.ptr_to_numpy(host, (2, 3), 11)  # report: was used after acl.rt.free_host
    ok(acl.rt.memcpy(host, 24, target.address, 24, 2))
    assert view.dtype == "f" and (view == -x).all()
    ok(acl.rt.free_host(host)), view.sum()
    address = acl.util.numpy_to_ptr(x.astype("i"))
    acl.rt.memcpy(source.address, 24, address, 24, 1)  # report: no longer exists
    mdl.execute(model, source.dataset, target.dataset)  # report: is given as int32
    ok(mdl.unload(model))
    assert "not numpy.int64" in error_of(TypeError, acl.rt.malloc, np.int64(4), 0)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        acl.util.numpy_to_ptr(x.T)  # report: not contiguous
    assert [(w.category, Path(w.filename).name) for w in warned] == [
        (DeprecationWarning, "pyacl_checks.py")
    ]


def bad_calls_raise():
    assert "PosixPath" in error_of(TypeError, mdl.load_from_file, Path("neg.om"))
    assert "must be int, not __main__.Block" in error_of(TypeError, acl.rt.free, Block(8))
    assert "not bytearray" in error_of(ValueError, acl.util.bytes_to_ptr, bytearray(4))
    assert "not modelled" in error_of(NotImplementedError, getattr, acl.prof, "init")
    assert "free" in dir(acl.rt) and not hasattr(acl, "ACL_SUCCESS")
    assert copy.deepcopy(acl.rt.free) is acl.rt.free


def callbacks_get_their_own_objects():
    context, stream, done = ok(acl.rt.get_context()), ok(acl.rt.create_stream()), threading.Event()

    def listen(context):
        ok(acl.rt.set_context(context))
        while not done.is_set():
            acl.rt.process_report(20)

    def note(seen):
        seen.append((threading.get_ident(), ok(acl.rt.get_context())))

    listener, seen = ok(acl.util.start_thread(listen, context)), []
    ok(acl.rt.subscribe_report(listener, stream))
    for _ in range(50):
        ok(acl.rt.launch_callback(note, seen, 1, stream))
    acl.rt.launch_callback(int, "x", 1, stream)  # report: the callback raised ValueError("invalid
    ok(acl.rt.launch_callback(threading.Event.set, done, 1, stream))
    ok(acl.rt.synchronize_stream(stream)), ok(acl.util.stop_thread(listener))
    ok(acl.rt.unsubscribe_report(listener, stream)), ok(acl.rt.destroy_stream(stream))
    assert seen == [(listener, context)] * 50
    gc.collect()
    assert sys.getrefcount(seen) <= 2, "the card still holds it"
    failed = ok(acl.util.start_thread(lambda: 1 / 0, None))
    assert "ZeroDivisionError" in error_of(RuntimeError, acl.util.stop_thread, failed)


def ctrl_c_ends_a_wait():
    ok(acl.rt.subscribe_report(threading.get_ident(), 0))
    timer = threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT])
    timer.start()
    start = time.monotonic()
    error_of(KeyboardInterrupt, acl.rt.process_report, 20_000)
    assert time.monotonic() - start < 10
    timer.join()
    ok(acl.rt.launch_callback(sys.exit, 5, 1, 0))
    assert error_of(SystemExit, acl.rt.process_report, 100) == "5"
    acl.rt.process_report(-1)  # report: no other thread could launch a callback
    ok(acl.rt.unsubscribe_report(threading.get_ident(), 0))


def c_code_has_the_same_card():
    if "ge_emu" in sys.modules:
        return
    library, context = ctypes.CDLL("libascendcl.so"), ctypes.c_uint64()
    assert library.aclrtGetCurrentContext(ctypes.byref(context)) == 0
    assert context.value == ok(acl.rt.get_context())


def worker(is_forked):
    assert acl.rt.get_context()[1] == 107002
    ok(acl.rt.set_device(0))
    if is_forked:
        acl.rt.malloc(16, 0)  # report: 1 block, 16 bytes in all, was never freed


def workers_start_afresh():
    methods = ("fork", "spawn")
    workers = [
        multiprocessing.get_context(method).Process(target=worker, args=[method == "fork"])
        for method in methods
    ]
    [each.start() for each in workers], [each.join() for each in workers]
    assert [each.exitcode for each in workers] == [0, 0]


if __name__ == "__main__":
    ok(acl.init()), ok(acl.rt.set_device(0))
    bytes_need_no_numpy()
    workers_start_afresh()
    a_model_runs()
    bad_calls_raise()
    callbacks_get_their_own_objects()
    ctrl_c_ends_a_wait()
    c_code_has_the_same_card()
    if "ge_emu" not in sys.modules:  # what the card still holds must not keep `kept` alive
        ok(acl.rt.set_exception_info_callback(error_of))
    kept = Block(8)
    kept.cycle = kept
    acl.rt.free_host(kept.address)  # report: must be freed by acl.rt.free
    acl.rt.malloc(40, 0)  # report: 1 block, 40 bytes in all, was never freed
    print("done")
