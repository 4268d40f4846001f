"""ais_bench's sessions. They are as lenient as ais_bench, but warn where a card would go wrong."""

import contextlib
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ge_emu.base.errors import GeError, GeWarning, check_whole, counted, listing, unknown_name
from ge_emu.base.files import PathLike
from ge_emu.compat.ais_bench.batches import chosen_shapes
from ge_emu.compat.ais_bench.descriptors import Descriptor, Tensor
from ge_emu.compiler.model import CompiledModel, TensorSpec, load
from ge_emu.compiler.shapes import GEAR_OPTIONS
from ge_emu.graph.dtypes import ALL_TYPES, is_among
from ge_emu.runtime.feeds import InputChecker, shape_text
from ge_emu.runtime.session import Session

__all__ = ["InferSession", "MemorySummary", "MultiDeviceSession"]

_MODES = ("static", "dymbatch", "dymhw", "dymdims", "dymshape")
_GEAR_MODES = dict(zip(GEAR_OPTIONS, _MODES[1:4]))
_RESERVED_BYTES = 100_000

Sizes = int | Sequence[int]  # the bytes that are reserved for each output
Work = Mapping[int, Sequence[Any]]  # by device


class SessionError(GeError, RuntimeError):
    """Where ais_bench raises a RuntimeError."""


@dataclass
class Summary:
    """The milliseconds that this host took for each run. They say nothing of a card's."""

    exec_time_list: list[float] = field(default_factory=list)
    measured_on: str = "host"


@contextlib.contextmanager
def _as_session_errors() -> Iterator[None]:
    try:
        yield
    except GeError as error:
        raise SessionError(error) from None


def _modes_of(model: CompiledModel) -> list[str]:
    """Those that ais_bench can run it in, the one for its kind of shapes first."""
    if not model.gears:
        is_fixed = all(spec.nbytes is not None for spec in model.inputs)
        return ["static", "dymshape"] if is_fixed else ["dymshape"]
    own = [mode for option, mode in _GEAR_MODES.items() if model.options[option]]
    # A model in format version 1 does not say which kind of gears it has.
    return [*(own or _GEAR_MODES.values()), "static"]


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
        self._modes, self._checker = _modes_of(self.model), InputChecker(self.model)
        self._chosen = self.model.largest_inputs if self.model.gears else self._inputs
        self._reserved: Sequence[int] = ()
        self._session: Session | None = Session(self.model)
        self._summary, self._last_bytes = Summary(), {}  # type: ignore[var-annotated]
        self.outputs_names = self.model.atc_output_names
        if debug:
            print(*self.get_inputs(), *self.get_outputs(), sep="\n")

    def get_inputs(self) -> list[Descriptor]:
        specs = zip(self._inputs, self.model.largest_inputs, self._chosen)
        return [Descriptor.of(spec.name, spec, largest, now.nbytes) for spec, largest, now in specs]

    def get_outputs(self) -> list[Descriptor]:
        specs = zip(self.outputs_names, self._outputs, self.model.largest_outputs)
        return [Descriptor.of(*of, self._last_bytes.get(of[1].name)) for of in specs]

    def set_loop_count(self, loop: int) -> None:
        self.loop = check_whole("loop", loop, 1)

    def get_max_dym_batchsize(self) -> int:
        self._require("dymbatch")
        return max(int(gear.gear) for gear in self.model.gears)

    def _require(self, mode: str) -> None:
        if mode not in _MODES:
            raise SessionError(unknown_name("mode", mode, _MODES))
        if mode not in self._modes:
            raise SessionError(f"this model is compiled for the mode {self._modes[0]}, not {mode}")

    def _set_shapes(self, specs: list[TensorSpec]) -> None:
        with _as_session_errors():
            self._checker.gear_of({spec.name: spec.shape or () for spec in specs})
        self._chosen = specs

    def _choose(self, flag: str, value: object) -> None:
        self._require(flag.lower())
        with _as_session_errors():
            (chosen,) = chosen_shapes(self.model, flag, str(value))
        self._set_shapes(chosen)

    def set_staticbatch(self) -> None:
        """A model with gears then runs in its largest."""
        self._require("static")
        self._chosen = self.model.largest_inputs

    def set_dynamic_batchsize(self, dym_batch: int) -> None:
        self._choose("dymBatch", dym_batch)

    def set_dynamic_hw(self, w: int, h: int) -> None:
        """As in ais_bench, the first is the height, whatever its name."""
        self._choose("dymHW", f"{w},{h}")

    def set_dynamic_dims(self, dym_dims: str) -> None:
        self._choose("dymDims", dym_dims)

    def set_dynamic_shape(self, dym_shape: str) -> None:
        self._choose("dymShape", dym_shape)

    def set_custom_outsize(self, custom_sizes: Sequence[int]) -> None:
        if len(custom_sizes) != len(self._outputs):
            given = counted(len(custom_sizes), "size")
            raise SessionError(f"custom_sizes has {given}, for {len(self._outputs)} outputs")
        self._reserved = [check_whole("custom_sizes", size, 0) for size in custom_sizes]

    def create_tensor_from_arrays_to_device(self, arrays: np.ndarray) -> Tensor:
        return Tensor(_in_order(np.asarray(arrays)).copy())

    @staticmethod
    def convert_tensors_to_host(tensors: Sequence[Tensor]) -> None:
        """They are there already."""

    @staticmethod
    def convert_tensors_to_arrays(tensors: Sequence[Tensor]) -> list[np.ndarray]:
        return list(map(np.array, tensors))

    def _arrays(self, feeds: Sequence[Any]) -> list[np.ndarray]:
        if not isinstance(feeds, list | tuple) or len(feeds) != len(self._inputs):
            names, count = [spec.name for spec in self._inputs], len(self._inputs)
            raise SessionError(
                f"feeds must be a list of {counted(count, 'array')}: {listing(names)}"
            )
        return [np.asarray(x.detach() if hasattr(x, "detach") else x) for x in feeds]

    def run(self, feeds: Sequence[Any], out_array: bool = False) -> list[Any]:
        """In the shapes that were last set. `feeds` and the result are in the model's order."""
        if self._session is None:
            raise SessionError("this session has been freed")
        arrays = map(_in_order, self._arrays(feeds))
        named = {spec.name: _as_the_card_reads(x, spec) for spec, x in zip(self._chosen, arrays)}
        for _ in range(self.loop):
            start = time.perf_counter()
            results = self._session.run(named)
            self._summary.exec_time_list.append(1000 * (time.perf_counter() - start))
        self._last_bytes = {name: x.nbytes for name, x in results.items()}
        outputs = [results[spec.name] for spec in self._outputs]
        for name, output, size in zip(self.outputs_names, outputs, self._reserved):
            if output.nbytes > size:
                _warn(
                    f"output {name!r} takes {output.nbytes} bytes, and only {size} are "
                    "reserved for it: on a card this run would fail"
                )
        return outputs if out_array else list(map(Tensor, outputs))

    def infer(
        self,
        feeds: Sequence[Any],
        mode: str = "static",
        custom_sizes: Sizes = _RESERVED_BYTES,
        out_array: bool = True,
    ) -> list[Any]:
        """`run`, after the feeds' shapes have been set in this mode."""
        self._require(mode)
        arrays = [np.asarray(x, order="C") for x in self._arrays(feeds)]
        if mode == "static":
            self.set_staticbatch()
        else:
            self._set_shapes(
                [replace(spec, shape=x.shape) for spec, x in zip(self._inputs, arrays)]
            )
        if mode == "dymshape":
            count, sizes = len(self._outputs), custom_sizes
            self.set_custom_outsize(sizes if isinstance(sizes, Sequence) else [sizes] * count)
        return self.run(arrays, out_array)

    def infer_pipeline(
        self,
        feeds_list: Sequence[Sequence[Any]],
        mode: str = "static",
        custom_sizes: Sizes = _RESERVED_BYTES,
    ) -> list[list[Any]]:
        return [self.infer(feeds, mode, custom_sizes) for feeds in feeds_list]

    def infer_iteration(
        self,
        feeds: Sequence[Any],
        in_out_list: Sequence[int] | None = None,
        iteration_times: int = 1,
        mode: str = "static",
        custom_sizes: Sizes = _RESERVED_BYTES,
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


class MultiDeviceSession:
    """Each call takes, for each device, a list of what the InferSession's method takes."""

    def __init__(
        self,
        model_path: PathLike,
        acl_json_path: PathLike | None = None,
        debug: bool = False,
        loop: int = 1,
    ) -> None:
        self._session = InferSession(0, model_path, acl_json_path, debug, loop)
        self.summary: dict[int, list[float]] = {}  # this host's milliseconds in the last call

    def _each(self, method: Callable[..., Any], work: Work, *args: Any, **kwargs: Any) -> Work:
        results: dict[int, list[Any]] = {}
        self.summary = {}
        for device, items in work.items():
            for item in items:
                start = time.perf_counter()
                results.setdefault(device, []).append(method(item, *args, **kwargs))
                self.summary.setdefault(device, []).append(1000 * (time.perf_counter() - start))
        return results

    def infer(self, device_feeds: Work, *args: Any, **kwargs: Any) -> Work:
        return self._each(self._session.infer, device_feeds, *args, **kwargs)

    def infer_pipeline(self, device_feeds_list: Work, *args: Any, **kwargs: Any) -> Work:
        return self._each(self._session.infer_pipeline, device_feeds_list, *args, **kwargs)

    def infer_iteration(self, device_feeds: Work, *args: Any, **kwargs: Any) -> Work:
        return self._each(self._session.infer_iteration, device_feeds, *args, **kwargs)


class MemorySummary:
    """The times of copies to the device and back. Nothing is copied here, so there are none."""

    @staticmethod
    def get_h2d_time_list() -> list[float]:
        return []

    get_d2h_time_list = get_H2D_time_list = get_D2H_time_list = get_h2d_time_list

    @staticmethod
    def reset() -> None:
        """There is nothing to forget."""


def _in_order(array: np.ndarray) -> np.ndarray:
    if not array.flags.c_contiguous:
        _warn(
            "an input is not contiguous, and only `infer` would mend that: use np.ascontiguousarray"
        )
    return array


def _as_the_card_reads(array: np.ndarray, spec: TensorSpec) -> np.ndarray:
    """ais_bench hands over an address and a count of bytes, and checks the count alone."""
    if spec.nbytes is None:
        raise SessionError(f"input {spec.name!r} is {shape_text(spec.shape)}: set its shape first")
    if spec.nbytes != array.nbytes or array.dtype == object:
        raise SessionError(
            f"input {spec.name!r} is {spec.dtype} {shape_text(spec.shape)}, which takes "
            f"{spec.nbytes} bytes, but is given as {array.dtype} {shape_text(array.shape)}"
        )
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
