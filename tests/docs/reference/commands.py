"""The commands of `meshplan` and the flags of the server and the worker, from their own help."""

import argparse
import re
import subprocess

from meshplan._cli.parser import make_parser
from tests.docs.reference.markdown import section, table

INTRODUCTION = """# Commands and flags

`./dev lint --fix` writes this page from the programs' help, so change that and not this text.
[planning.md](planning.md) and [operating.md](operating.md) show how to use them.
"""
FLAG = re.compile(r"(--\w+) \((.*?)\); default: (.*?);")


def render():
    programs = map(_program, ("meshplan-server", "meshplan-worker"))
    return "\n".join([INTRODUCTION, *_commands(make_parser()), *programs])


def _commands(parser, summary=""):
    rows, inner = [], []
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            inner = [(action.choices[x.dest], x.help) for x in action._choices_actions]
        elif action.dest != "help":
            meaning = action.help % vars(action) + "; required" * action.required
            rows.append((f"`{_spelling(action)}`", meaning))
    about = parser.description or f"{summary[0].upper()}{summary[1:]}."
    yield section(f"## {parser.prog}", about, table(("argument", "meaning"), rows))
    for command, summary in inner:
        yield from _commands(command, summary)


def _spelling(action):
    value = "" if action.nargs == 0 else action.metavar or action.dest.upper()
    return f"{', '.join(action.option_strings)} {value}".strip()


def _program(name):
    # Abseil exits with 1 after its help.
    printed = subprocess.run([name, "--help"], stdout=subprocess.PIPE, text=True).stdout
    about = printed.splitlines()[0].removeprefix(f"{name}: ")
    rows = [
        (f"`{flag}`", "" if default in ("", '""') else f"`{default}`", meaning)
        for flag, meaning, default in FLAG.findall(" ".join(printed.split()))
    ]
    assert len(rows) == printed.count("default:") > 0
    return section(f"## {name}", about, table(("flag", "default", "meaning"), rows))
