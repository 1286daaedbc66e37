import ast
import re

import pytest
from helpers import ROOT

from pylatent.common.messages import log, options_as_flags, say, with_flags

OPTIONS = {"out", "prune", "split", "exclude", "batch_size", "uint8", "group_norm"}


@pytest.mark.parametrize(
    ("python", "shell"),
    [
        ("Use another `out`, or `prune=True`.", "Use another --out, or --prune."),
        ("`batch_size=0`: is too small", "--batch-size 0: is too small"),
        ("(`split='val'` or `split='True'`)", "(--split val or --split True)"),
        ("`uint8=True` `group_norm=False`", "--uint8 --no-group-norm"),
        ("`exclude='my files/*.tar'`", "--exclude 'my files/*.tar'"),
        ("`exclude=''`", "--exclude ''"),
        (f"`exclude={'a`b`'!r}`.", "--exclude 'a`b`'."),
        ('`exclude="it\'s"`', "--exclude 'it'\"'\"'s'"),
        (r"`exclude='a\n\x1b'`", r"--exclude 'a\n\x1b'"),
    ],
)
def test_keywords_become_flags(python, shell):
    assert with_flags(python, OPTIONS) == shell


@pytest.mark.parametrize(
    "text",
    ["in/`out`: is bad", "`out`.png: is bad", "`out`/a", "see `fields`", r"`split='\x'`"],
)
def test_file_names_and_other_words_stay_as_they_are(text):
    assert with_flags(text, OPTIONS) == text


def test_what_is_said_or_logged_has_flags_only_while_a_command_runs(capsys, caplog):
    with options_as_flags(OPTIONS):
        say("a\n: set `out`")
        log.warning("%s: set `out`", "a\n")
    say("set `out`")
    log.warning("set `out`")
    assert (
        capsys.readouterr().out.splitlines() == caplog.messages == [r"a\n: set --out", "set `out`"]
    )


def test_only_the_command_line_names_flags():
    package, found = ROOT / "pylatent", []
    for file in set(package.rglob("*.py")) - set(package.glob("cli/*")):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                # Other programs' command lines are quoted whole, in backticks.
                text = re.sub(r"`\w+ [^`]*`", "", node.value)
                if re.search(r"(?<![\w-])--([a-z]|$)", text) and file.name != "messages.py":
                    found.append(f"{file.relative_to(ROOT)}:{node.lineno}")
    assert not found
