"""Makes the mistakes of tests/card/test_card_mistakes.py for this chip, as if ge-emu were absent."""

import gc
import re
import runpy
import sys
import threading
from pathlib import Path

import ge_emu_shim

import ge_emu

ge_emu_shim.HAS_GE_EMU = False
TESTS = Path(__file__).parents[2]
sys.path.append(str(TESTS / "support"))
CASES = runpy.run_path(str(TESTS / "card/test_card_mistakes.py"))
acl, card = CASES["acl"], ge_emu.VirtualCard.in_force()
ge_emu_shim.stand_in("python_card", "ge_emu.compat.python_card")
served = sys.modules["python_card"].current_card()


def attempt(function, words, code, wrong):
    CASES["start"]()
    before = len(card.reports)
    got = function(wrong) or None
    served.memory.check_views()
    reports = card.reports[before:]
    matches = [bool(re.search(words, line)) for line in reports if str(TESTS) in line]
    if (got, matches, len(reports)) == ((code, [True], 1) if wrong else (None, [], 0)):
        print("right")
    else:
        print(function.__name__, wrong, got, reports)
    acl.rt.reset_device(0)
    while served.contexts:
        acl.rt.destroy_context(served.contexts[0].handle)
    served.reporter.forget_reported()


gc.freeze()
for function, words, code, soc in CASES["MISTAKES"].values():
    if (soc or "Ascend310P3") == card.settings.soc:
        for wrong in (False, True):
            # A new thread has no context and no last error.
            thread = threading.Thread(target=attempt, args=(function, words, code, wrong))
            thread.start(), thread.join()
