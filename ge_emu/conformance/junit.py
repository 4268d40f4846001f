"""Results as JUnit XML, with a test suite for each op."""

import itertools
import re
from collections.abc import Sequence
from xml.etree import ElementTree

from ge_emu.conformance.harness import Result


def junit_xml(results: Sequence[Result]) -> str:
    def element(parent: ElementTree.Element, tag: str, **attributes: object) -> ElementTree.Element:
        # XML has no way to write most control characters.
        texts = {
            key: re.sub(r"[\x00-\x08\x0b-\x1f]", "?", str(value))
            for key, value in attributes.items()
        }
        return ElementTree.SubElement(parent, tag, texts)

    root = ElementTree.Element("testsuites")
    for op, group in itertools.groupby(results, lambda result: result.op):
        members = list(group)
        failures = sum(not result.passed for result in members)
        suite = element(root, "testsuite", name=op, tests=len(members), failures=failures, errors=0)
        for result in members:
            case = element(
                suite, "testcase", classname=op, name=result.case, time=f"{result.seconds:.3f}"
            )
            if result.failure:
                element(case, "failure", message=result.failure).text = result.saved
    ElementTree.indent(root)
    return ElementTree.tostring(root, "unicode", xml_declaration=True) + "\n"
