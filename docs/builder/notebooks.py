"""Shows a notebook as a page, with the outputs that it stores."""

import itertools
import json
import re

from docs.builder import pages

# Without its table of contents, the page is wide enough for a notebook's lines.
HEADER = "---\nhide: [toc]\n---"
PICTURES = "image/png", "image/jpeg", "image/gif"


def to_markdown(path):
    """Return the page, for a folder of the site that holds the notebook itself too."""
    parts = [HEADER]
    for cell in json.loads(path.read_text("utf-8"))["cells"]:
        source = "".join(cell["source"])
        if cell["cell_type"] == "markdown":
            parts.append(source)
        elif cell["cell_type"] == "code":
            parts.append(f"```python\n{source}\n```")
            parts += _outputs(cell["outputs"])
    parts.append(f'To run it yourself, <a href="{path.name}" download>download the notebook</a>.')
    return "\n\n".join(parts) + "\n"


def _outputs(outputs):
    for kind, group in itertools.groupby(outputs, lambda output: output["output_type"]):
        if kind == "stream":  # A notebook stores slow printing in pieces.
            yield pages.as_output("".join("".join(output["text"]) for output in group))
        else:
            yield from map(_displayed, group)


def _displayed(output):
    forms = {kind: "".join(lines) for kind, lines in output["data"].items()}
    for kind in PICTURES:
        if kind in forms:
            address = f"data:{kind};base64,{''.join(forms[kind].split())}"
            return f'<div><img alt="The figure that this code draws" src="{address}"></div>'
    if "text/html" in forms:
        # The theme styles only tables that have no class, and those of pandas have one.
        html = re.sub(r"<table [^>]*>", "<table>", forms["text/html"])
        return f"<div>{html}</div>"
    return pages.as_output(forms["text/plain"])
