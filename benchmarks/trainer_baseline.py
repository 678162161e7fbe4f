"""A flat multi-label classifier under Hugging Face's Trainer, with bf16 and torch.compile on a GPU."""

from typing import Any

import transformers

from benchmarks import harness, inputs
from benchmarks.harness import ON_GPU, Options, Row
from hgclr_dist import Config
from hgclr_dist.data.batch import encode_multi_hot
from hgclr_dist.pretrained.download import download_model
from hgclr_dist.runtime.ragged import round_up

LOADER_PROCESSES = 4
PAD_MULTIPLE = 8


class _StepTimer(transformers.TrainerCallback):
    def __init__(self, options: Options) -> None:
        self._options = options
        self._start_time = 0.0
        self.seconds = 0.0

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._observe_progress(0)

    def on_step_end(self, _arguments: Any, state: Any, _control: Any, **_: Any) -> None:
        self._observe_progress(state.global_step)

    def _observe_progress(self, completed_steps: int) -> None:
        if completed_steps == self._options.warmup:
            harness.wait_for_turn()
            self._start_time = harness.read_clock()
        if completed_steps == self._options.total_steps:
            self.seconds = harness.read_clock() - self._start_time


def measure_trainer(config: Config, options: Options) -> Row:
    """Time the Trainer on the documents that `train` reads, already tokenized. A batch is padded to its longest."""
    encoder_name = str(config.model.encoder)
    label_count = len(inputs.open_dataset(config).taxonomy)
    batches = inputs.read_shuffled_batches(config, options)
    documents = [
        {"input_ids": input_ids, "labels": targets.astype(float).tolist()}
        for batch in batches
        for input_ids, targets in zip(
            batch["tokens"].to_pylist(), encode_multi_hot(batch["labels"], label_count), strict=True
        )
    ]
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        download_model(encoder_name), num_labels=label_count, problem_type="multi_label_classification"
    )
    arguments = transformers.TrainingArguments(
        inputs.get_scratch_path(options).url,
        per_device_train_batch_size=options.batch_size,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        bf16=ON_GPU,
        torch_compile=ON_GPU,
        dataloader_num_workers=LOADER_PROCESSES if ON_GPU else 0,
        dataloader_pin_memory=ON_GPU,
        logging_strategy="no",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    hf_tokenizer = inputs.load_hf_tokenizer(encoder_name)
    collator = transformers.DataCollatorWithPadding(hf_tokenizer, pad_to_multiple_of=PAD_MULTIPLE)
    timer = _StepTimer(options)
    trainer = transformers.Trainer(model, arguments, collator, documents, callbacks=[timer])
    trainer.remove_callback(transformers.PrinterCallback)  # Standard output is reserved for the results.
    trainer.train()

    lengths: list[int] = []
    padded_lengths: list[int] = []
    for batch in batches[options.warmup :]:
        batch_lengths = inputs.get_lengths(batch)
        lengths += batch_lengths
        padded_lengths += [round_up(max(batch_lengths), PAD_MULTIPLE)] * len(batch_lengths)
    flop_count = harness.TRAINING_FLOP_FACTOR * harness.count_encoder_flops(
        model.config, padded_lengths, cls_only=False
    )
    return harness.compute_throughput(timer.seconds, lengths, flop_count, harness.measure_matmul_flops())
