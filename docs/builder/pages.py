"""The code in a page's Markdown, and how its outputs are set beneath it."""

import re
from typing import NamedTuple

BLOCK = re.compile(
    r"^```python\n(?P<shown>.*?)^```$|^<!-- check\n(?P<hidden>.*?)-->", re.DOTALL | re.MULTILINE
)
PICTURE = re.compile(r"!\[([^\]]*)\]\(([^)]+)\)")


class Block(NamedTuple):
    code: str
    lines_before: int


class Output(NamedTuple):
    text: str
    figures: list[str]  # names of files


def blocks(markdown):
    """Return the blocks that run, in order: the examples and the hidden checks."""
    found = []
    for match in BLOCK.finditer(markdown):
        lines_before = markdown.count("\n", 0, match.start(match.lastgroup))
        found.append(Block(match[match.lastgroup], lines_before))
    return found


def with_outputs(markdown, outputs):
    """Return the page with each example's output beneath it, and without its checks."""
    remaining = iter(outputs)

    def replace(match):
        output = next(remaining, Output("", []))
        if match.lastgroup == "hidden":
            return ""
        parts = [match[0]]
        if output.text.strip():
            parts.append(as_output(output.text))
        parts += [f"![The figure that this code draws]({name})" for name in output.figures]
        return "\n\n".join(parts) + "\n"

    return BLOCK.sub(replace, markdown)


def as_output(text):
    """Return printed text as Markdown. The fence is long, as the text may hold a usual one."""
    lines = text.rstrip().lstrip("\n")
    return f"`````{{.text .output .no-copy}}\n{lines}\n`````"


def pictures(markdown):
    """Return the paths of the pictures that a page shows."""
    return [path for _, path in PICTURE.findall(markdown)]


def without_missing_pictures(markdown, folder):
    """Return a draft with a note in place of each picture that its code has not written yet."""

    def replace(match):
        if (folder / match[2]).exists():
            return match[0]
        return f"*Not drawn in this draft: {match[1]}*"

    return PICTURE.sub(replace, markdown)
