"""Calls the C library at random, with stale handles, wild pointers and wrong sizes.

It prints how many calls succeeded, by name. Its arguments are a seed and a count of calls.
"""

import collections
import ctypes
import json
import mmap
import random
import sys

from ge_emu.compat.ascendcl.table import VARIADIC, functions
from ge_emu.compat.ascendcl.values import STRING, c_type, is_function_pointer, pointee

ARENA = 2**20
NUMBERS = [0, 0, 0, 1, 1, 1, 2, 3, 4, 8, 16, 31, 32, 64, 128, 1920, 4096, 2**31, 2**33, 2**63, -1]
LOST = (500000, 507010)  # an internal error, and a card that has gone
library = ctypes.CDLL("libascendcl.so")
libc = ctypes.CDLL(None)
rng = random.Random(int(sys.argv[1]))
pool = collections.defaultdict(list)

# The card may write anywhere in the arena, and nothing of ours lies in reach behind it.
arena = mmap.mmap(-1, 2 * ARENA)
base = ctypes.addressof(ctypes.c_char.from_buffer(arena))
libc.mprotect(ctypes.c_void_p(base + ARENA), ctypes.c_size_t(ARENA), 0)
WILD = [0, 1, 4096, base + ARENA - 3, base + ARENA, 2**47, 2**60 + 1, 2**64 - 1]
TEXTS = [ctypes.create_string_buffer(text) for text in (b"m.om", b"m.om", b"", b"x", b".", b"\xff")]


@ctypes.CFUNCTYPE(None)
def callback():
    library.aclrtSynchronizeDevice()


def argument(parameter):
    kind = parameter.type.removeprefix("const ")
    if is_function_pointer(kind):
        return rng.choice([0, 1, *[ctypes.cast(callback, ctypes.c_void_p).value] * 6])
    if parameter.name == "milliseconds" and not parameter.is_result:
        return rng.choice([0, 1, -2])
    if parameter.name == "thread":  # any other would be waited for, as one that has yet to call
        return libc.pthread_self()
    is_pointer = c_type(kind) is ctypes.c_size_t and kind not in ("size_t", "uint64_t")
    if not is_pointer:
        return rng.choice(NUMBERS)
    if rng.random() < 0.1:
        return rng.choice(WILD + pool["void *"][-4:] + pool["aclrtStream"][-2:])
    if parameter.type == STRING:
        return ctypes.addressof(rng.choice(TEXTS))
    if parameter.is_result or (kind == "void *" and rng.random() < 0.3):
        return base + 8 * rng.randrange(64)
    return rng.choice(pool[kind][-5:] or [0 if kind == "aclrtStream" else base])


def call(declared, values):
    function = getattr(library, declared.name)
    function.argtypes = [c_type(parameter.type) for parameter in declared.parameters]
    function.restype = None if declared.returns == "void" else c_type(declared.returns)
    result = function(*values)
    if declared.returns != "aclError":
        if result and declared.returns.endswith("*") and declared.returns != STRING:
            pool[declared.returns].append(result)
        return bool(result)
    assert result not in LOST, (declared.name, values)
    if "Malloc" in declared.name and values[1] > 2**24:  # to fill or copy it would take long
        return not result
    for parameter, address in zip(declared.parameters, values):
        if parameter.is_result and not result and base <= address < base + ARENA - 8:
            pool[pointee(parameter.type)].append(ctypes.c_size_t.from_address(address).value)
    return not result


libc.pthread_self.restype = ctypes.c_size_t
modelled = [
    function
    for function in functions().values()
    if function.twin and all(parameter.type != VARIADIC for parameter in function.parameters)
]
succeeded = collections.Counter()
for count in range(int(sys.argv[2])):
    if count % 100 == 0:
        library.aclrtSetDevice(0)
    declared = rng.choice(modelled if count % 20 else list(functions().values()))
    if declared.name != "aclAppLog":
        succeeded[declared.name] += call(declared, list(map(argument, declared.parameters)))
print(json.dumps(+succeeded))
