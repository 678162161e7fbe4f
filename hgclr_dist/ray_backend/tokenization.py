"""Tokenizes blocks of documents in Ray tasks."""

from collections.abc import Iterable, Iterator

import pyarrow as pa

from hgclr_dist.config.schema import ClusterConfig
from hgclr_dist.data.tokenization import tokenize_table
from hgclr_dist.iterators import limit_in_flight
from hgclr_dist.pretrained.tokenizer import Tokenizer
from hgclr_dist.ray_backend.connection import connect_to_ray

BLOCKS_IN_FLIGHT_PER_CPU = 2
MAX_BLOCKS_IN_FLIGHT = 128


def tokenize_on_ray(cluster: ClusterConfig, tokenizer: Tokenizer, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Tokenize tables on a cluster, and yield them in order.

    The tables pass through Ray's object store, so the workers need no access to the source or the dataset.
    """
    with connect_to_ray(cluster):
        import ray

        task = ray.remote(num_cpus=1, runtime_env={"env_vars": {"TOKENIZERS_PARALLELISM": "false"}})(tokenize_table)
        tokenizer_reference = ray.put(tokenizer)
        cpu_count = int(ray.cluster_resources().get("CPU", 1))
        lookahead = min(BLOCKS_IN_FLIGHT_PER_CPU * cpu_count, MAX_BLOCKS_IN_FLIGHT)
        references = (task.remote(tokenizer_reference, table) for table in tables)
        for reference in limit_in_flight(references, lookahead):
            table = ray.get(reference)
            # `take` copies the table, which frees the object store and stays valid after Ray shuts down.
            yield table.take(list(range(len(table))))
