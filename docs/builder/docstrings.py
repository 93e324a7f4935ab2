"""An extension of Griffe, which reads the source for the API reference."""

import inspect
import re

import griffe

from docs.builder.api import find, public_names


def to_markdown(docstring):
    """Make tables of sections such as `Args:`, and code blocks of examples.

    Griffe's own parsers misread an entry with several names, and an example with no heading.
    """

    def table(match):
        rows = [f"| {match[1]} | |", "| --- | --- |"]
        for entry in re.sub(r"\n {5,}", " ", match[2]).splitlines():
            names, _, text = entry.strip().partition(": ")
            names = ", ".join(f"`{name}`" for name in names.split(", "))
            rows.append(f"| {names} | {text} |")
        return "\n" + "\n".join(rows) + "\n"

    sections = r"^(Args|Attributes|Raises):\n((?:    .*\n?)+)"
    docstring = re.sub(sections, table, docstring, flags=re.MULTILINE)
    return re.sub(r"^>>>.*(?:\n.+)*", r"\n```pycon\n\g<0>\n```", docstring, flags=re.MULTILINE)


def default_text(value):
    """Return a default as code: a function or a class by its name, and a sentinel as `...`."""
    text = getattr(value, "__name__", repr(value))
    return "..." if text.startswith("<") else text


def type_text(annotation):
    """Return a type as code, without the modules that its names come from."""
    if not isinstance(annotation, str):
        annotation = inspect.formatannotation(annotation)
    return re.sub(r"\b(\w+\.)+(?=\w)", "", annotation)


def constructor(kind):
    """Return the signature of a class. Its source lacks one if its base makes it a dataclass."""
    parameters = [griffe.Parameter("self", kind=griffe.ParameterKind.positional_or_keyword)]
    for x in inspect.signature(kind).parameters.values():
        is_from_flax = hasattr(kind, "init_with_output") and x.name in ("parent", "name")
        if x.name.startswith("_") or is_from_flax:
            continue
        parameter = griffe.Parameter(x.name, kind=griffe.ParameterKind[x.kind.name.lower()])
        if x.default is not x.empty:
            parameter.default = default_text(x.default)
        if x.annotation is not x.empty:
            parameter.annotation = type_text(x.annotation)
        parameters.append(parameter)
    return griffe.Function("__init__", parameters=griffe.Parameters(*parameters))


class AsInHelp(griffe.Extension):
    """Give the reference the signatures that `help` shows, and docstrings in Markdown."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = to_markdown(obj.docstring.value)

    def on_package(self, *, pkg, **_):
        for name in public_names():
            if inspect.isclass(kind := find(name)):
                pkg[name].set_member("__init__", constructor(kind))
