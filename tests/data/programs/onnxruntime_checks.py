"""An application on onnxruntime, for `exec` without --onnxruntime. Any release from 1.12 runs it.

add.onnx is y = x + w, where w is 1 unless it is fed. In fp16, 2048 + 1 is 2048.
"""

import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime as ort
from onnxruntime import InferenceSession
from onnxruntime.capi import onnxruntime_pybind11_state as errors

CANN, CPU = "CANNExecutionProvider", "CPUExecutionProvider"
X = np.float32([[2048, 2]])
ON_CHIP, ON_CPU = [[2048, 3]], [[2049, 3]]


def y_of(session, **feeds):
    return session.run(None, {"x": X, **feeds})[0].tolist()


def error_of(function, *arguments):
    try:
        function(*arguments)
    except Exception as error:
        return type(error), str(error)
    raise AssertionError("there was no error")


class Subclass(InferenceSession):
    def __init__(self, path):
        super().__init__(path, providers=[(CANN, {"device_id": 0, "enable_cann_graph": True}), CPU])


assert ort.get_available_providers()[0] == CANN and ort.get_device() == "CPU-CANN"
cpu = InferenceSession("add.onnx")
chip = Subclass("add.onnx")
assert (y_of(cpu), y_of(chip)) == (ON_CPU, ON_CHIP)
assert isinstance(chip, ort.capi.onnxruntime_inference_collection.InferenceSession)
assert (cpu.get_providers(), chip.get_providers()) == ([CPU], [CANN, CPU])
assert chip.get_provider_options()[CANN]["enable_cann_graph"] == "1"
assert [(i.name, i.shape, i.type) for i in chip.get_inputs()] == [("x", ["n", 2], "tensor(float)")]
assert chip.get_modelmeta().custom_metadata_map == {"rate": "16000"}
assert y_of(chip, w=np.float32([1, 5])) == [[2048, 7]] and y_of(chip) == ON_CHIP
assert y_of(chip, x=X.tolist()) == ON_CHIP

for names, feeds in [
    (None, {"x": X.astype(np.float64)}),
    (None, {"x": X.T}),
    (None, {"x": X, "z": X}),
    (None, {"x": 3.0}),
    (None, {}),
    (["q"], {"x": X}),
]:
    assert error_of(chip.run, names, feeds) == error_of(cpu.run, names, feeds)

exact = [{"precision_mode": "must_keep_origin_dtype"}]
assert y_of(InferenceSession(Path("add.onnx").read_bytes(), None, [CANN], exact)) == ON_CPU
cpu.set_providers([CANN])
assert y_of(cpu) == ON_CHIP
cpu.set_providers([CPU])
assert y_of(cpu) == ON_CPU

options = ort.SessionOptions()
weight = ort.OrtValue.ortvalue_from_numpy(np.float32([1, 7]))
options.add_initializer("w", weight)
assert y_of(InferenceSession("add.onnx", options, [CANN])) == [[2048, 9]]

kind, text = error_of(InferenceSession, "add.onnx", None, [(CANN, {"device_id": 1})])
assert kind is errors.Fail and "no device 1" in text

device = "cann" if hasattr(errors.OrtDevice, "cann") else "cpu"
binding = chip.io_binding()
value = ort.OrtValue.ortvalue_from_numpy(X.copy(), device, 0)
binding.bind_ortvalue_input("x", value)
binding.bind_output("y", device)
chip.run_with_iobinding(binding)
(output,) = binding.get_outputs()
assert (output.device_name(), output.numpy().tolist()) == (device, ON_CHIP)
value.update_inplace(np.float32([[4096, 0]]))
buffer = np.zeros((1, 2), np.float32)
binding.bind_output("y", "cpu", 0, np.float32, [1, 2], buffer.ctypes.data)
chip.run_with_iobinding(binding)
assert buffer.tolist() == binding.copy_outputs_to_cpu()[0].tolist() == [[4096, 1]]
binding.bind_cpu_input("x", np.zeros((2, 2), np.float32))
assert error_of(chip.run_with_iobinding, binding)[0] is RuntimeError
assert chip.run_with_ort_values(None, {"x": output})[0].numpy().tolist() == [[2048, 4]]

with ThreadPoolExecutor(3) as pool:
    assert list(pool.map(y_of, [chip] * 6)) == [ON_CHIP] * 6

child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(y_of(chip) != ON_CHIP))
child.start()
child.join()
assert child.exitcode == 0
print("done")
