"""Works out which tensors the members of a fused kernel read.

The file has the members in order, and the kernel's inputs in the order in which the members read
them. It does not say where a member reads another's result. So every wiring is tried, and a kernel
is rebuilt only if all that are possible compute the same.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ge_emu.compiler.real_om.ports import Unreadable

_MOST_STEPS = 20_000


@dataclass(frozen=True)
class Link:
    """Where an operand comes from: an input of the kernel, or the result of a member."""

    number: int
    is_input: bool


@dataclass(frozen=True)
class Sockets:
    """What one member takes."""

    operands: int
    parameters: int = 0  # the further inputs, which no member makes
    commutes: bool = False


Wiring = tuple[tuple[Link, ...], ...]  # for each member, its operands and then its parameters
CUBE = Link(-1, is_input=False)  # the result of the convolution or product ahead of the members


def wirings(members: Sequence[Sockets], inputs: Sequence[int], has_cube: bool) -> list[Wiring]:
    """All wirings that use every input in order, and every result but the last.

    Behind a cube op, atc fuses only a chain, in which each member reads the one before it.
    """
    found: list[Wiring] = []
    partial: list[tuple[Wiring, int]] = [((), 0)]  # each with the count of inputs that it has used
    for _ in range(_MOST_STEPS):
        if not partial:
            return found
        wiring, used = partial.pop()
        number = len(wiring)
        if number == len(members):
            read = {link.number for links in wiring for link in links if not link.is_input}
            if used == len(inputs) and read >= set(range(number - 1)):
                found.append(wiring)
            continue
        results = [Link(n, is_input=False) for n in range(-1 if has_cube else 0, number)]
        for links in _choices(members[number], results, inputs[used:]):
            if not has_cube or results[-1] in links:
                partial.append(((*wiring, links), used + sum(link.is_input for link in links)))
    raise Unreadable("it has too many members to work out their wiring")


def _choices(
    member: Sockets, results: list[Link], inputs: Sequence[int], chosen: tuple[Link, ...] = ()
) -> Iterator[tuple[Link, ...]]:
    if len(chosen) == member.operands + member.parameters:
        yield chosen
        return
    if inputs:
        yield from _choices(member, results, inputs[1:], (*chosen, Link(inputs[0], is_input=True)))
    if len(chosen) < member.operands:
        for result in results:
            yield from _choices(member, results, inputs, (*chosen, result))


def meaning(members: Sequence[Sockets], wiring: Wiring, tensor: Callable[[int], str]) -> object:
    """A key that is equal for wirings which compute the same. `tensor` names an input."""
    keys = []
    for member, links in zip(members, wiring):
        names = [(link.is_input, tensor(link.number) if link.is_input else link) for link in links]
        keys.append(tuple(sorted(names, key=str) if member.commutes else names))
    return tuple(keys)


def reads_a_result_twice(links: Sequence[Link]) -> bool:
    """Whether one member has the same result on both sides, as in x * x."""
    return len(set(links)) < len(links)


def shares_a_result(wiring: Wiring) -> bool:
    """Whether any result is read more than once."""
    return reads_a_result_twice([link for links in wiring for link in links])
