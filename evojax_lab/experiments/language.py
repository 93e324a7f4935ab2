"""Language: a small next-word model from scratch, and a pretrained one tuned on a reward."""

import itertools
import re
from typing import Any

import numpy as np
import optax

import evojax_lab as el
from evojax_lab.experiments import datasets
from evojax_lab.experiments.recipe import Recipe

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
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


def short_sums(model: el.LanguageModel | None = None) -> Recipe:
    """Tune SmolLM2, with 135 million weights, to answer sums rightly and briefly."""
    model = model or el.LanguageModel.load(SMOL)
    held_out, kept = _split(list(itertools.product(range(1, 13), repeat=2)), 32)

    def problem(pairs: list[Any], **options: Any) -> el.TextProblem:
        prompts, sums = zip(*((f"What is {a} + {b}?", str(a + b)) for a, b in pairs), strict=True)
        return el.TextProblem(model, prompts, share, targets=sums, max_new_tokens=12, **options)

    test = problem(held_out)
    return Recipe(
        el.LowRankES(pop_size=32),
        problem(kept, batch_size=2),
        {"generations": 12, "validate_every": 6, "repeats": 12},
        measure=("held-out reward", lambda result: el.evaluate(test, result, repeats=1)[0]),
    )


def share(prompt: str, reply: str, target: str) -> float:
    """Return how much of the reply is the right number, if that is its last; else 0."""
    return len(target) / len(reply) if re.findall(r"\d+", reply)[-1:] == [target] else 0.0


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
