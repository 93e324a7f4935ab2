"""The rules by which benchmarks become tables. `make lint` checks that the pages are current."""

import json
import math

import comparisons
import pytest
import scoreboard
import tables


def compared(seconds, results, better):
    """Return a comparison of one turn, ours first."""
    turns = {
        library: [{"seconds": time, "result": result}]
        for library, time, result in zip(["ours", "peer"], seconds, results, strict=True)
    }
    return comparisons.comparison("work", turns, better)


@pytest.mark.parametrize(
    ("seconds", "results", "better", "expected"),
    [
        ((1, 2.5), (100, 98), "lower", "2.5"),
        ((1, 2.5), (1, 100), "lower", "2.5"),
        ((1, 2.5), (1e-9, 1e-14), "lower", "2.5"),
        ((1, 2.5), (130, 0.5), "lower", "no ratio: we end at 130, and it at 0.500"),
        ((1, 2.5), (-102, -100), "higher", "2.5"),
        ((1, 2.5), (-120, -100), "higher", "no ratio: we end at -120, and it at -100"),
        ((1, 2.5), (math.nan, 1), "lower", "no ratio: we end at nan, and it at 1"),
        ((1, 2.5), (130, 0.5), None, "2.5"),
        ((2, 1), (130, 0.5), "lower", "**slower: 0.50**"),
    ],
)
def test_a_lead_counts_only_at_an_equal_result(seconds, results, better, expected):
    assert comparisons.row(compared(seconds, results, better))["times as fast"] == expected


def test_ratios_are_taken_turn_by_turn_and_beside_the_fastest_peer():
    times = {"ours": [1.5, 2, 4], "slow": [12, 12, 12], "fast": [3, 7, 8], "ours, bare": [1, 1, 1]}
    turns = {library: [{"seconds": x} for x in own] for library, own in times.items()}
    assert comparisons.row(comparisons.comparison("work", turns)) == {
        "work": "work",
        "our time": "2.0 s (1.5 to 4.0)",
        "beside": "fast",
        "times as fast": "2.0 (2.0 to 3.5)",
    }


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        (414263.2, "414,263"),
        (0.09996, "0.100"),
        (-76.64, "-76.6"),
        (3.84e-10, "3.8e-10"),
        (0.0, "0"),
        (tables.spread([500, 500]), "500"),
        (tables.count([True, False, True]), "2 of 3"),
    ],
)
def test_cells_read_plainly(cell, expected):
    assert tables.text(cell) == expected


@pytest.fixture
def write_part(tmp_path, monkeypatch):
    monkeypatch.setattr(scoreboard, "FIGURES", tmp_path)
    (tmp_path / "speed").mkdir()

    def write(name, found, machine="one"):
        figures = {"commit": "abc", "machine": [machine, "versions"], "comparisons": found}
        (tmp_path / "speed" / f"{name}.json").write_text(json.dumps(figures))

    return write


def test_the_summary_counts_losses_and_leaves_out_unfair_leads(write_part, monkeypatch, capsys):
    monkeypatch.setattr(scoreboard, "HEADLINES", {"All": ["part"]})
    lead = compared((1, 4), (1, 1), "lower")
    loss = compared((2, 1), (1, 1), "lower")
    unfair = compared((1, 100), (9, 1), "lower")
    write_part("part", [lead, loss, unfair])
    scoreboard.summary()
    assert "| All | peer | 2.2 (0.50 to 4.0) | 1 of 2 |" in capsys.readouterr().out


def test_figures_of_two_machines_are_refused(write_part):
    write_part("first", [])
    write_part("second", [], machine="another")
    with pytest.raises(ValueError, match="different machines"):
        scoreboard.origin("speed")
