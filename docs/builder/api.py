"""The pages of the API reference. `api.md` decides what they hold, and in which order."""

import functools
import inspect
import operator
import re

import evojax_lab as el

NAME = re.compile(r"`(\w+)[^`]*`")
IMPORTS = "In the examples, `el` is `evojax_lab`, `jnp` is `jax.numpy` and `np` is `numpy`.\n"


def find(name):
    return operator.attrgetter(name)(el)


def public_names():
    modules = [x for x in el.__all__ if inspect.ismodule(find(x))]
    return {*el.__all__, *(f"{x}.{name}" for x in modules for name in find(x).__all__)}


def read_index(markdown):
    """Return `api.md` with each name linked to its reference, and the names in each section."""
    lines = []
    sections = {}
    names = []

    def link(match, prefix=""):
        names.append(prefix + match[1])
        return f"[{match[0]}][evojax_lab.{names[-1]}]"

    for line in markdown.splitlines():
        if line.startswith("## "):
            names = sections[line.removeprefix("## ")] = []
        elif line.startswith("| "):
            first, rest = line.split(" | ", 1)
            if module := re.match(r"\| \[`(\w+)`\]", first):
                names.append(module[1])
                rest = NAME.sub(functools.partial(link, prefix=f"{module[1]}."), rest)
            else:
                first = NAME.sub(link, first)
            line = f"{first} | {rest}"
        lines.append(line)
    return "\n".join(lines), sections


def pages(markdown):
    """Return `api.md` and a page for each of its sections, by their paths in the site."""
    index, sections = read_index(markdown)
    made = {"api.md": index}
    for title, names in sections.items():
        path = f"api/{title.lower().replace(' ', '-')}.md"
        made[path] = "\n".join([f"# {title}\n", IMPORTS, *map(_entry, names)])
    return made


def _entry(name):
    """Return the line that mkdocstrings replaces with a name's signature and docstring."""
    level = 3 if "." in name else 2
    options = f"heading: {name}, toc_label: {name}, heading_level: {level}"
    if inspect.ismodule(find(name)):
        options += ", members: false"
    return f"::: evojax_lab.{name}\n    options: {{{options}}}\n"
