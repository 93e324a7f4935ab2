"""Each kind of problem under every fault. `benchmarks/faults.py` does so with every strategy."""

import pytest

import evojax_lab as el
from benchmarks import faults


@pytest.mark.parametrize("build", faults.PROBLEMS)
def test_survives_every_fault(build):
    assert faults.survives(el.SimpleES(pop_size=faults.POP), build)


def test_pairs_that_cannot_work_are_refused():
    assert not faults.survives(el.MAPElites(pop_size=faults.POP), faults.supervised)
    assert not faults.survives(el.NEAT(pop_size=faults.POP), faults.host)
