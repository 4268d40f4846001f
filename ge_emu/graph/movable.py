"""Large weights, of which memory should hold one copy at most."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

Read = Callable[[], np.ndarray]


class Movable(ir.LazyTensor):
    """Its values come from wherever they are now: a file, an array, or a kernel's packed copy."""

    def __init__(self, read: Read, dtype: ir.DataType, shape: Sequence[int], is_held: bool = False):
        self._source = source = [read]  # not through `self`, which would be a cycle
        self.is_held = is_held  # in memory, in whatever form
        super().__init__(lambda: ir.Tensor(source[0]()), dtype, ir.Shape(shape))

    @classmethod
    def of(cls, array: np.ndarray) -> "Movable":
        return cls(lambda: array, ir.Tensor(array).dtype, array.shape, is_held=True)

    def move(self, read: Read) -> None:
        self._source[0], self.is_held = read, True

    def hold(self) -> None:
        """From now on it does not need its file."""
        if not self.is_held:
            array = np.ascontiguousarray(self.numpy())
            self.move(lambda: array)
