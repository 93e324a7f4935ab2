"""Writes the folder that Zensical turns into the site: the finished pages, and its settings."""

import re
import shutil

import yaml

from docs.builder import BUILDER, DOCS, ROOT, api, notebooks, pages, recipes


def finished_pages(runs):
    """Return the Markdown of each page, by its path in the site."""
    made = {}
    for path in sorted(DOCS.rglob("*.md")):
        markdown = path.read_text("utf-8")
        if path in runs:
            markdown = pages.with_outputs(markdown, runs[path].outputs())
        made[path.relative_to(DOCS).as_posix()] = markdown
    made["gallery.md"] = recipes.with_table(made["gallery.md"])
    made |= api.pages(made["api.md"])
    for path in sorted(ROOT.glob("notebooks/*.ipynb")):
        made[f"notebooks/{path.stem}.md"] = notebooks.to_markdown(path)
    for name in "CHANGELOG.md", "CONTRIBUTING.md":
        made[name] = (ROOT / name).read_text("utf-8")
    return made


def in_site(path):
    """Return where a file of the repository lies in the site."""
    top = DOCS if path.is_relative_to(DOCS) else ROOT
    return path.relative_to(top)


def with_site_links(markdown, name):
    """Return a page whose links, which were written for the repository, work in the site."""
    is_outside = name.startswith("notebooks/") or (ROOT / name).exists()
    folder = (ROOT if is_outside else DOCS).joinpath(name).parent
    to_top = "../" * name.count("/")

    def replace(match):
        target = (folder / match[1]).resolve()
        if not target.exists():  # The code has made it, or Zensical will report it.
            return match[0]
        if target.suffix == ".ipynb":
            target = target.with_suffix(".md")
        return f"]({to_top}{in_site(target).as_posix()}"

    return re.sub(r"\]\(([\w./-]+)(?=[)#])", replace, markdown)


def navigation(sections, names):
    """Return the `nav` of site.yml, in which `folder/*` stands for the folder's other pages."""
    listed = [name for section in sections.values() for name in section]
    # The references come in the order of their guides.
    order = {f"reference/{name}": position for position, name in enumerate(listed)}

    def expanded(entry):
        if not entry.endswith("/*"):
            return [entry]
        folder = entry.removesuffix("*")
        found = [name for name in names if name.startswith(folder) and name not in listed]
        return sorted(found, key=lambda name: order.get(name, len(order)))

    return [
        {title: [name for entry in section for name in expanded(entry)]}
        for title, section in sections.items()
    ]


def write(project, runs, is_draft):
    """Fill the folder `project`, and return the path of its settings."""
    shutil.rmtree(project, ignore_errors=True)
    sources = project / "docs"
    shutil.copytree(DOCS, sources, ignore=shutil.ignore_patterns("builder", "__*"))
    shutil.copytree(BUILDER / "assets", sources / "assets")
    shutil.copytree(ROOT / "notebooks", sources / "notebooks", ignore=shutil.ignore_patterns(".*"))
    shutil.copy(ROOT / "LICENSE", sources)
    for page, run in runs.items():
        for picture in run.pictures():
            shutil.copy(picture, sources / in_site(page).parent)

    made = finished_pages(runs)
    for name, markdown in made.items():
        path = sources / name
        markdown = with_site_links(markdown, name)
        if is_draft:
            markdown = pages.without_missing_pictures(markdown, path.parent)
        path.parent.mkdir(exist_ok=True)
        path.write_text(markdown, "utf-8")

    settings = yaml.safe_load((BUILDER / "site.yml").read_text("utf-8"))
    settings["nav"] = navigation(settings["nav"], made)
    path = project / "mkdocs.yml"
    path.write_text(yaml.safe_dump(settings, sort_keys=False))
    return path
