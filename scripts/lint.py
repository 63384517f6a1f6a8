"""The checks behind scripts/lint, which installs the tools and configures build/ first."""

import argparse
import functools
import hashlib
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build"
CACHE = ROOT / ".cache" / "clang-tidy"
SOURCES = {".c", ".cpp"}
HEADERS = {".h", ".hpp"}
CUDA = {".cu", ".cuh"}


def files_under(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    for child in sorted(path.iterdir()):
        is_build = (child / "meson-private").is_dir()
        if not (child.name.startswith(".") or child.is_symlink() or is_build or child == ROOT / "shared"):
            yield from files_under(child)


def output_of(*command: str) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def passes(command: Sequence[str], files: Sequence[Path]) -> bool:
    return not files or subprocess.run([*command, *files], cwd=ROOT, check=False).returncode == 0


@functools.cache
def direct_includes(file: Path) -> list[Path]:
    names = re.findall(r'^\s*#\s*include\s*"([^"]+)"', file.read_text(errors="replace"), re.MULTILINE)
    candidates = (folder / name for name in names for folder in (file.parent, ROOT, BUILD))
    return [path.resolve() for path in candidates if path.is_file()]


@functools.cache
def with_includes(source: Path) -> set[Path]:
    """The file and every header of the project's that it reaches."""
    found = {source}
    pending = [source]
    while pending:
        new = set(direct_includes(pending.pop())) - found
        found |= new
        pending += new
    return found


class ClangTidy:
    """Remembers each clean result under a hash of the file, its headers, its flags and the configuration."""

    def __init__(self) -> None:
        entries = json.loads((BUILD / "compile_commands.json").read_text())
        paths = ((Path(entry["directory"], entry["file"]).resolve(), entry["command"]) for entry in entries)
        self.commands: dict[Path, str] = {path: flags for path, flags in paths if path.suffix in SOURCES}
        self.versions = output_of("clang-tidy", "--version") + output_of("c++", "--version")
        # Warnings are left to the compiler. Its own headers are searched last, as clang-tidy has no omp.h.
        extra = ["-w", "-idirafter" + output_of("c++", "-print-file-name=include")]
        self.program = ["clang-tidy", "--quiet", *(f"--extra-arg={flag}" for flag in extra)]

    def source_for(self, file: Path) -> Path | None:
        """A header is checked through one source that includes it, its namesake if it has one."""
        candidates = [file, file.with_suffix(".cpp"), *self.commands]
        return next(
            (path for path in candidates if path in self.commands and file in with_includes(path)), None
        )

    def check(self, source: Path) -> str:
        """Returns the findings."""
        configurations = [path for folder in source.parents if (path := folder / ".clang-tidy").is_file()]
        flags = self.commands[source].replace(str(ROOT), "")  # So that checkouts can share the cache.
        flags = re.sub(r"(?<=\.so)[.\d]+(?=\.p\b)", "", flags)  # And releases, whose number is in a folder.
        digest = hashlib.sha256(repr((self.versions, self.program, flags)).encode())
        for file in configurations + sorted(with_includes(source)):
            digest.update(file.read_bytes())
        stamp = CACHE / digest.hexdigest()
        if stamp.exists():
            return ""
        command = [*self.program, "-p", str(BUILD), str(source)]
        result = subprocess.run(command, check=False, capture_output=True, text=True, errors="replace")
        if result.returncode != 0:
            return (
                result.stdout
                or f"{source}: clang-tidy ended with status {result.returncode}\n{result.stderr}"
            )
        CACHE.mkdir(parents=True, exist_ok=True)
        stamp.touch()
        return ""


def tidy(files: Sequence[Path]) -> bool:
    if not files:
        return True
    tool = ClangTidy()
    sources: set[Path] = set()
    for file in files:
        if source := tool.source_for(file):
            sources.add(source)
        else:
            print(
                f"clang-tidy: skipped {os.path.relpath(file)}, which this build's C++ compiler does not read"
            )

    shown: set[str] = set()  # A finding in a header comes back from every source that includes it.
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for findings in pool.map(tool.check, sorted(sources)):
            for finding in re.split(r"^(?=\S.*:\d+:\d+: (?:error|warning): )", findings, flags=re.MULTILINE):
                if finding and finding not in shown:
                    shown.add(finding)
                    print(finding.rstrip(), flush=True)
    print(f"clang-tidy: {len(sources)} sources, {len(shown)} findings")
    return not shown


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/lint", description="Checks the project's C++ and Python.")
    parser.add_argument(
        "paths", nargs="*", type=Path, default=[ROOT], help="files or folders; by default all"
    )
    paths = [path.resolve() for path in parser.parse_args().paths]
    for path in paths:
        if not path.exists():
            parser.error(f"there is no file {path}")

    files = [file for path in paths for file in files_under(path)]
    cpp = [file for file in files if file.suffix in SOURCES | HEADERS | CUDA]
    python = [file for file in files if file.suffix in {".py", ".pyi"}]
    results = {
        "clang-format": passes(["clang-format", "--dry-run", "--Werror"], cpp),
        "ruff check": passes(["ruff", "check", "--quiet"], python),
        "ruff format": passes(["ruff", "format", "--quiet", "--diff"], python),
        "mypy": passes(["mypy"], [file for file in python if not file.is_relative_to(ROOT / "test")]),
        "clang-tidy": tidy(cpp),
    }
    failed = [name for name, passed in results.items() if not passed]
    print(f"lint failed: {', '.join(failed)}" if failed else "lint passed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
