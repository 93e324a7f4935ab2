import csv
import json
import pathlib

import numpy as np
import pytest

import evojax_lab as el
from evojax_lab.io.csv_file import write_csv

FIXTURES = pathlib.Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize(
    "keys",
    [
        "version",
        "trees",
        "info",
        "trees params",
        "trees stats",
        "trees history",
        "info policy",
        "info policy network",
        "info policy head low",
    ],
)
def test_a_missing_key_is_named(keys, tmp_path):
    with np.load(FIXTURES / "solution-v1.npz") as file:
        arrays = dict(file)
    node = manifest = json.loads(arrays["manifest"].tobytes())
    *parents, last = keys.split()
    for key in parents:
        node = node[key]
    del node[last]
    arrays["manifest"] = np.frombuffer(json.dumps(manifest).encode(), np.uint8)
    np.savez(tmp_path / "cut.npz", **arrays)
    with pytest.raises(ValueError, match=rf"cut\.npz is damaged.*'{last}'.*Restore"):
        (el.load_history if last == "history" else el.load)(tmp_path / "cut.npz")


def test_names_in_a_csv_stay_text_and_numbers_stay_numbers(tmp_path):
    formulas, plain = ["=1+1", "+a", "-a", "@a", "\ta", "\ra", " =a"], ["best", 'a,"b"\n', "a=b"]
    write_csv({name: np.array([-1.5]) for name in plain + formulas}, tmp_path / "h.csv")
    with (tmp_path / "h.csv").open(newline="") as file:
        names, row = csv.reader(file)
    assert names == ["generation", *plain, *(f"'{x}" for x in formulas)]
    assert row == ["1"] + ["-1.5"] * 10
