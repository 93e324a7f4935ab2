"""Says in words how the episodes of a rollout are laid out, for `explain`."""

from jax import Device
from jax.extend import core

from evojax_lab.accel.episodes import lanes, layouts, rounds
from evojax_lab.accel.episodes.grid import Episodes


def describe(eqn: core.JaxprEqn, device: Device) -> str:
    """Say which layout a rollout's episodes get on a device, why, and what would be faster.

    Given only a platform's name, such as `"gpu"`, it says what an exported program does.
    """
    episodes = Episodes(**eqn.params)
    subject = "1 episode runs" if episodes.total == 1 else f"{episodes.total:,} episodes run"
    platform = getattr(device, "platform", device)
    if platform == "cpu":
        return f"{subject} {_on_a_cpu(episodes)}"
    if platform != "gpu" or isinstance(device, str):
        return f"{subject} {_in_rounds(episodes)}"

    from evojax_lab.accel.episodes.gpu import kernel, proof, unroll

    try:
        code = proof.plan(episodes, [device])
    except unroll.Declined as reason:
        is_said = str(reason) == lanes.obstacle(episodes.step.jaxpr)
        why = "the step does not suit lanes" if is_said else reason
        return f"{subject} {_in_rounds(episodes)} The fused GPU kernel is not used, as {why}."
    return (
        f"{subject} in one fused kernel, each in a GPU thread with about {kernel.registers(code)} "
        "registers, provided that the kernel matches XLA on the run's first members."
    )


def _on_a_cpu(episodes: Episodes) -> str:
    layout = layouts.choose(episodes)
    width = layout.groups * layout.group_size
    if layout.kind is layouts.Kind.LANES:
        return f"in lanes, {width} at a time in one kernel, which suits so small a step."
    text = f"in tiles of {width:,}"
    if layout.group_size > 1:
        text += f", where {layout.group_size} share each copy of a member's weights,"
    if layout.kind is layouts.Kind.UNITS:
        return f"{text} with the network's units in the lanes, which suits a step of this size."
    advice = "A small step without that would run in lanes, often several times as fast."
    return f"{text} under vmap, as {lanes.obstacle(episodes.step.jaxpr)}. {advice}"


def _in_rounds(episodes: Episodes) -> str:
    width = rounds.tile_width(episodes)
    tile = "together" if width >= episodes.total else f"in tiles of {width:,}"
    obstacle = lanes.obstacle(episodes.step.jaxpr)
    layout = "in lanes" if obstacle is None else f"under vmap, as {obstacle}"
    steps = rounds.length(episodes.step.jaxpr)
    return f"{tile} {layout}. The host tests them every {steps} steps."
