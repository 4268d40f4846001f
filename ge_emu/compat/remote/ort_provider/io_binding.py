"""IO binding for a session on the card."""

from __future__ import annotations

from typing import Any, NamedTuple

from . import values


class _BoundOutput(NamedTuple):
    is_on_card: bool
    buffer: Any = None  # an array over the memory that the program gave for it
    value: Any = None  # the OrtValue that owns that memory


def _is_on_card(device: Any) -> bool:
    if values.is_card(device):
        return True
    if device.device_type() != values.cpu_device().device_type():
        raise RuntimeError('a session on the card binds memory of the devices "cpu" and "cann"')
    return False


class CardIoBinding:
    """Stands for onnxruntime's compiled SessionIOBinding, and has its methods."""

    def __init__(self, session: Any) -> None:
        self._input_names = {
            each.name for each in (*session.inputs_meta, *session.overridable_initializers)
        }
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, _BoundOutput] = {}
        self._results: dict[str, Any] = {}

    def _bind(self, name: str, feed: Any) -> None:
        if name not in self._input_names:
            raise RuntimeError(f"Failed to find input name in the mapping: {name}")
        self._inputs[name] = feed

    def bind_input(self, name: str, array_or_device: Any, *type_shape_and_address: Any) -> None:
        if type_shape_and_address:
            _is_on_card(array_or_device)
            element_type, shape, address = type_shape_and_address
            self._bind(name, values.array_at(address, element_type, shape))
        else:
            self._bind(name, array_or_device)

    def bind_ortvalue_input(self, name: str, value: Any) -> None:
        self._bind(name, value)

    def bind_output(self, name: str, device: Any, *type_shape_and_address: Any) -> None:
        buffer = None
        if type_shape_and_address:
            element_type, shape, address = type_shape_and_address
            buffer = values.array_at(address, element_type, shape)
        self._outputs[name] = _BoundOutput(_is_on_card(device), buffer)

    def bind_ortvalue_output(self, name: str, value: Any) -> None:
        buffer = values.array_at(value.data_ptr(), value.numpy().dtype, value.shape())
        self._outputs[name] = _BoundOutput(value in values.on_card, buffer, value)

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """Do nothing, since no copy is ever left waiting."""

    synchronize_outputs = synchronize_inputs

    def run(self, session: Any, run_options: Any) -> None:
        """Run the session on what is bound, and fill the outputs' buffers."""
        feeds = {name: values.unwrapped(feed) for name, feed in self._inputs.items()}
        results = session.run(list(self._outputs), feeds, run_options)
        for (name, output), result in zip(self._outputs.items(), results):
            buffer = output.buffer
            if buffer is None:
                self._results[name] = result
            elif (buffer.dtype, buffer.shape) == (result.dtype, result.shape):
                buffer[...] = result
                self._results[name] = buffer
            else:
                raise RuntimeError(
                    f"Error in execution: output {name!r} is {result.dtype} {list(result.shape)}, "
                    f"but is bound to a buffer of {buffer.dtype} {list(buffer.shape)}"
                )

    def _result(self, name: str) -> Any:
        result = self._results.get(name, self._outputs[name].buffer)
        if result is None:
            raise RuntimeError(f"output {name!r} has no value before run_with_iobinding")
        return result

    def output_values(self) -> list[Any]:
        """The bound outputs as OrtValues, each on the device that it was bound to."""
        return [
            output.value or values.new_value(self._result(name), output.is_on_card)
            for name, output in self._outputs.items()
        ]

    def get_outputs(self) -> Any:
        return values.vector_of(self.output_values())

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [self._result(name).copy() for name in self._outputs]
