"""The manual's pages, and the fenced blocks in them."""

import re
from pathlib import Path
from typing import NamedTuple

SOURCE = Path(__file__).resolve().parents[2]
PAGES = [
    path.relative_to(SOURCE).as_posix()
    for pattern in ("*.md", "docs/*.md", "Applications/**/README.md")
    for path in sorted(SOURCE.glob(pattern))
]
FENCED = re.compile(r"^```(\w*) ?(\S*)\n(.*?)^```", re.M | re.S)


class Block(NamedTuple):
    language: str
    file: str
    text: str


def read(page):
    return (SOURCE / page).read_text()


def prose(page):
    return FENCED.sub("", read(page))


def blocks(page):
    return [Block(*parts) for parts in FENCED.findall(read(page))]
