"""A griffe extension that turns our NumPy-style docstrings into Markdown, for the manual.

griffe's own parser reads a shape as a Python expression, and gives each name of a group such as
``out, alpha, beta`` the type and default of the first.
"""

import html
import re
import textwrap
from itertools import pairwise
from typing import Any

import griffe

_HEADING = re.compile(r"^(\w[\w ]*)\n-{3,}\n", re.MULTILINE)
_ENTRY = re.compile(r"^(\S.*)((?:\n(?: .*)?)*)$", re.MULTILINE)
_DOCTEST = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)
_TABLE = re.compile(r"^(=+(?: +=+)+)\n(.+)\n\1\n((?:.+\n)+?)\1$", re.MULTILINE)
_LISTS = ("Parameters", "Attributes", "Returns", "Raises")


class Markdown(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.path == "anydnn":
            obj.docstring = None  # it would head both of the pages that share its names
        elif obj.docstring:
            obj.docstring.value = markdown(obj.docstring.value)


def markdown(docstring: str) -> str:
    description, *sections = _HEADING.split(docstring)
    parts = [_prose(description)]
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        parts += [f"**{title}**", _ENTRY.sub(_entry, body) if title in _LISTS else _prose(body)]
    return "\n\n".join(part.strip("\n") for part in parts)


def _prose(text: str) -> str:
    text = _DOCTEST.sub(r"```pycon\n\g<0>\n```", _TABLE.sub(_table, text))
    return text.replace("::\n", ":\n")


def _entry(match: re.Match[str]) -> str:
    """A term and its definition."""
    names, _, kind = (html.escape(part).replace("*", "&#42;") for part in match[1].partition(" : "))
    head = f"<b>{names}</b> : <i>{kind}</i>" if kind else f"<b>{names}</b>"
    body = textwrap.indent(_prose(textwrap.dedent(match[2])).strip(), "    ")
    return f"{head}\n:   {body.lstrip()}\n"


def _table(match: re.Match[str]) -> str:
    starts = [rule.start() for rule in re.finditer("=+", match[1])]
    head, *rows = (
        [line[a:b].strip() for a, b in pairwise([*starts, None])]
        for line in (match[2], *match[3].splitlines())
    )
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))
