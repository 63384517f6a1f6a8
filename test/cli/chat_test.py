"""`trestle chat`, in a pipe and on a terminal."""

import json
import os
import pty
import re
import signal
import subprocess
from contextlib import suppress

import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

INI = "[Model]\n[table]\ntype = embedding\ninput_shape = 128\nin_dim = 512\nout_dim = 512\n"
BOLD, ITALIC, CODE, FAINT = "1", "3", "36", "2"


def reciting(trestle, pieces, ends=True):
    """The arguments for a model that answers anything with these tokens, which must differ."""
    spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    spelt = [spelling.pre_tokenize_str(piece)[0][0] for piece in ["\n", *pieces]]
    vocabulary = {text: id for id, text in enumerate(dict.fromkeys([*sorted(spelling.alphabet()), *spelt]))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = spelling, decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tokenizer.save(str(trestle.folder / "tokenizer.json"))
    ids = [tokenizer.token_to_id(text) for text in [*spelt, "<|im_end|>" if ends else spelt[1]]]
    table = np.zeros((512, 512), np.float32)
    table[ids[:-1], ids[1:]] = 100
    save_file({"table:embedding": table}, trestle.folder / "table.safetensors")
    (trestle.folder / "table.ini").write_text(INI)
    return [trestle.path, "chat", "table.ini", "--weights=table.safetensors", "--tokenizer=tokenizer.json"]


def piped(trestle, command, lines, status=0):
    result = subprocess.run(command, cwd=trestle.folder, input=lines, capture_output=True, text=True)
    assert result.returncode == status, result.stderr
    return result


def on_a_terminal(trestle, command, no_color=""):
    ours, theirs = pty.openpty()
    environment = os.environ | {"NO_COLOR": no_color}
    subprocess.run(command, cwd=trestle.folder, input=b"hi\n", stdout=theirs, env=environment, check=True)
    os.close(theirs)
    shown = b""
    with suppress(OSError):  # Its end.
        while more := os.read(ours, 4096):
            shown += more
    os.close(ours)
    return shown.decode().replace("\r\n", "\n")


def styled(style, text):
    return f"\033[0;{style}m{text}\033[0m"


def test_the_history_is_kept_and_not_computed_again(trestle):
    command = [*reciting(trestle, "yo"), "--json", "--system=Be"]
    result = piped(trestle, command, "hi\r\n\n" * 6 + "/clear\nhi")
    turns = [json.loads(line) for line in result.stdout.splitlines()]
    assert {(turn["text"], turn["end"]) for turn in turns} == {("yo", "stop")}
    assert [turn["prompt_tokens"] for turn in turns] == [34, 59, 84, 84, 84, 84, 34]
    assert [turn["cached_tokens"] for turn in turns[:3]] == [0, 32, 48]
    assert "oldest turns are forgotten" in result.stderr
    assert "the context holds 128" in piped(trestle, command, "a" * 128, status=2).stderr


def test_the_cache_grows_with_the_conversation(trestle):
    command = [*reciting(trestle, "yo"), "--json", f"--set=table.input_shape={2**24}"]
    result = piped(trestle, command, f"hi\nhi\n{'a' * 2000}\nhi\n")
    turns = [json.loads(line) for line in result.stdout.splitlines()]
    assert {(turn["text"], turn["end"]) for turn in turns} == {("yo", "stop")}
    assert [turn["cached_tokens"] for turn in turns] == [0, 16, 0, 2064]


def test_markdown_is_styled_on_a_terminal_only(trestle):
    pieces = ["A *", "*b _c_*", "* `", "*d*` 2*3*4 a_b_c", " *e\n* f *g* \n`", "``sh\n*h", "*\n```", "\n**i"]
    command = reciting(trestle, pieces)
    text = "".join(pieces) + "\n"
    assert piped(trestle, command, "hi").stdout == text == on_a_terminal(trestle, command, no_color="1")
    shown = re.sub(r"(\033\[0;36m[^\033]*)\033\[0m\033\[0;36m", r"\1", on_a_terminal(trestle, command))
    assert shown.splitlines() == [
        f"A {styled(BOLD, 'b ')}{styled(f'{BOLD};{ITALIC}', 'c')} {styled(CODE, '*d*')} 2*3*4 a_b_c *e",
        f"* f {styled(ITALIC, 'g')} ",
        styled(FAINT, "```sh"),
        styled(CODE, "*h*"),
        styled(FAINT, "```"),
        "**i",
    ]


@pytest.mark.parametrize("name", ["chat", "generate"])
def test_a_model_cannot_drive_the_terminal(trestle, name):
    pieces = [
        "a\033",
        "[2",
        "Jb\033]0;title",
        "\ac\r\b\x9b31m",
        "é\033]8;;x\033\\\t\033(B\033c",
        "d\033]open\ne",
    ]
    command = reciting(trestle, pieces)
    command[1:2] = [name, "--chat", "--prompt=hi"] if name == "generate" else [name]
    assert on_a_terminal(trestle, command) == "abcé\td\ne\n"


def test_ctrl_c_stops_only_the_answer(trestle):
    command = [
        *reciting(trestle, ["x" * 999, "y" * 999], ends=False),
        "--set=table.input_shape=2048",
        "--max-tokens=2000",
    ]
    ours, theirs = pty.openpty()
    with subprocess.Popen(command, cwd=trestle.folder, stdin=theirs, stdout=subprocess.PIPE) as process:
        os.write(ours, b"hi\n\x04")
        # The whole answer does not fit in the pipe, so it cannot have ended.
        process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        assert len(process.stdout.read()) < 1000 * 999
    os.close(ours)
    os.close(theirs)
    assert process.returncode == 0
