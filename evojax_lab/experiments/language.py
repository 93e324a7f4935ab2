"""Language: a small next-word model from scratch, and a pretrained one tuned on a reward."""

import itertools
from typing import Any

import numpy as np
import optax

import evojax_lab as el
from evojax_lab.experiments import datasets
from evojax_lab.experiments.recipe import Recipe

Pair = tuple[int, int]

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DIRECTIONS = " up", " down"
_FOODS = {"cat": "fish", "dog": "meat", "cow": "hay", "hen": "corn", "bee": "nectar", "ape": "figs"}
_PLACES = "barn", "gate", "tree", "pond"


def next_word() -> Recipe:
    """Predict the next word of made-up sentences, with a CausalTransformer."""
    texts = [x.split() for x in sentences()]
    words = ["<start>", "<end>", *sorted({word for text in texts for word in text})]
    tokens = [[words.index(word) for word in text] for text in texts]
    held_out, kept = _split(tokens, len(tokens) // 5)
    network = el.CausalTransformer(vocab_size=len(words), out_features=len(words))
    options: dict[str, Any] = {"loss": "cross_entropy", "start_token": 0, "end_token": 1}
    problem = el.SupervisedProblem(network, kept, batch_size=16, **options)
    test = el.SupervisedProblem(network, held_out, **options)
    generations = 1000
    rate = optax.cosine_decay_schedule(0.02, generations, alpha=0.05)
    return Recipe(
        el.OpenES(sigma=0.02, optimizer=optax.adam(rate)),
        problem,
        {"generations": generations, "validate_every": 100},
        reference=("a bigram table", _bigram_loss(kept, held_out, len(words))),
        measure=("held-out loss", lambda result: el.evaluate(test, result, repeats=1)[0]),
    )


def sentences() -> list[str]:
    """Return all of a small grammar, in which the verb and the food follow from the subject."""
    subjects = itertools.product(["", "old", "small"], _FOODS, ["", "s"])
    places = itertools.product(["near", "behind"], _PLACES, ["", "s"])
    phrases = ["", *(f"{where} the {place}{plural}" for where, place, plural in places)]
    return [
        f"the {adjective} {animal}{plural} {phrase} {verb}{'' if plural else 's'} {_FOODS[animal]}"
        for (adjective, animal, plural), phrase, verb in itertools.product(
            subjects, phrases, ["eat", "want", "find"]
        )
    ]


def up_or_down(model: el.LanguageModel | None = None) -> Recipe:
    """Tune the last layers of SmolLM2 to tell which of two numbers is the larger."""
    model = model or el.LanguageModel.load(SMOL, trainable=_is_in_last_layers)
    kept, held_out = number_pairs()

    def problem(pairs: list[Pair], temperature: float) -> el.TextProblem:
        prompts, answers = questions(pairs)
        options: dict[str, Any] = {"choices": DIRECTIONS, "temperature": temperature, "chat": False}
        return el.TextProblem(model, prompts, _is_right, targets=answers, **options)

    test = problem(held_out, temperature=0)
    return Recipe(
        el.LowRankES(pop_size=32, sigma=0.02),
        problem(kept, temperature=1),
        {"generations": 15},
        reference=("either constant answer", 0.5),
        measure=("held-out accuracy", lambda result: el.evaluate(test, result, repeats=1)[0]),
    )


def number_pairs() -> tuple[list[Pair], list[Pair]]:
    """Return generated pairs of two-digit numbers: 64 to tune on, and 256 that are held out.

    Half of each set go up. No two numbers are paired twice, in either order.
    """
    rising = list(itertools.combinations(range(10, 100), 2))
    rows = np.random.default_rng(0).permutation(len(rising))[: 64 + 256]
    pairs = [rising[row] for row in rows]
    pairs[1::2] = [(larger, smaller) for smaller, larger in pairs[1::2]]
    return pairs[:64], pairs[64:]


def questions(pairs: list[Pair]) -> tuple[list[str], list[str]]:
    """Return each pair's prompt, which shows the form of an answer, and the right answer."""
    up, down = DIRECTIONS
    prompts = [f"From 8 to 3: down\nFrom 2 to 7: up\nFrom {a} to {b}:" for a, b in pairs]
    return prompts, [up if a < b else down for a, b in pairs]


def _is_right(prompt: str, reply: str, target: str) -> bool:
    return reply == target


def _is_in_last_layers(path: str) -> bool:
    """All members share the work of the 26 frozen layers, so a run is several times as fast."""
    return path.startswith(tuple(f"model/layers/{i}/" for i in range(26, 30)))


def _split(items: list[Any], count: int) -> list[list[Any]]:
    return [[items[i] for i in rows] for rows in datasets.split_rows(len(items), count)]


def _bigram_loss(kept: list[list[int]], held_out: list[list[int]], size: int) -> float:
    """Return the held-out loss of a table of counts, under the smoothing that suits it best."""
    known, fresh = (
        tuple(np.transpose([pair for x in texts for pair in itertools.pairwise([0, *x, 1])]))
        for texts in (kept, held_out)
    )
    counts = np.zeros((size, size))
    np.add.at(counts, known, 1)
    tables = ((counts + k) / (counts + k).sum(1, keepdims=True) for k in np.logspace(-6, 0, 7))
    return min(float(-np.log(table[fresh]).mean()) for table in tables)
