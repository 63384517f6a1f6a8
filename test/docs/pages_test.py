"""The manual hangs together, and keeps up with the command."""

import re

import pytest
from manual import PAGES, SOURCE, prose, read


def links(page):
    """Each link within the project, as a path and an anchor."""
    text = re.sub(r"`[^`]*`", "code", prose(page))
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        yield ((SOURCE / page).parent / target).resolve() if target else SOURCE / page, anchor


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in links(page):
        assert target.exists()
        assert not anchor or anchors(target).count(anchor) == 1, f"{target.name}#{anchor}"


@pytest.mark.parametrize(
    ("index", "pattern"), [("README.md", "docs/*.md"), ("Applications/README.md", "Applications/*/README.md")]
)
def test_an_index_has_every_page(index, pattern):
    linked = {target / "README.md" if target.is_dir() else target for target, _ in links(index)}
    assert set(SOURCE.glob(pattern)) <= linked


def test_every_option_is_in_the_manual(trestle):
    options = set(re.findall(r"--[a-z][a-z-]+", trestle.run("man").stdout.replace("\\-", "-")))
    assert {"--resume", "--vocab-size"} < options
    assert options <= set(re.findall(r"--[a-z][a-z-]+", " ".join(map(read, PAGES))))


def test_the_key_reference_is_current(trestle):
    assert trestle.run("keys").stdout == read("docs/keys.md"), "run: build/trestle keys > docs/keys.md"


def test_the_version_is_the_builds(trestle):
    version = re.search(r"version: '(.*?)'", read("meson.build"))[1]
    assert trestle.run("--version").stdout == f"trestle {version}\n"
