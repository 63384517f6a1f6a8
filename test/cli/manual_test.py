"""Completion in real shells, and the man page through groff."""

import os
import pty
import re
import select
import shutil
import subprocess

import pytest

SETUP = {
    "bash": (["bash", "--norc"], "source <(trestle completion bash)"),
    "zsh": (["zsh", "-f"], "autoload compinit && compinit -D -u && source <(trestle completion zsh)"),
    "fish": (["fish", "--no-config"], "trestle completion fish | source"),
}
# What is typed before Tab, and the last word afterwards.
CASES = {
    "trestle su": "summary",
    "trestle tokenize en": "encode",
    "trestle train only.ini --res": "--resume",
    "trestle generate only.ini --prompt-f": "--prompt-file",
    "trestle train --engine ref": "reference",
    "trestle train --engine=ref": "--engine=reference",
    "trestle train --resume --precision b": "bf16",
    "trestle check-engine --json ref": "reference",
    "trestle train --seed 1 onl": "only.ini",
}


@pytest.mark.parametrize("shell", SETUP)
def test_tab_completes(trestle, shell):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed; scripts/test --full installs it")
    (trestle.folder / "only.ini").touch()
    command, setup = SETUP[shell]
    ours, theirs = pty.openpty()
    environment = {
        "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", ""),
        "PATH": f"{trestle.path.parent}:{os.environ['PATH']}",
        "HOME": trestle.folder,
        "TERM": "xterm",
    }
    process = subprocess.Popen(
        ["setsid", "--ctty", *command],
        cwd=trestle.folder,
        env=environment,
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
    )

    def printed(keys):
        """Types them, goes to the start of the line, and has the shell print its words."""
        os.write(ours, f"{keys}\x01printf '<%s>' \x05 END\r".encode())
        screen = b""
        while b"<END>" not in screen:
            assert select.select([ours], [], [], 60)[0], screen
            screen += os.read(ours, 4096)
        return re.findall(r"<([^<%]*)><END>", screen.decode())[-1]

    try:
        os.write(ours, f"set -o emacs 2>/dev/null; {setup}\r".encode())
        assert {typed: printed(typed + "\t") for typed in CASES} == CASES
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)


def test_the_man_page_has_every_command_and_option(trestle, installed):
    page = installed.prefix / "share/man/man1/trestle.1"
    result = subprocess.run(
        ["groff", "-man", "-ww", "-Tascii", "-P-cbu", page], capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (0, "")
    text = " ".join(result.stdout.split())
    commands = re.findall(r"^  (\w\S+)", trestle.run("--help").stdout.split("Subcommands:")[1], re.M)
    assert {"new", "train", "tokenize"} < set(commands)
    for command in commands:
        assert f"trestle {command} " in text
        for option in re.findall(r"^ +(--[\w-]+)", trestle.run(command, "--help").stdout, re.M):
            assert option in text
    assert "trestle tokenize train FILES --output FILE" in text
    assert "--ids TEXT Instead of a file, as in '72 105'" in text
