"""The memory of tuning a language model on an H100, for `gpu_compile.py`. No weights are read."""

import math

import jax
import numpy as np

import evojax_lab as el
from evojax_lab.accel import mapping, placement
from evojax_lab.core import devices
from evojax_lab.core.genome import Layout
from evojax_lab.networks.language import generation
from evojax_lab.networks.language.architecture import Architecture

SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
MODELS = {
    "smollm2": ("SmolLM2-135M", "llama", (49152, 576, 1536, 30, 9, 3)),
    "qwen2": ("Qwen2.5-1.5B", "qwen2", (151936, 1536, 8960, 28, 12, 2)),
}
MEMBERS, PROMPTS, SHARED, OWN, NEW = 32, 4, 24, 40, 64
HELD = 2.5  # copies of the weights beside a program: the mean, the incumbent, the start in 16 bits


def programs(kind, sizes, device):
    """Return the layout, and a generation's two programs with their arguments."""
    config = dict(zip(SIZES, sizes, strict=True), model_type=kind, tie_word_embeddings=True)
    a = Architecture.of(config, {"eos_token_id": 2}, "bfloat16")
    stack = f"{a.layers}/0-{a.num_layers - 1}"
    shapes = {f"{stack}/{name}": (a.num_layers, *x) for name, x in a.layer_shapes().items()}
    shapes |= a.outer_shapes()
    layout = Layout.of({path: jax.ShapeDtypeStruct(x, np.float32) for path, x in shapes.items()})
    strategy = el.LowRankES(pop_size=MEMBERS)

    def asked(x0):
        space = el.Space(x0, shapes=layout.shapes, starts_trained=True)
        rows, state = strategy.ask(strategy.init(jax.random.key(0), space))
        center = strategy.low_rank_center(state)
        return state, el.Members(rows=rows, center=center, _box=None, _layout=layout)

    state, members = jax.eval_shape(asked, jax.ShapeDtypeStruct((layout.dim,), np.float32))
    options = {"keys": None, "temperature": 0.0, "max_new_tokens": NEW}
    batch = generation.Batch.of([[0] * (SHARED + OWN)] * PROMPTS, SHARED, OWN, **options)
    mesh = placement.make_mesh([device])
    call = mapping.MappedCall(
        fn=generation.replies, mesh=mesh, members=members, args=({}, a, batch)
    )
    told = strategy, state, members.rows, np.zeros(MEMBERS, np.float32)
    return layout, [(mapping.mapped, (call,)), (el.LowRankES.tell_as_asked, told)]


def report(names, compiled, device):
    """Print a table, and return 1 if a model does not fit, or its members would be built."""
    print(
        "\n| compiled, not timed | weights, GiB | replies | update | all |"
        + "\n"
        + "| --- " * 5
        + "|"
    )
    missed = []
    for title, kind, sizes in map(MODELS.get, names):
        layout, both = programs(kind, sizes, device)
        memories = [compiled(*program).memory_analysis() for program in both]
        added = [x.temp_size_in_bytes + x.output_size_in_bytes for x in memories]
        weights = 4 * layout.dim
        total = math.ceil(HELD * weights) + max(added)
        print(
            "|", " | ".join([title, *(f"{x / 2**30:.2f}" for x in (weights, *added, total))]), "|"
        )
        if total > devices.device_memory() or added[0] > MEMBERS / 4 * weights:
            missed.append(f"MISSED {title}: it takes {total / weights:.1f} times its weights")
    print("\n".join(missed) or "Each fits, and builds no member.")
    return int(bool(missed))
