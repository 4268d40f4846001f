"""An ais_bench program for any Python, beside neg.om. Each comment `# report:` has words of one."""

import contextlib
import gc
import io
import json
import os
from pathlib import Path

import acl
import aclruntime
import numpy as np
from ais_bench.infer.interface import InferSession, MemorySummary, MultiDeviceSession
from ais_bench.infer.summary import summary
from pyacl_checks import error_of

MODEL = Path("models/neg.om")
X = np.arange(6, dtype="f").reshape(2, 3)


class Doubled(InferSession):
    def __init__(self, factor):
        self.factor = factor
        super().__init__(0, model_path=MODEL)
        self.runs = []

    def run(self, feeds, out_array=False):
        self.runs.append(feeds[0].shape)
        return super().run([self.factor * feeds[0]], out_array)


class LikeTorch:
    type = "float"

    def numpy(self):
        return X


class Owner:
    """Its `__del__` uses a session that is in the same cycle."""

    def __init__(self):
        self.session, self.results = InferSession(0, MODEL), []

    def __del__(self):
        self.results += self.session.infer([X]) + self.session.infer([X])


def free_bytes():
    return acl.rt.get_mem_info(0)[0]


def feeds_and_results(session):
    for feeds in ([X], (X.T.copy().T,), X[None], iter([X]), [LikeTorch()]):
        (y,) = session.infer(feeds)
        assert (type(y), y.dtype, y.tolist()) == (np.ndarray, X.dtype, (-X).tolist())
        y += 1
    session.run([np.repeat(X, 2, 1)[:, ::2]])  # report: not contiguous
    session.infer([X.astype("i")])  # report: is given as int32
    assert "float64 [2, 3]" in error_of(RuntimeError, session.infer, [X.astype(float)])
    assert "no list as a feed" in error_of(RuntimeError, session.infer, [[1.0]])
    assert "division" in error_of(ZeroDivisionError, session.infer, (1 / 0 for _ in "a"))
    assert (MultiDeviceSession(MODEL).infer({0: [[X]]})[0][0][0] == -X).all()


def descriptions_and_tensors(session):
    (desc,) = session.get_inputs()
    assert (desc.name, desc.shape, desc.datatype.name) == ("x", [2, 3], "float32")
    assert desc.datatype is aclruntime.float32 is aclruntime.dtype.float32
    assert isinstance(desc, aclruntime.tensor_desc) and desc == session.get_inputs()[0]
    assert isinstance(session.session, aclruntime.InferenceSession)
    assert not hasattr(session, "nothing") and MemorySummary.get_h2d_time_list() == []
    options = aclruntime.session_options()
    options.loop = 3
    inner = aclruntime.InferenceSession(str(MODEL), 0, options)
    tensor = aclruntime.Tensor(X)
    tensor.to_device(0)
    for feeds in ({"x": tensor}, [aclruntime.BaseTensor(X.ctypes.data, X.nbytes)]):
        (y,) = inner.run([inner.get_outputs()[0].name], feeds)
        assert "to_host" in error_of(RuntimeError, np.array, y)
        y.to_host()
        assert (np.array(y) == -X).all() and y.type == aclruntime.type.memory_host
    assert len(inner.sumary().exec_time_list) == 6
    strided = aclruntime.Tensor(X.T)  # report: ignores strides
    assert np.array(strided).tolist() == [[0, 1], [2, 3], [4, 5]]
    for array in (np.float16(2), np.zeros((0, 3), bool), np.arange(2**18)):
        back = np.array(aclruntime.Tensor(array))
        assert (back.dtype, back.shape, back.tobytes()) == (
            array.dtype,
            array.shape,
            array.tobytes(),
        )


def subclasses_and_lifetimes():
    before = free_bytes()
    doubled = Doubled(2)
    assert isinstance(doubled, InferSession) and free_bytes() < before
    assert (doubled.infer([X])[0] == -2 * X).all() and doubled.runs == [(2, 3)]
    del doubled
    assert free_bytes() == before
    owner = Owner()
    owner.cycle, results = owner, owner.results
    del owner
    gc.collect()
    assert (len(results), free_bytes()) == (2, before)


def printing():
    summary.npu_compute_time_list.append(2.0)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        InferSession(0, MODEL, debug=True)
        summary.report(1, "times")
    assert "name='x'" in output.getvalue() and "mean = 2" in output.getvalue()
    assert json.loads(Path("times_summary.json").read_text())["throughput"] == 500


def a_forked_process_cannot_use_a_proxy(session):
    if hasattr(InferSession, "_ge_emu_origin"):
        if not os.fork():
            os._exit("forked from" not in error_of(RuntimeError, session.infer, [X]))
        assert os.wait()[1] == 0


session = InferSession(0, MODEL)
feeds_and_results(session)
descriptions_and_tensors(session)
gc.collect()
subclasses_and_lifetimes()
printing()
a_forked_process_cannot_use_a_proxy(session)
last = Owner()
print("done")
