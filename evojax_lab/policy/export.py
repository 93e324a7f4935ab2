"""A policy as an ONNX model, translated from the trace of the very function that scored it."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import onnx
from onnx import helper

from evojax_lab.accel.onnx_graph import Graph, Value, element_type
from evojax_lab.accel.replay import replay
from evojax_lab.core.genome import Params
from evojax_lab.policy.policy import Policy

_OPSET, _IR_VERSION = 18, 8  # of 2022, so that older runtimes read it


def as_onnx(policy: Policy, params: Params, stats: Any, example: Any) -> onnx.ModelProto:
    if type(policy) is not Policy:
        raise TypeError(
            "Only a policy that takes one input at a time can be exported, not one that reads "
            "whole sequences."
        )
    if example is None and policy.observe is not None:
        raise ValueError(
            "This policy has an observe function, whose input a solution does not know. Pass an "
            "observation: to_onnx(path, example=observation)."
        )
    observation = policy._example() if example is None else jax.eval_shape(lambda x: x, example)
    memory = jax.eval_shape(policy._memory)
    uniform = (
        jax.ShapeDtypeStruct(policy.head.shape, np.float32) if policy.head.is_sampled else None
    )

    def act(observation: Any, memory: Any, uniform: Any) -> Any:
        return policy._act(params, stats, memory, observation, uniform)[::-1]

    with jax.enable_x64(False):
        closed = jax.make_jaxpr(act)(observation, memory, uniform)
    paths = [path for path, _ in jax.tree.leaves_with_path(observation)]
    carries = [f"carry_{i}" for i in range(len(jax.tree.leaves(memory)))]
    names = [
        f"observation.{jax.tree_util.keystr(x, simple=True, separator='.')}" if x else "observation"
        for x in paths
    ]
    graph, inputs = Graph(names[0]), names + carries
    args = [Value(name) for name in inputs]
    if uniform is not None:
        args.append(graph.op("RandomUniformLike", graph.batched(np.zeros(uniform.shape, "f4"))))
    outputs = ["output" if policy.head.kind == "raw" else "action", *(f"next_{x}" for x in carries)]
    for name, x in zip(outputs, replay(closed, args, Value, graph.translate), strict=True):
        graph.nodes.append(helper.make_node("Identity", [graph.batched(x).name], [name]))

    def described(names: list[str], avals: Sequence[Any]) -> list[Any]:
        pairs = zip(names, avals, strict=False)
        return [
            helper.make_tensor_value_info(x, element_type(y.dtype), ["batch", *y.shape])
            for x, y in pairs
        ]

    ends = described(inputs, closed.in_avals), described(outputs, closed.out_avals)
    model = helper.make_model(
        helper.make_graph(graph.nodes, type(policy.network).__name__, *ends, graph.constants),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="evojax_lab",
    )
    onnx.checker.check_model(model, full_check=True)
    return model
