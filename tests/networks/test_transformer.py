import jax
import numpy as np
import pytest
from scipy.special import softmax

import evojax_lab as el
from tests.helpers import dense, random_params

WIDTH, HEADS, TOKENS, PAD = 6, 2, 7, 0
NETWORK = el.Transformer(WIDTH, HEADS, 2, (5,), pad_token=PAD, vocab_size=9, out_features=TOKENS)
SOURCE, TARGET = np.array([8, 3, 1, PAD, PAD]), np.array([2, 6, PAD, 4])
PARAMS = random_params(NETWORK.init, SOURCE, TARGET)
logits = jax.jit(NETWORK.apply)


def embed(table, tokens):
    positions = [
        [f(t / 10_000 ** (i / WIDTH)) for i in range(0, WIDTH, 2) for f in (np.sin, np.cos)]
        for t in range(len(tokens))
    ]
    return table["embedding"][tokens] * np.sqrt(WIDTH) + positions


def attend(p, x, context, is_visible):
    total = p["out"]["bias"]
    for head in range(HEADS):
        q, k, v = (
            rows @ p[name]["kernel"][:, head] + p[name]["bias"][head]
            for name, rows in (("query", x), ("key", context), ("value", context))
        )
        scores = np.where(is_visible, q @ k.T / np.sqrt(WIDTH / HEADS), -np.inf)
        total = total + softmax(scores, axis=1) @ v @ p["out"]["kernel"][head]
    return total


def normed(p, x):
    standard = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-6)
    return standard * p["scale"] + p["bias"]


def feed_forward(p, x):
    return dense(p["Dense_1"], np.maximum(dense(p["Dense_0"], x), 0))


def test_equals_its_equations():
    p, attention = PARAMS["params"], "MultiHeadDotProductAttention_"
    x = embed(p["source_embedding"], SOURCE)
    for q in p["encoder_0"], p["encoder_1"]:
        x = normed(q["LayerNorm_0"], x + attend(q[attention + "0"], x, x, SOURCE != PAD))
        x = normed(q["LayerNorm_1"], x + feed_forward(q, x))
    shifted = np.r_[TOKENS, TARGET[:-1]]
    y, is_visible = embed(p["target_embedding"], shifted), np.tril([shifted != PAD] * 4)
    for q in p["decoder_0"], p["decoder_1"]:
        y = normed(q["LayerNorm_0"], y + attend(q[attention + "0"], y, y, is_visible))
        y = normed(q["LayerNorm_1"], y + attend(q[attention + "1"], y, x, SOURCE != PAD))
        y = normed(q["LayerNorm_2"], y + feed_forward(q, y))
    np.testing.assert_allclose(logits(PARAMS, SOURCE, TARGET), dense(p["readout"], y), atol=1e-4)


@pytest.mark.parametrize("t", range(3))
def test_a_token_changes_the_outputs_after_it_and_no_others(t):
    changed = np.where(np.arange(4) == t, 5, TARGET)
    gaps = np.abs(logits(PARAMS, SOURCE, changed) - logits(PARAMS, SOURCE, TARGET)).max(axis=1)
    assert (gaps[: t + 1] == 0).all() and (gaps[t + 1 :] > 1e-5).all()


def test_padding_changes_nothing():
    np.testing.assert_allclose(
        logits(PARAMS, SOURCE[:3], TARGET), logits(PARAMS, SOURCE, TARGET), atol=1e-5
    )
    assert np.isfinite(logits(PARAMS, 0 * SOURCE, 0 * TARGET)).all()


def test_generate_takes_the_likeliest_token_after_its_own():
    generate = jax.jit(lambda params: NETWORK.apply(params, SOURCE, 4, method="generate"))
    rng, seen = np.random.default_rng(0), []

    def draw(path, x):  # Large biases would drown the input, and every token would be the same.
        noise = 0.2 * rng.standard_normal(x.shape, x.dtype)
        return {"scale": 1 + noise, "bias": 0 * noise}.get(path[-1].key, noise)

    for _ in range(30):
        params = jax.tree.map_with_path(draw, PARAMS)
        seen.append(np.asarray(generate(params)))
        np.testing.assert_array_equal(logits(params, SOURCE, seen[-1]).argmax(axis=1), seen[-1])
    assert any(PAD in x[:-1] for x in seen) and any(len(set(x)) > 1 for x in seen)
    assert (generate(jax.tree.map(lambda x: x * np.nan, PARAMS)) == -1).all()
