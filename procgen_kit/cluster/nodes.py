"""The machines of the Ray cluster that this process has joined."""

from typing import NamedTuple


class Node(NamedTuple):
    cpus: int
    gpus: int
    memory_gib: float


def live_nodes() -> list[Node]:
    import ray  # Late, since planning a sweep needs only `Node`.

    found = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return [
        Node(int(r.get("CPU", 0)), int(r.get("GPU", 0)), r.get("memory", 0) / 2**30) for r in found
    ]


def largest(nodes: list[Node]) -> Node:
    return max(nodes, key=lambda node: (node.gpus, node.cpus))
