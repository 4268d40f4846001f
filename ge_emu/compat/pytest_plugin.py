"""The fixture `virtual_card`.

pytest loads this in every project of the environment. So it uses nothing that pytest 6 and
pluggy 0.13 lack, and imports the card only for a test that asks for one.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from ge_emu.compat.virtual_card import VirtualCard

_MODULE = "ge_emu.compat.virtual_card"
# For each strict card, how many reports it had when the present phase of a test began.
_reports_before: dict[VirtualCard, int] = {}


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "virtual_card(soc, ...): the arguments of VirtualCard")


@pytest.fixture
def virtual_card(request: pytest.FixtureRequest) -> Iterator[VirtualCard]:
    """A card for this test: the one that its marker describes, the one in force, or a new one."""
    from ge_emu.compat.virtual_card import VirtualCard

    marker = request.node.get_closest_marker("virtual_card")
    outer = VirtualCard.in_force()
    if outer and not marker:
        yield outer
        return
    arguments = marker.args if marker else ()
    keywords = dict(marker.kwargs) if marker else {}
    keywords.setdefault("strict", outer is not None and outer.strict)
    with VirtualCard(*arguments, **keywords) as card:
        yield card


def pytest_itemcollected(item: pytest.Item) -> None:
    """Give a test that has the marker the fixture too."""
    names = getattr(item, "fixturenames", ["virtual_card"])
    if item.get_closest_marker("virtual_card") and "virtual_card" not in names:
        names.insert(0, "virtual_card")


def _installed() -> list[VirtualCard]:
    """The installed cards, without importing the card's module if no test has."""
    return list(getattr(sys.modules.get(_MODULE), "installed", ()))


def _start_phase() -> None:
    """Count the strict cards' reports, and let a mistake of an earlier test be reported again."""
    _reports_before.clear()
    for card in _installed():
        if card.strict:
            _reports_before[card] = len(card.reports)
            card.report_again()


def pytest_runtest_logstart() -> None:
    _start_phase()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_makereport(call: pytest.CallInfo[None]) -> None:
    """Fail the phase of a test that made a strict card report."""
    new = [report for card, count in _reports_before.items() for report in card.reports[count:]]
    if new and call.excinfo is None:
        failed = call.from_call(lambda: pytest.fail("\n".join(new), pytrace=False), call.when)
        call.excinfo = failed.excinfo
    _start_phase()


@pytest.hookimpl(trylast=True)
def pytest_sessionfinish(session: pytest.Session) -> None:
    """Close the cards that conftest.py installed. A strict card's leaks fail the run."""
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
        if card.settings.onnxruntime or card.settings.record:
            print("\n".join(card.account), file=sys.stderr)
