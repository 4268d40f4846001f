"""Turns plain functions into pyACL's calls, with its argument checks, results and codes.

A function takes the card, and then the call's arguments. Their annotations say what is accepted:

- `int` takes any integer, numpy's too, and `float` any number.
- `Unsigned`, for an address, a size or a stream, takes only Python's own `int`, as pyACL does.
- A subclass of `Handle` takes such an `int` too, and the function gets the object behind it.
- Any other class is checked with `isinstance`.
"""

import copy
import inspect
import operator
import sys
import types
from collections.abc import Callable, Sequence
from typing import Annotated, TypeGuard, TypeVar

from ge_emu.base.errors import counted
from ge_emu.card.card import Card
from ge_emu.card.errors import AclError, Code, SegmentationFault
from ge_emu.card.handles import Handle
from ge_emu.card.mistakes import Mistake
from ge_emu.card.reports import CardReport
from ge_emu.compat.errors import CardError, NotModelled
from ge_emu.compat.python_card import PYACL_NAMES, call_site, current_card

F = TypeVar("F", bound=Callable[..., object])

Unsigned = Annotated[int, "64 bits"]

_SUCCESS = 0
MODULES: dict[str, types.ModuleType] = {}  # `acl` and its submodules, by name
CALLS: dict[str, "PyaclCall"] = {}  # by their full names, for the C binding


def _is_handle(annotation: object) -> TypeGuard[type[Handle]]:
    return isinstance(annotation, type) and issubclass(annotation, Handle)


class PyaclCall:
    """One call: it checks the arguments, runs `function` on the card, and shapes the result."""

    def __init__(
        self,
        name: str,
        function: Callable[..., object],
        on_error: object,
        has_code: bool,
        cleans_up: bool,
    ) -> None:
        self._name = name
        self._function = function
        self.on_error = on_error
        self._has_code = has_code
        self._cleans_up = cleans_up
        _, *self.parameters = inspect.signature(function).parameters.values()
        self._annotations = [parameter.annotation for parameter in self.parameters]
        self._required = sum(parameter.default is parameter.empty for parameter in self.parameters)
        self._handles = {n: kind for n, kind in enumerate(self._annotations) if _is_handle(kind)}

    def __call__(self, arguments: Sequence[object]) -> object:
        values = self._converted(arguments)
        card = current_card()
        if card is None:
            if self._cleans_up:
                return self._failure(Code.CONTEXT_NULL)
            raise CardError(f"{self._name}: there is no virtual card; use `ge-emu exec`")
        with card.entered(call_site(self._name)):
            try:
                return self._success(self.run(card, values))
            except AclError as error:
                card.record_failure(error)
                return self._failure(error.code)
            except SegmentationFault as fault:
                report = CardReport(card.call, Mistake.CPU_TOUCHES_DEVICE_MEMORY, fault.subject)
                reason = report.reason(PYACL_NAMES)
                raise CardError(f"{self._name}: {reason}; a card would end the process") from None

    @property
    def needs_arguments(self) -> bool:
        return self._required > 0

    def run(self, card: Card, values: list[object]) -> object:
        """Call the function on an entered card. Each handle in `values` becomes its object."""
        for index, kind in self._handles.items():
            values[index] = self._find(card, kind, values[index])
        return self._function(card, *values)

    def _converted(self, arguments: Sequence[object]) -> list[object]:
        """The arguments in the function's types. A call that takes none ignores any it is given."""
        most = len(self._annotations)
        if most and not self._required <= len(arguments) <= most:
            raise TypeError(f"{self._name} takes {counted(most, 'argument')}, not {len(arguments)}")
        return [self._convert(index, value) for index, value in zip(range(most), arguments)]

    def _convert(self, index: int, value: object) -> object:
        kind = self._annotations[index]
        if kind is Unsigned or index in self._handles:
            if isinstance(value, int):
                return int(value) % 2**64
            kind = int
        elif kind is int and hasattr(value, "__index__"):
            return operator.index(value)
        elif kind is float and hasattr(value, "__float__"):
            return float(value)
        elif isinstance(value, kind):
            return value
        found = f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")
        raise TypeError(f"{self._name}: argument {index + 1} must be {kind.__name__}, not {found}")

    def _find(self, card: Card, kind: type[Handle], handle: object) -> Handle:
        assert isinstance(handle, int)
        if self._cleans_up and not handle:
            raise AclError(Code.INVALID_PARAM, Mistake.NULL_HANDLE_IN_CLEAN_UP, is_quiet=True)
        return card.find(kind, handle)

    def _success(self, result: object) -> object:
        if not self._has_code:
            return result
        return self._with_code(result, _SUCCESS)

    def _failure(self, code: Code) -> object:
        if not self._has_code:
            return self.on_error
        return self._with_code(copy.deepcopy(self.on_error), int(code))

    def _with_code(self, result: object, code: int) -> object:
        if self.on_error is None:
            return code
        if isinstance(result, tuple):
            return (*result, code)
        return result, code


class AclModule:
    """One of pyACL's modules, and the decorators that add calls to it."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._module = types.ModuleType(name, "ge-emu's stand-in for pyACL.")
        self._module.__dict__["__getattr__"] = self._refuse
        MODULES[name] = self._module
        if name != "acl":
            setattr(MODULES["acl"], name.removeprefix("acl."), self._module)

    def call(self, *, on_error: object = None, cleans_up: bool = False) -> Callable[[F], F]:
        """Register a call that returns its results, if it has any, and then its code.

        On failure the results are `on_error`, which is a tuple if there are several. For a call
        that `cleans_up`, a null handle and a card that has gone are no mistakes.
        """
        return lambda function: self._add(function, on_error, has_code=True, cleans_up=cleans_up)

    def getter(self, *, on_error: object) -> Callable[[F], F]:
        """Register a call that returns one value and no code. It is as lenient as a clean-up."""
        return lambda function: self._add(function, on_error, has_code=False, cleans_up=True)

    def _add(self, function: F, on_error: object, *, has_code: bool, cleans_up: bool) -> F:
        full_name = f"{self._name}.{function.__name__}"
        call = PyaclCall(full_name, function, on_error, has_code, cleans_up)
        CALLS[full_name] = call
        is_finalizing = sys.is_finalizing  # this module's globals may be gone by then

        def entry(*arguments: object) -> object:
            try:
                return call(arguments)
            except Exception:
                if not is_finalizing():
                    raise
                # The call is from a __del__, after Python has taken our modules apart.
                return 0

        entry.__name__ = function.__name__
        entry.__qualname__ = full_name
        entry.__doc__ = function.__doc__
        entry.__dict__["__signature__"] = inspect.Signature(call.parameters)
        setattr(self._module, function.__name__, entry)
        return function

    def _refuse(self, member: str) -> object:
        if member.startswith("__"):
            raise AttributeError(member)
        if member.isupper():
            raise NotModelled(f"{self._name}.{member}: pyACL has no constants, so write the number")
        raise NotModelled(f"{self._name}.{member} is not modelled by ge-emu's virtual card")


ACL = AclModule("acl")
RT = AclModule("acl.rt")
MDL = AclModule("acl.mdl")
UTIL = AclModule("acl.util")
MEDIA = AclModule("acl.media")
OP = AclModule("acl.op")
# These import, but have no calls.
for _name in ("acl.blas", "acl.fv", "acl.himpi", "acl.prof", "acl.tdt"):
    AclModule(_name)


def call_names() -> dict[str, list[str]]:
    """The sorted names of the calls in each module that has any."""
    names = {
        module_name: sorted(name for name, call in vars(module).items() if inspect.isfunction(call))
        for module_name, module in MODULES.items()
    }
    return {module_name: calls for module_name, calls in names.items() if calls}
