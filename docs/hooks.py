"""What MkDocs needs beyond the pages: the API reference, and copies of files outside `docs/`.

`api.md` decides what the reference holds, and in which order.
"""

import functools
import inspect
import operator
import pathlib
import re

import griffe
from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File

import evojax_lab as el

DOCS = pathlib.Path(__file__).parent
OUTSIDE_LINK = re.compile(r"\]\(\.\./([^)#]+)")
NAME = re.compile(r"`(\w+)[^`]*`")
IMPORTS = "In the examples, `el` is `evojax_lab`, `jnp` is `jax.numpy` and `np` is `numpy`.\n"


def find(name):
    return operator.attrgetter(name)(el)


def public_names():
    modules = [x for x in el.__all__ if inspect.ismodule(find(x))]
    return {*el.__all__, *(f"{x}.{name}" for x in modules for name in find(x).__all__)}


def read_api_page():
    """Return `api.md` with each name linked to its reference, and the names in each section."""
    lines, sections, names = [], {}, []

    def link(match, prefix=""):
        names.append(prefix + match[1])
        return f"[{match[0]}][evojax_lab.{names[-1]}]"

    for line in (DOCS / "api.md").read_text("utf-8").splitlines():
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


def reference_path(title):
    return f"reference/{title.lower().replace(' ', '-')}.md"


def reference_entry(name):
    options = f"heading: {name}, toc_label: {name}, heading_level: {3 if '.' in name else 2}"
    if inspect.ismodule(find(name)):
        options += ", members: false"
    return f"::: evojax_lab.{name}\n    options: {{{options}}}\n"


def on_config(config):
    _, sections = read_api_page()
    listed = {name for names in sections.values() for name in names}
    if wrong := listed ^ public_names():
        raise PluginError(f"These are either public or in docs/api.md, not both: {sorted(wrong)}")
    config.nav[-1]["API reference"] += [reference_path(title) for title in sections]


def on_files(files, config):
    pages = "\n".join(page.content_string for page in files.documentation_pages())
    for path in set(OUTSIDE_LINK.findall(pages)):
        if (DOCS.parent / path).is_file():  # If not, MkDocs reports the broken link.
            files.append(File.generated(config, path, abs_src_path=str(DOCS.parent / path)))
    for title, names in read_api_page()[1].items():
        text = "\n".join([f"# {title}\n", IMPORTS, *map(reference_entry, names)])
        files.append(File.generated(config, reference_path(title), content=text))


def on_page_markdown(markdown, page, **_):
    if page.file.src_uri == "api.md":
        markdown, _ = read_api_page()
    return OUTSIDE_LINK.sub(r"](\1", markdown)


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


def constructor(kind):
    """Return the signature of a class. Its source lacks one if its base makes it a dataclass."""
    parameters = [griffe.Parameter("self", kind=griffe.ParameterKind.positional_or_keyword)]
    for x in inspect.signature(kind).parameters.values():
        is_from_flax = hasattr(kind, "init_with_output") and x.name in ("parent", "name")
        if not x.name.startswith("_") and not is_from_flax:
            default = None if x.default is x.empty else default_text(x.default)
            style = griffe.ParameterKind[x.kind.name.lower()]
            parameters.append(griffe.Parameter(x.name, kind=style, default=default))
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
