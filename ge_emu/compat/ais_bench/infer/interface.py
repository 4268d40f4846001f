"""InferSession. It is as lenient as ais_bench, but warns where a card would go wrong."""

import time
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ge_emu.base.errors import GeError, GeWarning, check_whole, counted, listing, unknown_name
from ge_emu.base.files import PathLike
from ge_emu.compat.ais_bench.descriptors import Descriptor, Tensor
from ge_emu.compiler.model import TensorSpec, load
from ge_emu.graph.dtypes import ALL_TYPES, is_among
from ge_emu.runtime.feeds import shape_text
from ge_emu.runtime.session import Session

__all__ = ["InferSession"]

_MODES = ("static", *(f"dy{m}{kind}" for m in "mn" for kind in ("batch", "hw", "dims", "shape")))
_RESERVED_BYTES = 100_000


@dataclass
class Summary:
    """The milliseconds that this host took for each run. They say nothing of a card's."""

    exec_time_list: list[float] = field(default_factory=list)
    measured_on: str = "host"


def _warn(message: str) -> None:
    warnings.warn(message, GeWarning, stacklevel=4)


class InferSession:
    def __init__(
        self,
        device_id: int,
        model_path: PathLike,
        acl_json_path: PathLike | None = None,
        debug: bool = False,
        loop: int = 1,
    ) -> None:
        self.device_id = check_whole("device_id, which comes first,", device_id, 0, 255)
        self.model_path, self.loop = model_path, check_whole("loop", loop, 1)
        if acl_json_path is not None:
            warnings.warn("acl_json_path has no effect here", GeWarning, stacklevel=2)
        self.model = load(model_path)
        self._inputs, self._outputs = self.model.inputs, self.model.outputs
        for spec in (*self._inputs, *self._outputs):
            if not is_among(spec.dtype, ALL_TYPES):
                raise GeError(f"{spec.name!r} is no tensor of numbers: use ge_emu.Session")
        self._gears = [gear.inputs for gear in self.model.gears]
        self._session: Session | None = Session(self.model)
        self._summary, self._last_bytes = Summary(), {}  # type: ignore[var-annotated]
        self.outputs_names = [spec.name for spec in self._outputs]
        if debug:
            print(*self.get_inputs(), *self.get_outputs(), sep="\n")

    def _described(self, specs: list[TensorSpec], largest: list[TensorSpec]) -> list[Descriptor]:
        return [Descriptor.of(a, b, self._last_bytes.get(a.name)) for a, b in zip(specs, largest)]

    def get_inputs(self) -> list[Descriptor]:
        return self._described(self._inputs, self.model.largest_inputs)

    def get_outputs(self) -> list[Descriptor]:
        return self._described(self._outputs, self.model.largest_outputs)

    def infer(
        self,
        feeds: Sequence[Any],
        mode: str = "static",
        custom_sizes: int | Sequence[int] = _RESERVED_BYTES,
        out_array: bool = True,
    ) -> list[Any]:
        """`feeds` and the result are in the model's order. The feeds' shapes choose the gear."""
        if self._session is None:
            raise GeError("this session has been freed")
        if mode not in _MODES:
            raise unknown_name("mode", mode, _MODES)
        if not isinstance(feeds, list | tuple) or len(feeds) != len(self._inputs):
            names = listing([spec.name for spec in self._inputs])
            raise GeError(f"feeds must be a list of {counted(len(self._inputs), 'array')}: {names}")
        arrays = [np.asarray(x.detach() if hasattr(x, "detach") else x) for x in feeds]
        specs = self._inputs
        if all(x.ndim <= 1 for x in arrays):  # flat buffers: only their sizes can name a gear
            sizes = [x.nbytes for x in arrays]
            fitting = [gear for gear in self._gears if [spec.nbytes for spec in gear] == sizes]
            specs = fitting[0] if len(fitting) == 1 else specs
        named = {spec.name: _as_the_card_reads(x, spec) for spec, x in zip(specs, arrays)}
        for _ in range(self.loop):
            start = time.perf_counter()
            results = self._session.run(named)
            self._summary.exec_time_list.append(1000 * (time.perf_counter() - start))
        self._last_bytes = {name: x.nbytes for name, x in (named | results).items()}
        outputs = [results[spec.name] for spec in self._outputs]
        if mode.endswith("shape"):
            self._check_reserved(outputs, custom_sizes)
        return outputs if out_array else list(map(Tensor, outputs))

    def _check_reserved(self, outputs: list[np.ndarray], sizes: int | Sequence[int]) -> None:
        reserved = sizes if isinstance(sizes, Sequence) else [sizes] * len(outputs)
        if len(reserved) != len(outputs):
            raise GeError(f"custom_sizes has {len(reserved)} sizes, for {len(outputs)} outputs")
        for spec, output, size in zip(self._outputs, outputs, reserved):
            if output.nbytes > check_whole("custom_sizes", size, 0):
                _warn(
                    f"output {spec.name!r} takes {output.nbytes} bytes, and only {size} are "
                    "reserved for it: on a card this run would fail"
                )

    def infer_pipeline(
        self,
        feeds_list: Sequence[Sequence[Any]],
        mode: str = "static",
        custom_sizes: int | Sequence[int] = _RESERVED_BYTES,
    ) -> list[list[Any]]:
        return [self.infer(feeds, mode, custom_sizes) for feeds in feeds_list]

    def infer_iteration(
        self,
        feeds: Sequence[Any],
        in_out_list: Sequence[int] | None = None,
        iteration_times: int = 1,
        mode: str = "static",
        custom_sizes: int | Sequence[int] = _RESERVED_BYTES,
        mem_copy: bool = True,
    ) -> list[Any]:
        """Entry i of `in_out_list` is the output that becomes input i, or -1 to keep that input."""
        sources = in_out_list or [-1] * len(self._inputs)
        if len(sources) != len(self._inputs):
            raise GeError(f"in_out_list has {len(sources)} entries, for {len(self._inputs)} inputs")
        for source in sources:
            check_whole("an entry of in_out_list", source, -1, len(self._outputs) - 1)
        for _ in range(check_whole("iteration_times", iteration_times, 1)):
            outputs = self.infer(feeds, mode, custom_sizes)
            feeds = [x if source < 0 else outputs[source] for x, source in zip(feeds, sources)]
        return outputs

    def summary(self) -> Summary:
        return Summary(list(self._summary.exec_time_list))

    def reset_summaryinfo(self) -> None:
        self._summary = Summary()

    sumary, reset_sumaryinfo = summary, reset_summaryinfo  # as ais_bench spelt them in 2023

    def free_resource(self) -> None:
        self._session = None

    @staticmethod
    def finalize() -> None:
        """There is no runtime to shut down."""


def _as_the_card_reads(array: np.ndarray, spec: TensorSpec) -> np.ndarray:
    """ais_bench hands over an address and a count of bytes, and checks the count alone."""
    if not array.flags.c_contiguous:
        _warn(
            f"input {spec.name!r} is not contiguous, and ais_bench may ignore its strides: "
            "use np.ascontiguousarray"
        )
    size = spec.nbytes
    if size != array.nbytes or array.dtype == object:
        return array  # Session says what is wrong with it, if anything is
    assert spec.shape is not None
    given, wanted = ([n for n in shape if n != 1] for shape in (array.shape, spec.shape))
    is_raw = array.dtype.itemsize == 1 and len(given) <= 1
    if not is_raw and (array.dtype != spec.dtype or (len(given) > 1 and given != wanted)):
        _warn(
            f"input {spec.name!r} is {spec.dtype} {shape_text(spec.shape)}, but is given as "
            f"{array.dtype} {shape_text(array.shape)}: as on a card, "
            "its bytes are taken as they are"
        )
    return array.ravel().view(np.uint8).view(spec.dtype).reshape(spec.shape)  # type: ignore[arg-type]
