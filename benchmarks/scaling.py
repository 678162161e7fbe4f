"""Training throughput through Ray, at several world sizes."""

from benchmarks import harness, inputs, training
from benchmarks.harness import Options, Row


def compare_world_sizes(options: Options) -> list[Row]:
    """Run the `scaling` suite. The batch size per worker is constant, and CPU workers divide the cores."""
    documents = inputs.sample_training_documents(options, world_size=max(options.workers))
    base_config = inputs.build_config(options, inputs.prepare_dataset(options, documents))
    rows = []
    for world_size in options.workers:
        config = base_config.with_overrides(
            train={"batch_size": world_size * options.batch_size},
            cluster={"workers": world_size, "address": options.address or "local"},
        )
        records = harness.run_in_subprocess(training.record_steps, config, options)
        seconds = sum(record["seconds"] for record in records)
        row: Row = {
            "name": f"{world_size} workers",
            "documents_per_second": sum(record["documents"] for record in records) / seconds,
            "tokens_per_second": sum(record["tokens"] for record in records) / seconds,
        }
        rows.append(row)
    return harness.add_ratios(rows, "tokens_per_second", rows[0], "speedup")
