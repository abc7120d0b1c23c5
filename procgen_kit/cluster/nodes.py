"""The machines of the Ray cluster that this process has joined, and a task's share of them."""

import os
from typing import Any, NamedTuple

from evaluator.limits.gpu import list_gpus
from evaluator.limits.memory import GIB


class Node(NamedTuple):
    cpus: int
    gpus: int
    memory_gib: float
    gpu_memory_gib: float | None = None
    """The least memory that any of its GPUs has free, if that is known."""


def live_nodes() -> list[Node]:
    import ray  # Late, since planning a sweep needs only `Node`.

    return [_describe(node["NodeID"], node["Resources"]) for node in ray.nodes() if node["Alive"]]


def largest(nodes: list[Node]) -> Node:
    return max(nodes, key=lambda node: (node.gpus, node.cpus))


def free_gpu_gib() -> float | None:
    """Return the least memory that any of this machine's GPUs has free, if that is known."""
    free = (card.total - card.used for card in list_gpus() if card.total and card.used is not None)
    return min((each / GIB for each in free), default=None)


def hide_unreserved_gpus() -> None:
    """In a Ray task that reserved no GPU, hide the node's GPUs, which Ray leaves visible."""
    import ray

    if not ray.get_gpu_ids():
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def _describe(node_id: str, resources: dict[str, Any]) -> Node:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    cpus, gpus = int(resources.get("CPU", 0)), int(resources.get("GPU", 0))
    node = Node(cpus, gpus, resources.get("memory", 0) / GIB)
    if not gpus:
        return node
    there = NodeAffinitySchedulingStrategy(node_id, soft=False)
    query = ray.remote(num_cpus=0, max_calls=1, scheduling_strategy=there)(free_gpu_gib)
    try:
        return node._replace(gpu_memory_gib=ray.get(query.remote()))
    except ray.exceptions.RayError:  # The node has just been lost.
        return node
