"""The recipe `hopper`: `python benchmarks/hopper_ours.py SEED CAP FILE`. `hopper.py` times it."""

import sys

import numpy as np
from hopper_ars import unnormalized

import evojax_lab as el
from evojax_lab.policy import normalizer


def search(seed, cap):
    def is_at_cap(so_far):
        return so_far.history["steps"][-1] >= cap

    recipe = el.experiments.get("hopper")
    options = recipe.options | {"max_evaluations": cap}  # The cap on steps comes first.
    result = el.evolve(recipe.strategy, recipe.problem, seed=seed, callback=is_at_cap, **options)

    layer = result.solution.params["params"]["Dense_0"]
    mean, scale = normalizer.affine(result.solution.stats["observations"])
    kernel, bias = unnormalized(layer["kernel"], mean, 1 / scale, layer["bias"])
    return {
        "kernel": kernel,
        "bias": bias,
        "steps": result.history["steps"][-1],
        "episodes": result.evaluations,
        "check_episodes": result.calls - result.evaluations,
        "is_capped": result.stop_reason != "target",
    }


if __name__ == "__main__":
    seed, cap, path = sys.argv[1:]
    np.savez(path, **search(int(seed), int(cap)))
