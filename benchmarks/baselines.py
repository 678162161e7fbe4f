"""HGCLR on an unmodified Hugging Face encoder, with padded batches and one encoder pass per view.

The graph encoder is this project's, so these baselines do not pay for the authors' table of label pairs or its dropout.
"""

import math
from contextlib import nullcontext
from typing import Any, NamedTuple

import psutil
import pyarrow as pa
import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, gumbel_softmax, normalize

from benchmarks import harness, inputs
from benchmarks.harness import DEVICE, ON_GPU, Options, Row
from hgclr_dist import Config
from hgclr_dist.artifacts.dataset import Dataset
from hgclr_dist.data.batch import encode_multi_hot
from hgclr_dist.encoder.backends import ForwardContext
from hgclr_dist.model.graph_encoders import Graphormer
from hgclr_dist.pretrained.download import download_model
from hgclr_dist.runtime.cpu_tuning import apply_cpu_tuning
from hgclr_dist.taxonomy.graph import Taxonomy

LEARNING_RATE = 3e-5
DROPOUT_PROBABILITY = 0.1
BYTES_PER_TOKEN_AND_HEAD = 2e9 / (512 * 144)  # BERT-base's 144 heads store 2 GB for both views of 512 tokens.
TUNED_GPU_MEMORY_FACTOR = 0.2  # It stores activations in bf16, and no attention probabilities.
USABLE_MEMORY_FRACTION = 0.7


class PaddedBatch(NamedTuple):
    """The arguments of `PaddedHgclr.forward`, on the device."""

    input_ids: Tensor
    """[documents, length]"""
    attention_mask: Tensor
    """[documents, length]"""
    targets: Tensor
    """[documents, labels]"""


class PaddedHgclr(nn.Module):
    """The paper's model. `tuned` selects SDPA instead of eager attention, and on a GPU also bf16 and torch.compile."""

    def __init__(self, config: Config, taxonomy: Taxonomy, *, tuned: bool) -> None:
        super().__init__()
        self.method = config.method
        self.tuned = tuned
        encoder_name = str(config.model.encoder)
        names = inputs.load_hf_tokenizer(encoder_name)(
            [label.name for label in taxonomy.labels], add_special_tokens=False, padding=True, return_tensors="pt"
        )
        self.name_ids = names.input_ids.to(DEVICE)
        self.name_mask = names.attention_mask[..., None].to(DEVICE)
        self.encoder: Any = transformers.AutoModel.from_pretrained(
            download_model(encoder_name), attn_implementation="sdpa" if tuned else "eager", dtype=torch.float32
        )
        hidden_size = self.encoder.config.hidden_size
        self.label_embeddings = nn.Parameter(0.02 * torch.randn(len(taxonomy), hidden_size))
        self.graph_encoder = Graphormer(taxonomy, hidden_size, 0.0)
        self.query = nn.Linear(hidden_size, hidden_size)
        self.key = nn.Linear(hidden_size, hidden_size)
        self.dropout = nn.Dropout(DROPOUT_PROBABILITY)
        self.classifier = nn.Linear(hidden_size, len(taxonomy))
        self.projection_head = nn.Sequential(
            nn.Linear(hidden_size, hidden_size),
            nn.ReLU(),
            nn.Dropout(DROPOUT_PROBABILITY),
            nn.Linear(hidden_size, hidden_size),
        )
        self.to(DEVICE).train()
        if tuned and ON_GPU:
            self.encoder.compile(dynamic=True)

    def forward(self, input_ids: Tensor, attention_mask: Tensor, targets: Tensor) -> Tensor:
        """Return the loss of a `PaddedBatch`."""
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=self.tuned and ON_GPU):
            token_embeddings = self.encoder.get_input_embeddings()(input_ids)
            cls_states = [
                self.dropout(self.encoder(inputs_embeds=view, attention_mask=attention_mask)[0][:, 0])
                for view in (token_embeddings, self._build_positive_view(token_embeddings, targets))
            ]
            losses = [binary_cross_entropy_with_logits(self.classifier(states), targets) for states in cls_states]
            contrastive_loss = self._compute_contrastive_loss(torch.cat(cls_states))
            return torch.stack(losses).sum() + self.method.contrast_weight * contrastive_loss

    def _build_positive_view(self, token_embeddings: Tensor, targets: Tensor) -> Tensor:
        name_sums = (self.encoder.get_input_embeddings()(self.name_ids) * self.name_mask).sum(1)
        name_means = name_sums / self.name_mask.sum(1).clamp(min=1)
        label_states = self.graph_encoder(self.label_embeddings + name_means, ForwardContext())
        logits = self.query(token_embeddings) @ self.key(label_states).T / token_embeddings.shape[2] ** 0.5
        probabilities = (gumbel_softmax(logits.float()) * targets[:, None]).sum(2, keepdim=True)
        straight_through = probabilities + (1 - probabilities).detach()
        return token_embeddings * straight_through * (probabilities > self.method.threshold)

    def _compute_contrastive_loss(self, cls_states: Tensor) -> Tensor:
        projections = normalize(self.projection_head(cls_states), dim=1)
        similarities = (projections @ projections.T).float().fill_diagonal_(-torch.inf)
        positive_indices = torch.arange(len(projections), device=DEVICE).roll(len(projections) // 2)
        return cross_entropy(similarities, positive_indices)


def measure_baseline(config: Config, options: Options, *, tuned: bool) -> Row:
    """Time `PaddedHgclr` on the documents that `train` reads, in batches that are already on the device.

    Without `tuned`, batches are padded to the dataset's `max_tokens`, as in the authors' code. With it they are padded
    to their longest document, and the baseline gets fused AdamW and this project's CPU tuning.
    """
    dataset = inputs.open_dataset(config)
    model = PaddedHgclr(config, dataset.taxonomy, tuned=tuned)
    optimizer: torch.optim.Optimizer
    if tuned:
        optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    else:
        optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE)
    if tuned and ON_GPU:
        _compile_on_small_batch(model, dataset)
    harness.wait_for_turn()
    matmul_flops = harness.measure_matmul_flops()
    batches = [
        _pad_batch(table, len(dataset.taxonomy), None if tuned else dataset.max_tokens)
        for table in inputs.read_shuffled_batches(config, options)
    ]
    micro_batch_count = _count_micro_batches(model, batches)

    def run_steps(step_batches: list[PaddedBatch]) -> None:
        for batch in step_batches:
            for micro_batch in zip(*(tensor.chunk(micro_batch_count) for tensor in batch), strict=True):
                model(*micro_batch).backward()
            optimizer.step()
            optimizer.zero_grad()

    timed_batches = batches[options.warmup :]
    with apply_cpu_tuning(DEVICE) if tuned else nullcontext():
        run_steps(batches[: options.warmup])
        seconds = harness.measure_seconds(lambda: run_steps(timed_batches))
    masks = [mask for batch in timed_batches for mask in batch.attention_mask.cpu()]
    forward_flops = 2 * harness.count_encoder_flops(model.encoder.config, map(len, masks), cls_only=False)
    lengths = [int(mask.sum()) for mask in masks]
    row = harness.compute_throughput(seconds, lengths, harness.TRAINING_FLOP_FACTOR * forward_flops, matmul_flops)
    return row | {"micro_batch_count": micro_batch_count}


def _compile_on_small_batch(model: PaddedHgclr, dataset: Dataset) -> None:
    """Trigger compilation with little memory, since other variants are being set up on the same GPU."""
    input_ids = torch.ones((3, dataset.max_tokens), dtype=torch.long, device=DEVICE)
    attention_mask = input_ids.tril(dataset.max_tokens // 2)
    targets = torch.ones((3, len(dataset.taxonomy)), device=DEVICE)
    model(input_ids, attention_mask, targets).backward()
    model.zero_grad()


def _pad_batch(table: pa.Table, label_count: int, padded_length: int | None) -> PaddedBatch:
    """Pad the documents to `padded_length`, or by default to the longest."""
    sequences = table["tokens"].to_pylist()
    input_ids = torch.zeros((len(sequences), padded_length or max(map(len, sequences))), dtype=torch.long)
    attention_mask = torch.zeros_like(input_ids)
    for index, sequence in enumerate(sequences):
        input_ids[index, : len(sequence)] = torch.tensor(sequence)
        attention_mask[index, : len(sequence)] = 1
    targets = torch.from_numpy(encode_multi_hot(table["labels"], label_count)).float()
    return PaddedBatch(input_ids.to(DEVICE), attention_mask.to(DEVICE), targets.to(DEVICE))


def _count_micro_batches(model: PaddedHgclr, batches: list[PaddedBatch]) -> int:
    """Return the number of micro-batches at which the first batch fits, since memory pressure would slow the steps."""
    hf_config = model.encoder.config
    head_count = hf_config.num_hidden_layers * hf_config.num_attention_heads
    batch_bytes = BYTES_PER_TOKEN_AND_HEAD * batches[0].input_ids.numel() * head_count
    if model.tuned and ON_GPU:
        batch_bytes *= TUNED_GPU_MEMORY_FACTOR
    free_bytes = torch.cuda.mem_get_info()[0] if ON_GPU else psutil.virtual_memory().available
    return math.ceil(batch_bytes / (USABLE_MEMORY_FRACTION * free_bytes))
