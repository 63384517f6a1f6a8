"""The work behind scripts/fuzz, which installs the tools and builds build/trestle first.

Only the parsers are compiled with Clang and the sanitizers. The other objects are those of that build.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build"
WORK = ROOT / "build-fuzz"
HARNESS = "test/fuzz/targets.cpp"
PARSERS = re.compile(
    r"""(formats/(?!file|child_process|hdf5_file|event_file|trace_file)\w+
    |data/(classes|csv|csv_columns|merges|pattern|piece_tokenizer|profile|tokenizer)
    |convert/(gguf_settings|gguf_tokenizer|\w+_json|json_fields|keras_config|keras_layers|renames)
    |convert/onnx/(document|parse)|language/(chat_template|openai)|layers/kinds|graph/dims)\.cpp""",
    re.VERBOSE,
)
COMPILER = "clang++-19"
SANITIZERS = ["-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=all"]
# The assertions check each index into a view, which ASan cannot do within a mapped file.
FLAGS = ["-std=c++20", "-O1", "-g1", "-w", "-D_GLIBCXX_ASSERTIONS", *SANITIZERS]
CORES = len(os.sched_getaffinity(0))


def instrument(source: str, command: str) -> str:
    """Compiles with the include folders and macros of its usual command, and returns the object file."""
    kept = [word for word in shlex.split(command) if re.match(r"-I|-isystem|-D(?!_GLIBCXX|NDEBUG)", word)]
    if (
        source == "formats/image.cpp"
    ):  # stb's arithmetic overflows on damaged pixels, and only gives other pixels.
        kept.append("-fno-sanitize=signed-integer-overflow,shift")
    output = str(WORK / f"{source.replace('/', '_')}.o")
    subprocess.run(
        ["ccache", COMPILER, *FLAGS, *kept, "-c", f"../{source}", "-o", output], cwd=BUILD, check=True
    )
    return output


def build() -> None:
    entries = json.loads((BUILD / "compile_commands.json").read_text())
    library = (BUILD / "libtrestle.so").resolve().name
    usual = shlex.split(
        subprocess.check_output(["ninja", "-C", BUILD, "-t", "commands", "-s", library], text=True)
    )
    folders = tuple(f"{word}.p/" for word in usual)
    libraries = [word for word in usual if re.match(r"/.*\.(so|a)|-l|-L|-Wl,-rpath", word)]
    libraries.append("-lgomp")  # What -fopenmp means to GCC.

    def object_for(entry: dict[str, str]) -> list[str]:
        source = os.path.relpath(BUILD / entry["file"], ROOT)
        if source.startswith("test/fuzz/") or PARSERS.fullmatch(source):
            return [instrument(source, entry["command"])]
        return [entry["output"]] if entry["output"].startswith(folders) else []

    with ThreadPoolExecutor(CORES) as pool:
        objects = [path for paths in pool.map(object_for, entries) for path in paths]
    # Of the copies of an inline function, the linker keeps the first.
    objects.sort(key=lambda path: not path.startswith(str(WORK)))
    subprocess.run([COMPILER, *SANITIZERS, *objects, *libraries, "-o", WORK / "fuzz"], cwd=BUILD, check=True)


def fuzz(target: str, seconds: int) -> bool:
    log = WORK / f"{target}.log"
    corpus = WORK / "corpus" / target
    corpus.mkdir(parents=True, exist_ok=True)
    limits = [f"-max_total_time={seconds}", "-timeout=20", "-malloc_limit_mb=1024", "-rss_limit_mb=2048"]
    reports = ["-print_final_stats=1", f"-artifact_prefix={WORK}/{target}-"]
    with log.open("w") as output:
        status = subprocess.call(
            [WORK / "fuzz", *limits, *reports, corpus, WORK / "seeds" / target],
            cwd=ROOT / "Applications/TransferLearning",  # It has a file for `backbone = body.ini`.
            env=os.environ
            | {"TRESTLE_FUZZ": target, "ASAN_OPTIONS": "external_symbolizer_path=/usr/bin/addr2line"},
            stderr=output,
        )
    counts = dict(re.findall(r"stat::(\w+): *(\d+)", log.read_text(errors="replace")))
    if status != 0 or counts["accepted"] == "0":
        print(f"{target}: {'a finding' if status else 'every seed was refused'}; see {log}", flush=True)
        return False
    print(f"{target}: {counts['number_of_executed_units']} inputs, {counts['accepted']} accepted", flush=True)
    return True


def main() -> int:
    known = re.findall(r'^    \{"(\w+)", \w+\},$', (ROOT / HARNESS).read_text(), re.MULTILINE)
    parser = argparse.ArgumentParser(prog="scripts/fuzz", description="Fuzzes the project's parsers.")
    parser.add_argument(
        "--seconds", type=int, default=600, metavar="N", help="for each target; by default 600"
    )
    parser.add_argument("targets", nargs="*", default=known, metavar="TARGET", help=", ".join(known))
    options = parser.parse_args()
    if options.seconds < 1 or not set(options.targets) <= set(known):
        parser.error(f"give at least 1 second, and targets among: {', '.join(known)}")

    WORK.mkdir(exist_ok=True)
    build()
    writer, seeds = ROOT / "test/fuzz/seeds.py", WORK / "seeds"
    if not seeds.exists() or seeds.stat().st_mtime < writer.stat().st_mtime:
        subprocess.run([sys.executable, writer, BUILD / "trestle", seeds], check=True)
        seeds.touch()
    with ThreadPoolExecutor(CORES) as pool:
        results = list(pool.map(lambda target: fuzz(target, options.seconds), options.targets))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
