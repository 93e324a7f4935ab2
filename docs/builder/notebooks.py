"""Shows a notebook as a page, with the outputs that it stores."""

import json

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
            parts += map(_output, cell["outputs"])
    parts.append(f'To run it yourself, <a href="{path.name}" download>download the notebook</a>.')
    return "\n\n".join(parts) + "\n"


def _output(output):
    if output["output_type"] == "stream":
        return pages.as_output("".join(output["text"]))
    forms = {kind: "".join(lines) for kind, lines in output["data"].items()}
    for kind in PICTURES:
        if kind in forms:
            address = f"data:{kind};base64,{''.join(forms[kind].split())}"
            return f'<div><img alt="The figure that this code draws" src="{address}"></div>'
    if "text/html" in forms:
        return f"<div>{forms['text/html']}</div>"
    return pages.as_output(forms["text/plain"])
