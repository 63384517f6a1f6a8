"""The examples in the manual work.

A `console` block's commands are run, and the lines that it shows must be printed, numbers apart; an accuracy
must be within a point. A block that names a file is that file, or an excerpt of it if the project has one.
"""

import re
import shutil
from pathlib import Path

import pytest

SOURCE = Path(__file__).resolve().parent.parent
PAGES = [
    SOURCE / "README.md",
    *sorted(SOURCE.glob("docs/*.md")),
    *sorted(SOURCE.glob("Applications/*/README.md")),
]


def blocks(page):
    return re.findall(r"^```(\w+) ?(\S*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def without_numbers(text):
    return " ".join(re.sub(r"\d[\d.,]*(e-?\d+)?", "0", text).split())


def check_shown(line, output):
    printed = [other for other in output.splitlines() if without_numbers(other) == without_numbers(line)]
    assert printed, f"{line!r} is not in:\n{output}"
    if shown := re.search(r"accuracy ([\d.]+)%", line):
        assert float(re.search(r"accuracy ([\d.]+)%", printed[-1])[1]) == pytest.approx(
            float(shown[1]), abs=1
        )


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page)], ids=lambda page: str(page.relative_to(SOURCE))
)
def test_examples(page, trestle, installed, binding):
    if page.stem in ("python", "node"):
        binding(page.stem)
    folder = trestle.folder
    for name in "Applications", "benchmarks":
        shutil.copytree(SOURCE / name, folder / name, ignore=shutil.ignore_patterns("data"))
    (folder / "build").symlink_to(trestle.path.parent)
    (folder / ".venv").symlink_to(SOURCE / ".venv")
    (folder / "node_modules").symlink_to(next(installed.prefix.rglob("pkgconfig")).parent / "node_modules")
    for language, name, text in blocks(page):
        if name and (SOURCE / name).exists():
            assert text in (SOURCE / name).read_text()
        elif name:
            (folder / name).write_text(text)
        for example in text.split("\n$ ") if language == "console" else []:
            command, *shown = example.removeprefix("$ ").splitlines()
            output = installed.shell(command, folder)
            for line in shown:
                check_shown(line, output)


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)# ]+)#?([^) ]*)\)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE)
                assert anchor in [heading.lower().replace(" ", "-") for heading in headings], (
                    f"{page.name}: {anchor}"
                )


def test_the_key_reference_is_current(trestle):
    assert trestle.run("keys").stdout == (SOURCE / "docs/keys.md").read_text(), (
        "run: build/trestle keys > docs/keys.md"
    )


def test_the_version_is_the_builds(trestle):
    version = re.search(r"version: '(.*?)'", (SOURCE / "meson.build").read_text())[1]
    assert trestle.run("--version").stdout == f"trestle {version}\n"
