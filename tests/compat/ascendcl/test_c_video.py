"""Video from C++, and the example that finds boxes in it."""

from pathlib import Path

import av
import numpy as np
import onnx
import pytest
from helpers import parse
from videos import H264_HIGH, HEIGHT, WIDTH, packets_of, played

EXAMPLE = Path(__file__).parents[3] / "examples/detect_video/run.sh"


def test_b_frames_are_decoded_and_encoded_again(compiled, on_card):
    numbers, packets = zip(*packets_of(H264_HIGH))
    assert list(numbers) != sorted(numbers)
    for index, packet in enumerate(packets):
        Path(str(index)).write_bytes(packet)
    program = compiled("video.cpp", "-fsanitize=thread")
    ran = on_card("setarch", "--addr-no-randomize", program, str(len(packets)), "1")
    assert ran == (0, [str(send) for send in np.argsort(numbers)], [])
    expected = np.stack([frame.to_ndarray(format="nv12") for frame in played(H264_HIGH, packets)])
    pictures = np.fromfile("pictures", np.uint8).reshape(-1, HEIGHT * 3 // 2, 144)
    np.testing.assert_array_equal(pictures[..., :WIDTH], expected)
    again = [f.to_ndarray(format="nv12") for f in played(H264_HIGH, [Path("stream").read_bytes()])]
    assert np.abs(np.int32(again) - expected).mean() < 2


def test_the_example(on_card):
    """The detector's classes are the three colours, and its boxes the cells of a 4 x 4 grid."""
    y, x = np.mgrid[80:640:160, 80:640:160].reshape(2, 16)
    cells = np.float32([[x, y, np.full(16, 160), np.full(16, 160)]])
    text = """(float[1,3,640,640] images) => (float[1,7,16] head) {
        mean = AveragePool<kernel_shape=[160,160], strides=[160,160]>(images)
        scores = Reshape(mean, shape) head = Concat<axis=1>(cells, scores) }"""
    onnx.save(parse(text, cells=cells, shape=np.int64([1, 3, 16])), "net.onnx")
    with av.open("video.h264", "w") as file:
        stream = file.add_stream("libx264", 25, width=320, height=256)
        for step in range(4):
            pixels = np.zeros((256, 320, 3), np.uint8)
            pixels[64:128, 80 * step : 80 * step + 80, step % 3] = 255
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        file.mux(stream.encode(None))
    code, out, reports = on_card("bash", EXAMPLE, "net.onnx", "video.h264", soc="Ascend310B4")
    assert (code, reports) == (0, [])
    boxes = [line.split() for line in out if line.startswith("frame")]
    for step, (_, frame, _, label, _, score, _, *edges) in zip(range(4), boxes, strict=True):
        assert (frame, label) == (f"{step}:", f"{step % 3},")
        assert float(score.rstrip(",")) == pytest.approx(1, abs=0.05)
        assert list(map(float, edges)) == [step / 4, 0.25, (step + 1) / 4, 0.5]
