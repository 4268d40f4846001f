"""Compares what AIPP feeds the model with the preprocessing that the user described."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ge_emu.analysis.variant import Variant
from ge_emu.analysis.verdict.metrics import relative_distance
from ge_emu.dialect.node import OpNode
from ge_emu.graph import graphs
from ge_emu.op_defs.aipp import NV12, Aipp
from ge_emu.runtime.feeds import Feeds, Sample

_WRONG = 0.05  # a relative error that no rounding of pixels explains
_YUV_ROUNDING = 0.02  # what two conversions of colours in 8 bits can cost


@dataclass(frozen=True)
class AippCheck:
    """How far AIPP's results are from the described preprocessing, on the worst of some inputs."""

    error: float  # a relative distance
    # The same without the colour detail that YUV420 cannot hold. In other formats it is `error`.
    configuration_error: float
    is_yuv420: bool
    # Whether each input that fails does much better if the reference is fed AIPP's result too.
    # None if no input fails.
    explains_failures: bool | None = None

    @property
    def is_misconfigured(self) -> bool:
        return self.configuration_error > _WRONG

    @property
    def is_colour_loss(self) -> bool:
        """Whether the difference is what YUV420 costs under a right configuration."""
        return self.is_yuv420 and self.configuration_error <= max(_YUV_ROUNDING, self.error / 3)

    def merged(self, other: "AippCheck") -> "AippCheck":
        verdicts = {self.explains_failures, other.explains_failures} - {None}
        return AippCheck(
            max(self.error, other.error),
            max(self.configuration_error, other.configuration_error),
            self.is_yuv420 or other.is_yuv420,
            all(verdicts) if verdicts else None,
        )


def _aipp_results(variant: Variant, sample: Sample) -> Iterator[tuple[str, Aipp, np.ndarray]]:
    """Each input that static AIPP takes, with that op and its result."""
    for image in variant.gear_for(sample).fused.graph.inputs:
        name = image.name or ""
        for node in image.consumers():
            if graphs.is_ge(node, "Aipp"):
                aipp = OpNode(node)
                assert isinstance(aipp.op, Aipp)
                yield name, aipp.op, aipp.evaluate([sample[name]])[0]


def after_aipp(variant: Variant, sample: Sample) -> Feeds:
    """The sample as the model's first nodes get it on the chip."""
    return {**sample, **{name: result for name, _, result in _aipp_results(variant, sample)}}


def as_the_source_takes(variant: Variant, sample: Sample) -> Feeds:
    """The sample for the source model: preprocessed as the user described, or else by AIPP."""
    return {**after_aipp(variant, sample), **sample.preprocessed}


def _block_means(images: np.ndarray, aipp: Aipp) -> np.ndarray:
    """The means of the 2 x 2 blocks in which YUV420 has one colour. Padding is left out."""
    if aipp.data_format != "NCHW":
        images = images.transpose(0, 3, 1, 2)
    top, bottom, left, right = aipp.padding
    batch, channels, height, width = images.shape
    rows = (height - top - bottom) // 2
    columns = (width - left - right) // 2
    inner = images[:, :, top : top + 2 * rows, left : left + 2 * columns]
    return inner.reshape(batch, channels, rows, 2, columns, 2).mean((3, 5), np.float32)


def _with_flat_blocks(nv12: np.ndarray) -> np.ndarray:
    """NV12 images with one brightness in each 2 x 2 block, so that no colour has to be clipped."""
    batch, rows, width, _ = nv12.shape
    height = rows * 2 // 3
    means = nv12[:, :height].reshape(batch, height // 2, 2, width // 2, 2).mean((2, 4))
    flat = nv12.copy()
    flat[:, :height, :, 0] = np.rint(means).repeat(2, 1).repeat(2, 2)
    return flat


def check_aipp(variant: Variant, sample: Sample) -> AippCheck | None:
    """Measure AIPP against a sample's preprocessed images. None if it has none."""
    worst = None
    for name, aipp, result in _aipp_results(variant, sample):
        if name not in sample.preprocessed:
            continue
        got = result.astype(np.float32)
        want = sample.preprocessed[name]
        error = relative_distance(got, want)
        if aipp.input_format == NV12 and got.shape == want.shape:
            flat = sample.having({**sample, name: _with_flat_blocks(sample[name])})
            blocks = _block_means(after_aipp(variant, flat)[name], aipp)
            block_error = relative_distance(blocks, _block_means(want, aipp))
            check = AippCheck(error, min(error, block_error), is_yuv420=True)
        else:
            check = AippCheck(error, error, is_yuv420=False)
        worst = check.merged(worst) if worst else check
    return worst
