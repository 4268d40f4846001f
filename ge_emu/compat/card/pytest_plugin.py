"""The fixture `virtual_card`. pytest loads this in every run, so it imports next to nothing."""

import sys
from collections.abc import Iterator
from typing import Any

import pytest

_MODULE = "ge_emu.compat.card.virtual_card"


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "virtual_card(soc, ...): the arguments of VirtualCard")


@pytest.fixture
def virtual_card(request: pytest.FixtureRequest) -> Iterator[Any]:
    """A card for this test: as its marker says, or the one in force, or the default."""
    from ge_emu.compat.card.virtual_card import VirtualCard

    marker, outer = request.node.get_closest_marker("virtual_card"), VirtualCard.in_force()
    if outer and not marker:
        yield outer
        return
    arguments, keywords = (marker.args, marker.kwargs) if marker else ((), {})
    inherited: Any = {"strict": bool(outer and outer.strict)}
    with VirtualCard(*arguments, **inherited | keywords) as card:
        yield card


def pytest_itemcollected(item: pytest.Item) -> None:
    names = getattr(item, "fixturenames", ["virtual_card"])
    if item.get_closest_marker("virtual_card") and "virtual_card" not in names:
        names.insert(0, "virtual_card")


def _installed() -> list[Any]:
    return list(getattr(sys.modules.get(_MODULE), "installed", ()))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call() -> Any:
    """On a strict card, a report fails the test that caused it, though another did so before."""
    cards = [card for card in _installed() if card.strict]
    counts = [len(card.reports) for card in cards]
    for card in cards:
        card.report_again()
    result = yield
    if new := [report for card, count in zip(cards, counts) for report in card.reports[count:]]:
        pytest.fail("\n".join(new), pytrace=False)
    return result


pytest_runtest_setup = pytest_runtest_teardown = pytest_runtest_call


@pytest.hookimpl(trylast=True)
def pytest_sessionfinish(session: pytest.Session) -> None:
    if not _installed():
        return
    from ge_emu.base.errors import GeError

    sys.modules[_MODULE].run_destructors()
    print(file=sys.stderr)  # past the line of progress
    for card in _installed()[::-1]:
        try:
            card.close()
        except GeError:
            if not session.exitstatus:
                print("ge-emu: the card is strict, so its reports fail this run", file=sys.stderr)
                session.exitstatus = pytest.ExitCode.TESTS_FAILED
