"""Make a span's blocks in the task that uses them, so that none travels between workers."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from dask.task_spec import GraphNode, Task


def fuse_into(graph: Mapping[Any, Any], steps: Collection[Any], wanted: Collection[Any]) -> dict[Any, Any]:
    """Fold into each of `steps` the tasks that only it needs. The keys `wanted` stay as they are."""
    fused = dict(graph)
    if not all(isinstance(node, GraphNode) for node in fused.values()):
        return fused
    users = Counter(key for node in fused.values() for key in node.dependencies)
    users.update(wanted)
    for step in steps:
        if not isinstance(fused.get(step), Task):
            continue
        own, uses = [fused[step]], Counter[Any]()
        for node in own:  # grows as it goes
            for key in node.dependencies:
                uses[key] += 1
                if uses[key] == users[key] and key in fused:
                    own.append(fused.pop(key))
        if len(own) > 1:
            fused[step] = Task.fuse(*own, key=step)
    return fused
