"""Sums up a folder of JUnit reports (STEP.xml) and marks of failed steps (STEP.failed) for scripts/test.

A case that ran in several builds counts once: as failed if it ever failed, as skipped if it never ran.
"""

import sys
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree


def reason_for(skip: ElementTree.Element) -> str:
    # GoogleTest puts the file and line on a line of their own, before the reason.
    lines = (skip.get("message") or skip.text or "").strip().splitlines()
    return " ".join(lines[1:] or lines) or "no reason given"


def main(reports: Path) -> int:
    passed: set[str] = set()
    skipped: dict[str, str] = {}
    failed: dict[str, list[str]] = {}  # The steps in which each case failed.
    for report in sorted(reports.glob("*.xml")):
        for case in ElementTree.parse(report).iter("testcase"):
            name = f"{case.get('classname')}.{case.get('name')}"
            if case.find("failure") is not None or case.find("error") is not None:
                failed.setdefault(name, []).append(report.stem)
            elif (skip := case.find("skipped")) is not None:
                skipped.setdefault(name, reason_for(skip))
            elif case.get("status") == "notrun":
                skipped.setdefault(name, "disabled")
            else:
                passed.add(name)
    # A step can fail with no case to blame: a compile error, a leak found at exit, a linter.
    for mark in sorted(reports.glob("*.failed")):
        if not any(mark.stem in steps for steps in failed.values()):
            failed[f"the step {mark.stem}"] = [mark.stem]

    passed -= failed.keys()
    skipped = {name: why for name, why in skipped.items() if name not in passed and name not in failed}
    for why, count in Counter(skipped.values()).most_common():
        print(f"skipped {count}: {why}")
    for name, steps in failed.items():
        print(f"FAILED {name} ({', '.join(steps)})")
    print(f"{len(passed)} passed, {len(failed)} failed, {len(skipped)} skipped")
    return 1 if failed or not passed else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
