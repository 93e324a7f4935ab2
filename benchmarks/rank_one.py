"""Where CMA-MAE's lead over pyribs comes from. See `reproduce.py`.

pyribs 0.12.2 adds `c_1^2 p_c p_c^T` to the covariance, where Hansen's equation 47 has `c_1`. In 100
dimensions that all but removes the rank-one update. Here ours is given the same factor.
"""

import dataclasses
from unittest import mock

import numpy as np
from diversity import sphere_row
from seeds import runs

import evojax_lab as el
from evojax_lab.strategies import cma_es


class SquaredCMAES(el.CMAES):
    def _learn(self, *args, **kwargs):
        outer_products = cma_es._outer_products

        def with_squared_rate(change):
            return outer_products(change._replace(c_1=change.c_1**2))

        with mock.patch.object(cma_es, "_outer_products", with_squared_rate):
            return super()._learn(*args, **kwargs)


class SquaredCMAMAE(el.CMAMAE):
    def _emitter(self, members):
        return recast(super()._emitter(members), SquaredCMAES)


def recast(strategy, kind):
    return kind(**{x.name: getattr(strategy, x.name) for x in dataclasses.fields(strategy)})


def power_in_pyribs(c_1=0.5):
    """Return the power of `c_1` in the installed pyribs's update, with all other terms zero."""
    from ribs.emitters.opt import CMAEvolutionStrategy

    zero, one = np.zeros((1, 1)), np.ones(1)
    term = CMAEvolutionStrategy._calc_cov_update(zero, 0.0, 0.0, c_1, one, 1.0, zero, one)
    return np.log(term.item()) / np.log(c_1)


def compare(first):
    """The installed pyribs must square the rate, and that must account for our lead."""
    name = "sphere-cma-mae"
    recipe = el.experiments.get(name)
    seeds = range(first, first + 3)
    plain = sphere_row(name, runs(recipe, seeds))
    squared = sphere_row(name, runs(recipe, seeds, recast(recipe.strategy, SquaredCMAMAE)))
    squared["Recipe"] += ", with pyribs's factor"

    lead = plain["QD score"]["value"] - recipe.reference[1]
    loss = plain["QD score"]["value"] - squared["QD score"]["value"]
    return [plain, squared], np.isclose(power_in_pyribs(), 2) and 0.8 < loss / lead < 1.2
