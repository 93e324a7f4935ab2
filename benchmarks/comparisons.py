"""A comparison: one piece of work, as ours and other libraries did it, in plain data.

It is a dict of the `work`, which result is `better`, and its `entries`, ours first. An entry has a
library's `seconds`, its `result` if the work has one, and the `ratio` of its time to ours.
"""

import statistics

import tables

# A result counts as equal to a better one within this share of it, or within this distance.
RELATIVE_TOLERANCE = 0.05
ABSOLUTE_TOLERANCE = 1e-6


def comparison(work, turns_by_library, better=None):
    """Sum up each library's turns, which are dicts of figures. The first library is ours."""
    ours, *_ = turns_by_library.values()
    entries = []
    for library, turns in turns_by_library.items():
        medians = {key: statistics.median(turn[key] for turn in turns) for key in turns[0]}
        seconds = tables.spread(turn["seconds"] for turn in turns)
        # Times of one turn met the same load on the machine, so ratios are taken turn by turn.
        ratio = tables.spread(x["seconds"] / y["seconds"] for x, y in zip(turns, ours, strict=True))
        entries.append({"library": library, **medians, "seconds": seconds, "ratio": ratio})
    return {"work": work, "better": better, "entries": entries}


def is_unfair(comparison, other):
    """Say whether we were faster than another entry, but ended at a worse result."""
    if comparison["better"] is None or other["ratio"]["value"] < 1:
        return False
    shortfall = other["result"] - comparison["entries"][0]["result"]
    if comparison["better"] == "lower":
        shortfall = -shortfall
    tolerance = max(RELATIVE_TOLERANCE * abs(other["result"]), ABSOLUTE_TOLERANCE)
    return not shortfall <= tolerance  # A result that is NaN is no equal one.


def is_loss(ratio):
    """Say whether a ratio is under 1 as it is written, so that no row reads "slower: 1.0"."""
    return round(ratio, 2) < 1


def fastest_other(comparison):
    """Return the fastest peer, or without one the fastest of our own other ways."""
    others = comparison["entries"][1:]
    peers = [entry for entry in others if not entry["library"].startswith("ours")]
    return min(peers or others, key=lambda entry: entry["ratio"]["value"], default=None)


def ratio_text(comparison, other):
    if is_unfair(comparison, other):
        ours, theirs = (tables.number(x["result"]) for x in (comparison["entries"][0], other))
        return f"no ratio: we end at {ours}, and it at {theirs}"
    ratio = tables.text(other["ratio"], digits=2)
    return f"**slower: {ratio}**" if is_loss(other["ratio"]["value"]) else ratio


def row(comparison, *, each=False, memory=False, results=False):
    """Return a row with the ratio to the fastest other library, or with `each` to every one."""
    ours, *others = comparison["entries"]
    fastest = fastest_other(comparison)
    cells = {"work": comparison["work"], "our time": tables.duration(ours["seconds"])}
    if each:
        cells |= {f"beside {x['library']}": ratio_text(comparison, x) for x in others}
    elif fastest:
        cells |= {"beside": fastest["library"], "times as fast": ratio_text(comparison, fastest)}

    def of_both(key, unit=1):
        return ", ".join(f"{entry[key] / unit:.1f}" for entry in filter(None, [ours, fastest]))

    if "compile" in ours:
        cells["compiling, s"] = of_both("compile")
    if "first_call" in ours:
        cells["our first call"] = tables.duration(tables.spread([ours["first_call"]]))
    if results:
        cells["results"] = f"{tables.number(ours['result'])}; {tables.number(fastest['result'])}"
    if memory:
        cells["peak memory, GiB"] = of_both("peak", 2**30)
    return cells


def show(comparisons):
    print(tables.markdown([row(x, each=True) for x in comparisons]), end="\n\n", flush=True)
