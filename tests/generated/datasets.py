"""Draws problems that learn from data. Each function takes `(rng, setting)`."""

import math

from tests.generated import networks
from tests.generated.problem import Problem
from tests.generated.source import call, pick

# For each loss: the number of outputs, and the source of the targets of `{n}` examples.
LOSSES = {
    "mse": (2, "data.normal(size=({n}, 2))"),
    "binary_cross_entropy": (1, "data.integers(2, size={n})"),
    "cross_entropy": (4, "np.arange({n}) % 4"),
}
INPUTS = {(2,): 2, (4,): 2, (13,): 2, (30,): 1, (8, 8): 1, (12, 12, 3): 1}
SEQUENCE_LENGTH = 6

TINY_MODEL = """\
import pathlib
import tempfile

from tests import tiny_models

with tempfile.TemporaryDirectory() as folder:
    tiny_models.write(pathlib.Path(folder), "{kind}")
    model = el.LanguageModel.load(folder)


def reward(prompt, reply):
    return sum(map(ord, reply)) / 100"""


def examples(rng, setting):
    count = rng.choice([16, 50, 101])
    inputs = pick(rng, INPUTS)
    loss = rng.choice(list(LOSSES))
    outputs, targets = LOSSES[loss]
    network = networks.draw(rng, inputs, outputs)
    steps = 1
    if network.is_recurrent:
        steps = SEQUENCE_LENGTH
        inputs = (steps, math.prod(inputs))
    x = f"data.normal(size={(count, *inputs)})"
    return _supervised(rng, network, [x, targets.format(n=count)], loss, count * steps)


def curve(rng, setting):
    degree = rng.randint(1, 5)
    network = networks.Network(expression=call("el.Polynomial", degree), weights=degree + 1)
    x = "np.linspace(-1, 1, 40)"
    return _supervised(rng, network, [x, f"np.sin(3 * {x})"], "mse", 40)


def tokens(rng, setting):
    sequences = f"data.integers(7, size=(20, {SEQUENCE_LENGTH}))"
    name, arrays = rng.choice(
        [("el.Transformer", [sequences, sequences]), ("el.CausalTransformer", [sequences])]
    )
    network = networks.transformer(rng, name)
    return _supervised(rng, network, arrays, "cross_entropy", 20 * SEQUENCE_LENGTH)


def text(rng, setting):
    prompts = ["what is 3 + 4?", "say a word."]
    kind = rng.choice(["llama", "qwen2", "qwen3", "gpt2"])
    options = rng.choice([{"max_new_tokens": 3}, {"choices": ["7", "no", "yes"], "temperature": 1}])
    return Problem(
        expression=call("el.TextProblem", "model", prompts, "reward", **options),
        definitions=(TINY_MODEL.format(kind=kind),),
        weights=10_000,
        work=10_000_000,
        is_compiled=False,
        has_actions=True,
    )


def _supervised(rng, network, arrays, loss, passes):
    """`passes` is how often a score runs the network: once for each example and step."""
    batch_size = rng.choice([None, None, 8, 13])
    expression = call(
        "el.SupervisedProblem", network.expression, *arrays, loss=f'"{loss}"', batch_size=batch_size
    )
    return Problem(
        expression=expression,
        definitions=(*network.definitions, "data = np.random.default_rng(0)"),
        weights=network.weights,
        work=passes * network.weights * network.uses_of_a_weight,
        is_neat=network.is_neat,
        has_mixed_activations=network.has_mixed_activations,
    )
