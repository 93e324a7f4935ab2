"""Language models: beside transformers, their speed and memory, and the recipes on other seeds."""

import pathlib
import pydoc_data.topics
import re
import subprocess
import sys
import tempfile
import time
import warnings
import zlib

import jax
import numpy as np
from seeds import runs, spread

import evojax_lab as el
from evojax_lab.experiments.language import SMOL

PROMPT = "Explain in some detail why the sky is blue."  # 40 tokens in a chat: nothing is padded
UNRELATED = pydoc_data.topics.topics["naming"][:2000]  # from Python's manual
MEMBERS = NEW_TOKENS = 32


def in_transformers(source):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokens = tokenizer(PROMPT)["input_ids"]
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": PROMPT}]
        tokens = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]

    def replies(count):
        x = torch.tensor([tokens] * count)
        options = {"max_new_tokens": NEW_TOKENS, "attention_mask": torch.ones_like(x)}
        x = model.generate(x, do_sample=False, **options)
        return tokenizer.batch_decode(x[:, len(tokens) :], skip_special_tokens=True)

    return tokens, model(torch.tensor([tokens])).logits[0].detach().numpy(), replies


def beside_transformers(first):
    """Also with weights that have moved, in a folder that we wrote."""
    is_met, rng = True, np.random.default_rng(first)
    for name in SMOL, "openai-community/gpt2":
        model = el.LanguageModel.load(name)
        moved = model.with_params({x: y * rng.uniform(0.98, 1.02) for x, y in model.params.items()})
        with tempfile.TemporaryDirectory() as folder:
            moved.save(folder)
            for own, source, title in (model, name, name), (moved, folder, "  changed and saved"):
                tokens, logits, replies = in_transformers(source)
                gap = np.abs(own.logits(tokens) - logits).max()
                is_same = own.encode(PROMPT) == tokens and [own.generate(PROMPT)] == replies(1)
                print(f"  {title}: logits within {gap:.1e}; the same tokens and text: {is_same}")
                is_met &= gap < 1e-3 and is_same
    return is_met


def one_prompt(max_new_tokens):
    def reward(prompt, reply):  # It differs between members, and so moves the weights.
        return zlib.crc32(reply.encode())

    model, options = (
        el.LanguageModel.load(SMOL),
        {"max_new_tokens": max_new_tokens, "batch_size": 1},
    )
    return el.TextProblem(model, [PROMPT] * 2, reward, **options)


def generation(library):
    """Write 32 tokens after one prompt, 32 times; the check is how many."""
    if library == "pytorch":
        replies = in_transformers(SMOL)[2]
        return lambda: len(replies(MEMBERS))
    problem = one_prompt(NEW_TOKENS)
    if library == "inference":
        model = problem.model.with_params(problem.model.params)  # in float32 already, as ours are
        return lambda: len(model.generate([PROMPT] * MEMBERS, max_new_tokens=NEW_TOKENS))
    strategy, evaluator, key = (
        el.LowRankES(pop_size=MEMBERS),
        el.Evaluator(problem),
        jax.random.key(0),
    )
    first = jax.jit(strategy.init)(key, evaluator.space)

    def work():
        rows, state = strategy.ask(first)
        scores = evaluator(key, rows, asked=(strategy, state))
        jax.block_until_ready(strategy.tell_as_asked(state, rows, scores))
        return len(rows)

    return work


def peak_of_a_run(pop_size):
    el.use_all_cores()
    el.evolve(el.LowRankES(pop_size=pop_size), one_prompt(NEW_TOKENS), generations=2, repeats=2)
    # The peak that `resource` gives begins at the parent's.
    return (
        int(re.search(r"VmHWM:\s*(\d+)", pathlib.Path("/proc/self/status").read_text())[1]) / 2**20
    )


def memory(first):
    peaks = []
    for pop_size in 32, 128:
        peaks.append(float(subprocess.check_output([sys.executable, __file__, str(pop_size)])))
        print(f"  {pop_size} members, validation included: {peaks[-1]:.2f} GiB")
    return max(peaks) < min(6, 1.2 * min(peaks))


class Shuffled(el.StrategyWrapper):
    """Gives each member the reward of another."""

    def tell(self, state, population, scores):
        order = jax.random.permutation(state.key, len(population))
        return self.inner.tell_as_asked(state, population, el.Scores(scores.fitness[order]))


def short_sums(first):
    recipe, found = el.experiments.get("short-sums"), {}
    model, measure = recipe.problem.model, recipe.measure[1]
    untuned = measure(model.params)
    print(
        f"  untuned: held-out reward {untuned:.3f}; loss on other text {model.loss(UNRELATED):.3f}"
    )
    warnings.filterwarnings("ignore", "All .* members")
    for name, strategy in ("tuned", recipe.strategy), ("shuffled", Shuffled(recipe.strategy)):
        for seed in range(first, first + 3):
            began = time.perf_counter()
            (result,) = runs(recipe, [seed], strategy)
            seconds, tuned = time.perf_counter() - began, result.solution.model
            found.setdefault(name, []).append(reward := measure(result))
            print(
                f"  {name}, seed {seed}: held-out reward {reward:.3f}; loss on other text "
                f"{tuned.loss(UNRELATED):.3f}; {seconds:.0f} s"
            )
    return min(found["tuned"]) > max(2 * untuned, *found["shuffled"])


def next_word(first):
    recipe, began = el.experiments.get("next-word"), time.perf_counter()
    losses = list(map(recipe.measure[1], runs(recipe, range(first, first + 3))))
    print(f"  held-out loss: {spread(losses)}; {(time.perf_counter() - began) / 3:.0f} s a run")
    print("  {}: {:.4g}".format(*recipe.reference))
    return max(losses) < recipe.reference[1]


WORKLOADS = {"language": (generation, 1)}
CHECKS = {
    "next-word": next_word,
    "transformers": beside_transformers,
    "language-memory": memory,
    "short-sums": short_sums,
}

if __name__ == "__main__":
    print(peak_of_a_run(int(sys.argv[1])))
