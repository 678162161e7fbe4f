"""Inference from raw text: `Classifier.predict` against `transformers.pipeline`, with the same exported model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
import transformers

from benchmarks import harness, inputs
from benchmarks.harness import DEVICE, ON_GPU, Options, Row
from hgclr_dist import Classifier, train
from hgclr_dist.pretrained.download import download_model
from hgclr_dist.pretrained.tokenizer import Tokenizer

PREDICT = "Classifier.predict"
PIPELINE_BATCH_SIZES = (32, 128) if ON_GPU else (1, 2, 8, 32)


def compare_inference(options: Options) -> list[Row]:
    """Run the `inference` suite."""
    model_directory = harness.run_in_subprocess(train_model, options)

    def measure_variant(name: str, batch_size: int | None) -> Row:
        return {"name": name} | harness.run_in_subprocess(measure_prediction, model_directory, options, [batch_size])

    predict_row = measure_variant(PREDICT, None)
    pipeline_rows = [measure_variant(f"pipeline, batch {size}", size) for size in PIPELINE_BATCH_SIZES]
    rows = [predict_row, *pipeline_rows]
    return harness.add_ratios(rows, "documents_per_second", _get_fastest(pipeline_rows), "times the best pipeline")


def train_model(options: Options) -> str:
    """Train the paper's recipe for one step, and return the exported model's directory."""
    dataset = inputs.prepare_dataset(options, inputs.sample_documents(options, options.min_documents // 4))
    config = inputs.build_config(replace(options, batch_size=2, warmup=0, steps=1), dataset)
    return train(config.with_overrides(speed={"kernels": False})).model


def measure_prediction(model_directory: str, options: Options, batch_sizes: Sequence[int | None]) -> Row:
    """Time the pipeline at each of `batch_sizes`, and return the fastest. None selects `Classifier.predict`."""
    texts = [document["text"] for document in inputs.sample_documents(options, options.documents)]
    lengths = [len(input_ids) for input_ids in Tokenizer(download_model(model_directory)).encode(texts)]
    hf_config = transformers.AutoConfig.from_pretrained(model_directory)
    predictors = {batch_size: _load_predictor(model_directory, batch_size) for batch_size in batch_sizes}
    warmup_texts = texts[: len(texts) // 16 + 1]
    for predict in predictors.values():
        predict(warmup_texts)
    harness.wait_for_turn()
    matmul_flops = harness.measure_matmul_flops()
    rows = []
    for batch_size, predict in predictors.items():
        seconds = harness.measure_seconds(partial(predict, texts))
        flop_count = harness.count_encoder_flops(hf_config, lengths, cls_only=batch_size is None)
        rows.append(harness.compute_throughput(seconds, lengths, flop_count, matmul_flops) | {"batch_size": batch_size})
    return _get_fastest(rows)


def _get_fastest(rows: list[Row]) -> Row:
    return max(rows, key=lambda row: row["documents_per_second"])


def _load_predictor(model_directory: str, batch_size: int | None) -> Callable[[list[str]], object]:
    if batch_size is None:
        return Classifier.load(model_directory).predict
    return transformers.pipeline(
        "text-classification",
        model_directory,
        device=DEVICE,
        dtype=torch.bfloat16 if ON_GPU else torch.float32,
        batch_size=batch_size,
        truncation=True,
        top_k=None,
    )
