"""The gallery's table of recipes."""

import evojax_lab as el

PLACE = "<!-- The build lists the recipes here. -->"


def with_table(markdown):
    rows = ["| command | what it does |", "| --- | --- |"]
    for name, summary in el.experiments.summaries().items():
        rows.append(f"| `evojax-lab run {name}` | {summary} |")
    return markdown.replace(PLACE, "\n".join(rows))
