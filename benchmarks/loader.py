"""The loader's throughput on one core, from shard files to tensors, over one epoch."""

import time

import pyarrow as pa
import torch

from benchmarks import harness, inputs
from benchmarks.harness import Options, Row
from hgclr_dist import Config
from hgclr_dist.data.loader import BatchLoader

STORED_DOCUMENT_COUNT = 8192
DOCUMENT_COUNTS = (80_000, 8_000_000)


def measure_loader(options: Options) -> list[Row]:
    """Run the `loader` suite."""
    dataset = inputs.prepare_dataset(options, inputs.sample_documents(options, STORED_DOCUMENT_COUNT))
    config = inputs.build_config(options, dataset)
    return [
        {"name": f"{document_count} documents"} | harness.run_in_subprocess(_measure_epoch, config, document_count)
        for document_count in DOCUMENT_COUNTS
        if options.is_selected(str(document_count))
    ]


def _measure_epoch(config: Config, document_count: int) -> Row:
    """Repeat the shards up to `document_count`. Each repetition is read from the page cache and verified again."""
    torch.set_num_threads(1)
    pa.set_cpu_count(1)
    dataset = inputs.open_dataset(config)
    repeat_count = round(document_count / dataset.count_documents("train"))
    dataset = dataset.model_copy(update={"splits": {"train": dataset.splits["train"] * repeat_count}})
    loader = BatchLoader(dataset, config.train, dataset.max_tokens, 0, 1)
    step_count = loader.sampler.steps_per_epoch
    loader.load_step(step_count)  # A step of the next epoch triggers Arrow's lazy imports.
    start = time.perf_counter()
    batches = (batch for step in range(step_count) for batch in loader.load_step(step).micro_batches)
    token_count = sum(len(batch.input_ids) for batch in batches)
    seconds = time.perf_counter() - start
    return {
        "documents_per_second": dataset.count_documents("train") / seconds,
        "tokens_per_second": token_count / seconds,
        "peak_gb": harness.get_peak_host_gb(),
    }
