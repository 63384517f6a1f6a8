"""Works out the public headers, and from them the symbols that the library and cuda's module export.

Usage: exports.py headers
       exports.py version-script RELEASE WITH_TESTS DEPFILE

The version script has a node for the public API, one for the internals that the project's own programs and
modules use, and in a build with tests one for those that the tests use. Nothing in a header is marked.
"""

import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
LIST = ROOT / "packaging/exports/public-headers.txt"
# These are linked apart from the library, and use more than the public API. NCCL's module uses CUDA's too.
OWN_PROGRAMS = ["bindings/**/*", "cli/*", "contexts/cuda/*", "contexts/cuda/nccl.cpp", "engine/mpi/*"]
TESTS = ["benchmarks/**/*", "test/**/*"]

NOT_CODE = re.compile(
    r"""//.*|/\*[\s\S]*?\*/|R"(\w*)\([\s\S]*?\)\1"|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'|^\#(?:.*\\\n)*.*""",
    re.MULTILINE,
)


class Name(NamedTuple):
    scope: tuple[str, ...]
    word: str
    is_class: bool = False

    def patterns(self) -> list[str]:
        """As the Itanium ABI spells it: for a class, its members, vtable, type information and statics."""
        if not self.scope:
            return [f"{self.word}*"]  # LLD refuses a plain name that nothing defines.
        path = "".join(f"{len(part)}{part}" for part in self.scope)
        path += "[a-z][a-zA-Z]" if self.word == "operator" else f"{len(self.word)}{self.word}"
        kinds = ["N", "N[KRO]", "NK[RO]", "T[ISV]N", "ZN", "GVZN"] if self.is_class else ["N"]
        return [f"_Z{kind}{path}*" for kind in kinds]


def with_includes(files: Iterable[Path]) -> set[Path]:
    found = set(files)
    pending = list(found)
    while pending:
        names = re.findall(r'^#include "(.+?)"', (file := pending.pop()).read_text("utf-8"), re.MULTILINE)
        new = {path for name in names for path in (ROOT / name, file.parent / name) if path.is_file()} - found
        found |= new
        pending += new
    return found


def public_headers() -> set[Path]:
    patterns = re.findall(r"^[^#\s]\S*", LIST.read_text(), re.MULTILINE)
    for pattern in patterns:
        if not any(ROOT.glob(pattern)):
            sys.exit(f"{LIST}: there is no {pattern}")
    return with_includes(path for pattern in patterns for path in ROOT.glob(pattern))


def code_of(file: Path) -> str:
    return NOT_CODE.sub(" ", file.read_text("utf-8"))


def without_arguments(code: str) -> str:
    """Each pair of parentheses becomes an @, so that braces in default arguments open nothing."""
    while (shorter := re.sub(r"\([^()]*\)", "@", code)) != code:
        code = shorter
    return code


def declared_in(header: Path) -> Iterator[Name]:
    """The classes, functions and external variables at namespace scope, and the friends of those classes."""
    # For each open brace, the namespaces that it opens, or None for a class or a body.
    braces: list[list[str] | None] = []
    for statement, end in re.findall(r"([^;{}]*)([;{}])", without_arguments(code_of(header))):
        scope = tuple(part for parts in braces for part in parts or [])
        is_outside = None not in braces
        if end == "}":
            braces.pop()
        elif end == "{":
            if match := re.search(r"\bnamespace (?:inline )?([\w: ]+?)\s*$", statement):
                braces.append(match[1].replace("inline ", "").split("::"))
            else:
                braces.append([] if statement.strip() == "extern" else None)
            if is_outside and (
                match := re.search(r"\b(?:class|struct) (\w+)( final)?( : [^@]*)?\s*$", statement)
            ):
                yield Name(scope, match[1], is_class=True)
        elif is_outside and re.fullmatch(r"\s*extern [^@]*", statement):
            yield from (Name(scope, word) for word in re.findall(r"(\w+)\s*(?:,|$)", statement))
        elif is_outside or "friend " in statement:
            yield from (
                Name(scope, "".join(word)) for word in re.findall(r"\b(operator)\b|(\w+)@", statement)
            )


def sources_in(pattern: str) -> set[Path]:
    return {path for path in ROOT.glob(pattern) if path.suffix in {".cpp", ".cu", ".h"}}


def internals_for(sources: set[Path], public: set[Path]) -> set[Name]:
    """What those sources, or inline code that they include, name of the internal headers."""
    headers = with_includes(sources) - sources - public
    code = " ".join(map(code_of, sources))
    code += " ".join(body for path in headers for body in re.findall(r"(?:\)[\w ]*\{|=)[^;]*", code_of(path)))
    words, calls = set(re.findall(r"\w+", code)), set(re.findall(r"(?<![.>])\b(\w+)[(,)>]", code))
    names = {name for path in headers for name in declared_in(path)}
    return {
        name for name in names if name.word in (words if name.is_class or name.word.endswith("Op") else calls)
    }


def write_version_script(release: str, with_tests: bool, depfile: Path) -> None:
    public = public_headers()
    nodes = {f"TRESTLE_{release}": {name for path in public for name in declared_in(path)}}
    inputs = {LIST, *public}
    for node, patterns in {
        "TRESTLE_PRIVATE": OWN_PROGRAMS,
        "TRESTLE_TESTS": TESTS if with_tests else [],
    }.items():
        groups = [sources_in(pattern) for pattern in patterns]
        inputs = inputs.union(*map(with_includes, groups))
        names = {name for sources in groups for name in internals_for(sources, public)}
        nodes[node] = names
    nodes["TRESTLE_PRIVATE"].add(Name((), "trestleCreateCudaContext"))

    seen: set[str] = set()
    for node, names in nodes.items():
        if new := {pattern for name in names for pattern in name.patterns()} - seen:
            print(f"{node} {{ global:", *(f"  {each};" for each in sorted(new)), "local: *; };", sep="\n")
            seen |= new
    depfile.write_text(
        f"{depfile.with_suffix('.map')}: "
        + " ".join(str(path).replace(" ", r"\ ") for path in sorted(inputs))
    )


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["headers"]:
            print(*sorted(path.relative_to(ROOT).as_posix() for path in public_headers()))
        case ["version-script", release, with_tests, depfile]:
            write_version_script(release, with_tests == "true", Path(depfile))
        case _:
            sys.exit(__doc__)
