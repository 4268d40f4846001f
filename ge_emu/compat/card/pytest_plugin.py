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
    """A card for this test: as its marker says, or the one from conftest.py, or the default."""
    from ge_emu.compat.card.virtual_card import VirtualCard, installed

    marker = request.node.get_closest_marker("virtual_card")
    if installed and not marker:
        yield installed[-1]
        return
    with VirtualCard(*marker.args, **marker.kwargs) if marker else VirtualCard() as card:
        yield card


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call() -> Any:
    """On a strict card, a report fails the test that caused it."""
    cards = [card for card in getattr(sys.modules.get(_MODULE), "installed", ()) if card.strict]
    counts = [len(card.reports) for card in cards]
    result = yield
    if new := [report for card, count in zip(cards, counts) for report in card.reports[count:]]:
        pytest.fail("\n".join(new), pytrace=False)
    return result


@pytest.hookimpl(trylast=True)
def pytest_sessionfinish(session: pytest.Session) -> None:
    from ge_emu.base.errors import GeError

    for card in list(getattr(sys.modules.get(_MODULE), "installed", ()))[::-1]:
        try:
            card.close()
        except GeError:
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
