"""When Python's cycle collector runs.

Graphs are cycles, so nothing else frees the weights of a model that was dropped. During the work on
a graph, though, it would walk the growing graph again and again.
"""

import contextlib
import gc
from collections.abc import Iterator

import onnx_ir as ir

_works = 0  # on large graphs, since it last ran here


def _is_large(graph: ir.Graph) -> bool:
    weights = (value.const_value for value in graph.initializers.values())
    return len(graph) > 1000 or sum(w.size for w in weights if w is not None) > 2**20


@contextlib.contextmanager
def paused() -> Iterator[None]:
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextlib.contextmanager
def collecting_first(graph: ir.Graph, unless_after: int = 0) -> Iterator[None]:
    """For work on a large graph it runs once, ahead of it, unless so few such works came before."""
    global _works
    if not (_is_large(graph) and gc.isenabled()):
        yield
        return
    if _works > unless_after:
        gc.collect()
        _works = 0
    _works += 1
    with paused():
        yield
        if not gc.get_freeze_count():  # these two make every object old, with no walk
            gc.freeze()
            gc.unfreeze()
