"""The resources that a worker needs, and how many workers fit on the connected cluster."""

from dataclasses import dataclass
from typing import Literal, Self

import ray

from hgclr_dist.config.schema import ClusterConfig


def get_live_nodes() -> dict[str, dict[str, float]]:
    """Return the total resources of each live node, by node id."""
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def get_local_node_selector() -> dict[str, str]:
    """Return the label selector that schedules a task or an actor on this process's node."""
    return {"ray.io/node-id": ray.get_runtime_context().get_node_id()}


def _count_capacity(resource_name: str, amount_per_worker: int) -> int:
    return sum(int(resources.get(resource_name, 0)) // amount_per_worker for resources in get_live_nodes().values())


@dataclass(frozen=True)
class WorkerResources:
    """One worker's resource request, and the allowed range of the number of workers."""

    resource_name: Literal["CPU", "GPU"]
    amount_per_worker: int
    min_workers: int
    max_workers: int

    @classmethod
    def from_cluster(cls, cluster: ClusterConfig) -> Self:
        """Give each worker one GPU, or else the largest number of CPUs with which all workers fit."""
        gpu_count = _count_capacity("GPU", 1)
        if cluster.device == "cuda" or (cluster.device == "auto" and gpu_count):
            max_workers = cluster.workers or gpu_count or 1
            return cls("GPU", 1, cluster.min_workers or max_workers, max_workers)
        max_workers = cluster.workers or 1
        cpu_count = 1
        while _count_capacity("CPU", cpu_count + 1) >= max_workers:
            cpu_count += 1
        return cls("CPU", cpu_count, cluster.min_workers or max_workers, max_workers)

    @property
    def bundle(self) -> dict[str, int]:
        """One worker's request, as a Ray resource bundle."""
        return {self.resource_name: self.amount_per_worker}

    @property
    def uses_gpu(self) -> bool:
        """Whether the workers run on GPUs."""
        return self.resource_name == "GPU"

    def count_capacity(self) -> int:
        """Return the number of workers that the live nodes could run if they were idle."""
        return _count_capacity(self.resource_name, self.amount_per_worker)

    def count_available(self) -> int:
        """Return the number of workers that the unreserved resources could run."""
        available_amount = int(ray.available_resources().get(self.resource_name, 0))
        return min(available_amount // self.amount_per_worker, self.count_capacity())
