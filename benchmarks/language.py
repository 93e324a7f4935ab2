"""Language models: beside transformers, their speed and memory, and the recipes on other seeds."""

import json
import os
import pathlib
import pydoc_data.topics
import re
import subprocess
import sys
import tempfile
import zlib

import jax
import numpy as np
import tables
from seeds import runs

import evojax_lab as el
from evojax_lab.experiments import language
from evojax_lab.experiments.language import SMOL
from evojax_lab.networks.language import folder
from evojax_lab.networks.language.architecture import Architecture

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


def agreement(title, model, source):
    """Return the row that compares our model with what transformers loads from `source`."""
    tokens, logits, replies = in_transformers(source)
    is_same = model.encode(PROMPT) == tokens and [model.generate(PROMPT)] == replies(1)
    return {
        "Model": title,
        "Largest gap in logits": float(np.abs(model.logits(tokens) - logits).max()),
        "Tokens and text": "The same" if is_same else "Different",
    }


def beside_transformers(first):
    """Also with weights that have moved, in a folder that we wrote."""
    rng = np.random.default_rng(first)
    rows = []
    for name in SMOL, "openai-community/gpt2":
        model = el.LanguageModel.load(name)
        rows.append(agreement(f"`{name}`", model, name))
        moved = model.with_params({x: y * rng.uniform(0.98, 1.02) for x, y in model.params.items()})
        with tempfile.TemporaryDirectory() as saved:
            moved.save(saved)
            rows.append(agreement(f"`{name}`, changed and saved", moved, saved))
    is_close = all(row["Largest gap in logits"] < 1e-3 for row in rows)
    return rows, is_close and all(row["Tokens and text"] == "The same" for row in rows)


def one_prompt(max_new_tokens, source=SMOL):
    def reward(prompt, reply):  # It differs between members, and so moves the weights.
        return zlib.crc32(reply.encode())

    model = el.LanguageModel.load(source)
    options = {"max_new_tokens": max_new_tokens, "batch_size": 1}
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
    strategy = el.LowRankES(pop_size=MEMBERS)
    evaluator = el.Evaluator(problem)
    key = jax.random.key(0)
    first = jax.jit(strategy.init)(key, evaluator.space)

    def work():
        rows, state = strategy.ask(first)
        scores = evaluator(key, rows, asked=(strategy, state))
        jax.block_until_ready(strategy.tell_as_asked(state, rows, scores))
        return len(rows)

    return work


def resident(field):
    """Return bytes of this process's memory. The peak from `resource` begins at its parent's."""
    status = pathlib.Path("/proc/self/status").read_text()
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", status)[1])


def memory_of_a_run(source, pop_size):
    """Return the bytes of Python with JAX started, of the run's peak, and of the float32 weights.

    The second generation holds the most: the winner so far, the old mean and the new one.
    """
    el.use_all_cores()
    jax.numpy.zeros(1).block_until_ready()
    before = resident("VmRSS")
    strategy = el.LowRankES(pop_size=pop_size)
    options = {"generations": 2, "validate_every": 2, "repeats": 2, "show_progress": False}
    result = el.evolve(strategy, one_prompt(NEW_TOKENS, source), **options)
    return before, resident("VmHWM"), result.state.mean.nbytes


def write_shrunk(path):
    """Write SmolLM2 with random weights, and only 1% as many. It needs the same code."""
    import safetensors.numpy

    texts = folder.read_texts(folder.find(SMOL, None, folder.TEXTS))
    config = json.loads(texts["config.json"]) | {"hidden_size": 18, "intermediate_size": 48}
    config["head_dim"] = 2
    for name, text in (texts | {"config.json": json.dumps(config)}).items():
        pathlib.Path(path, name).write_text(text)
    rng = np.random.default_rng(0)
    shapes = Architecture.of(config, {}, "float32").shapes().items()
    weights = {name.replace("/", "."): rng.standard_normal(x, np.float32) for name, x in shapes}
    safetensors.numpy.save_file(weights, pathlib.Path(path, folder.WHOLE))


def memory(first):
    def in_new_process(source, pop_size):
        # Every process compiles, so that all have the compiler's memory.
        environment = os.environ | {"EVOJAX_LAB_CACHE": "off"}
        command = [sys.executable, __file__, source, str(pop_size)]
        return map(int, subprocess.check_output(command, env=environment).split())

    with tempfile.TemporaryDirectory() as path:
        write_shrunk(path)
        bare, fixed, few_weights = in_new_process(path, MEMBERS)
    rows = [
        {"Process": "Python and JAX alone", "Peak, GiB": bare / 2**30},
        {"Process": "A run on a tiny model", "Members": MEMBERS, "Peak, GiB": fixed / 2**30},
    ]
    multiples = []
    for pop_size in MEMBERS, 4 * MEMBERS:
        _, peak, weights = in_new_process(SMOL, pop_size)
        multiples.append((peak - fixed) / (weights - few_weights))
        rows.append(
            {
                "Process": "A run on SmolLM2",
                "Members": pop_size,
                "Peak, GiB": peak / 2**30,
                "Above the tiny run": multiples[-1],
                "Above Python and JAX": (peak - bare) / weights,
            }
        )
    return rows, max(multiples) < min(4, 1.2 * min(multiples))


class Shuffled(el.StrategyWrapper):
    """Gives each member the reward of another."""

    def tell(self, state, population, scores):
        order = jax.random.permutation(state.key, len(population))
        return self.inner.tell_as_asked(state, population, el.Scores(scores.fitness[order]))


def at_best_threshold(tuning, held_out):
    """Return the held-out accuracy of `score > threshold`, at the best threshold for `tuning`.

    Both are pairs of scores and of whether each item goes up.
    """

    def accuracy(threshold, scores, is_up):
        return np.mean((scores > threshold) == is_up)

    ordered = np.sort(tuning[0])
    between = (ordered[1:] + ordered[:-1]) / 2
    return accuracy(max(between, key=lambda x: accuracy(x, *tuning)), *held_out)


def baselines(model):
    """Return the held-out accuracies that need no tuning, by their titles."""
    chances = []
    second_numbers = []
    for pairs in language.number_pairs():
        prompts, answers = language.questions(pairs)
        is_up = np.array(answers) == language.DIRECTIONS[0]
        chance_of_up = model.probabilities(prompts, language.DIRECTIONS, chat=False)[:, 0]
        chances.append((chance_of_up, is_up))
        second_numbers.append((np.array(pairs)[:, 1], is_up))
    return {
        "Untuned": np.mean((chance_of_up > 0.5) == is_up),
        "Untuned, calibrated on the tuning pairs": at_best_threshold(*chances),
        "Untuned, calibrated on the held-out pairs": at_best_threshold(chances[1], chances[1]),
        "No model: the best constant answer": max(is_up.mean(), 1 - is_up.mean()),
        "No model: a threshold on the second number": at_best_threshold(*second_numbers),
    }


def tuned_row(title, recipe, strategy, seeds):
    _, accuracy = recipe.measure
    of_winners = []
    of_last_means = []
    losses = []
    for seed in seeds:
        (result,) = runs(recipe, [seed], strategy)
        # Validation sees the true rewards, so the control's winner may be the untuned model.
        last_mean = el.Evaluator(recipe.problem).solution(strategy.recommend(result.state))
        of_winners.append(accuracy(result))
        of_last_means.append(accuracy(last_mean))
        losses.append(result.solution.model.loss(UNRELATED))
    return {
        "Model": title,
        "Accuracy": tables.spread(of_winners),
        "Loss on other text": tables.spread(losses),
        "Accuracy of the last mean": tables.spread(of_last_means),
        "Seeds": len(seeds),
    }


def up_or_down(first):
    """Every tuned model must beat every baseline, and every run on shuffled rewards."""
    recipe = el.experiments.get("up-or-down")
    model = recipe.problem.model
    seeds = range(first, first + 3)
    untuned = baselines(model)
    rows = [{"Model": title, "Accuracy": float(value)} for title, value in untuned.items()]
    rows[0]["Loss on other text"] = float(model.loss(UNRELATED))
    shuffled = tuned_row("Tuned on shuffled rewards", recipe, Shuffled(recipe.strategy), seeds)
    tuned = tuned_row("Tuned", recipe, recipe.strategy, seeds)

    accuracies = "Accuracy", "Accuracy of the last mean"
    worst_tuned = min(tuned[heading]["low"] for heading in accuracies)
    best_shuffled = max(shuffled[heading]["high"] for heading in accuracies)
    return [*rows, shuffled, tuned], worst_tuned > max(best_shuffled, *untuned.values())


def next_word(first):
    recipe = el.experiments.get("next-word")
    _, held_out_loss = recipe.measure
    _, bigram_loss = recipe.reference
    losses = [held_out_loss(run) for run in runs(recipe, range(first, first + 3))]
    row = {
        "Recipe": "`next-word`",
        "Seeds": len(losses),
        "Held-out loss": tables.spread(losses),
        "A bigram table's": bigram_loss,
    }
    return [row], max(losses) < bigram_loss


WORKLOADS = {"language": (generation, 1)}
CHECKS = {
    "next-word": next_word,
    "transformers": beside_transformers,
    "language-memory": memory,
    "up-or-down": up_or_down,
}

if __name__ == "__main__":
    print(*memory_of_a_run(sys.argv[1], int(sys.argv[2])))
