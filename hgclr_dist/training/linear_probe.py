"""Initializes the classifier as a linear probe on the frozen encoder, so that fine-tuning starts from a working model.

Each label's initial direction combines the embeddings of its name and of its documents, so a label with few documents
or none does not keep random weights.
"""

from typing import NamedTuple

import pyarrow as pa
import torch
from torch import Tensor
from torch.nn.functional import linear, normalize

from hgclr_dist.artifacts.dataset import Dataset
from hgclr_dist.data.batch import encode_multi_hot
from hgclr_dist.inference.classifier import Classifier
from hgclr_dist.model.hgclr import HgclrModel
from hgclr_dist.model.losses import compute_zlpr_loss
from hgclr_dist.runtime.distributed import (
    all_gather_objects,
    all_gather_with_grad,
    broadcast_object,
    get_rank,
    get_world_size,
)
from hgclr_dist.runtime.ragged import get_partition_range

MAX_DOCUMENT_COUNT = 65_536
STEP_COUNT = 200
BATCH_SIZE = 1024
LEARNING_RATE = 0.2
LOGIT_SCALE = 25.0  # The norm of each label's initial weights.
NAME_WEIGHT = 3.0  # A label's name counts as at most this many documents.
REFERENCE_COSINE = 0.3  # The mean cosine between names and their labels' documents at which NAME_WEIGHT is reached.
L2_PENALTY = (
    0.1  # Coefficient of the squared distance from the initial weights; the data term is summed over documents.
)


class LinearHead(NamedTuple):
    """The parameters of a linear classifier."""

    weight: Tensor
    """[labels, hidden_size]."""
    bias: Tensor
    """[labels]."""


class FixedLabels(NamedTuple):
    """Labels whose parameters take part in the loss, and are not fitted."""

    is_fixed: Tensor
    """[labels]."""
    head: LinearHead

    def apply_to(self, head: LinearHead) -> LinearHead:
        """Return `head` with the fixed labels' rows replaced."""
        weight = torch.where(self.is_fixed[:, None], self.head.weight, head.weight)
        return LinearHead(weight, torch.where(self.is_fixed, self.head.bias, head.bias))


def initialize_classifier(
    model: HgclrModel, frozen_model: Classifier, dataset: Dataset, max_document_count: int, is_fixed: Tensor | None
) -> None:
    """Fit `model.classifier`. All workers embed the documents, and rank 0 fits the probe and broadcasts it.

    Args:
        model: The model to initialize.
        frozen_model: Has the same encoder weights as `model`.
        dataset: Provides the training documents and the labels' names.
        max_document_count: Limits the probe to a prefix of the training split.
        is_fixed: [labels]: the labels that keep their current parameters, if any.
    """
    document_count = min(max_document_count, dataset.count_documents("train"), MAX_DOCUMENT_COUNT)
    with torch.no_grad():
        cls_states, label_sets = _embed_documents(frozen_model, dataset, document_count)
        embeddings = frozen_model.encoder.head_transform(cls_states)
        label_texts = frozen_model.tokenizer.encode(dataset.taxonomy.get_label_texts())
        name_embeddings = frozen_model.encoder.head_transform(frozen_model.compute_embeddings(label_texts))

    state_dict = None
    if get_rank() == 0:
        multi_hot = encode_multi_hot(pa.array(label_sets, pa.list_(pa.int32())), len(dataset.taxonomy))
        targets = torch.from_numpy(multi_hot).to(frozen_model.device)
        current_head = LinearHead(model.classifier.weight.detach(), model.classifier.bias.detach())
        fixed_labels = None if is_fixed is None else FixedLabels(is_fixed, current_head)
        head = fit_linear_probe(embeddings, targets, name_embeddings, fixed_labels)
        state_dict = {"weight": head.weight.cpu(), "bias": head.bias.cpu()}
    model.classifier.load_state_dict(broadcast_object(state_dict))


def _embed_documents(frozen_model: Classifier, dataset: Dataset, document_count: int) -> tuple[Tensor, list[list[int]]]:
    """Return the CLS states and the labels of the first `document_count` training documents, on every worker."""
    world_size = get_world_size()
    partitions = [get_partition_range(document_count, rank, world_size) for rank in range(world_size)]
    local_states = [torch.empty(0, frozen_model.encoder.hidden_size, device=frozen_model.device)]
    local_label_sets = []
    for table in dataset.read_tables("train", partitions[get_rank()]):
        local_states.append(frozen_model.compute_embeddings(table["tokens"]))
        local_label_sets += table["labels"].to_pylist()
    cls_states = all_gather_with_grad(torch.cat(local_states), [len(partition) for partition in partitions])
    label_sets = [labels for rank_label_sets in all_gather_objects(local_label_sets) for labels in rank_label_sets]
    return cls_states, label_sets


def fit_linear_probe(
    embeddings: Tensor, targets: Tensor, name_embeddings: Tensor, fixed_labels: FixedLabels | None = None
) -> LinearHead:
    """Minimize the ZLPR loss on standardized embeddings, and return the equivalent head for the original ones.

    Args:
        embeddings: [documents, hidden_size].
        targets: [documents, labels], Boolean.
        name_embeddings: [labels, hidden_size].
        fixed_labels: Rows that the result must have.
    """
    mean = embeddings.mean(0)
    # Some encoders map all texts to nearly one point. Magnifying that variation would also magnify dropout's noise.
    scale = (embeddings - mean).square().sum(1).mean().sqrt().clamp(min=0.5 * float(mean.norm()))
    batches = list(zip(((embeddings - mean) / scale).split(BATCH_SIZE), targets.split(BATCH_SIZE), strict=True))
    standardized_fixed_labels = None
    if fixed_labels:
        weight, bias = fixed_labels.head
        standardized_fixed_labels = FixedLabels(fixed_labels.is_fixed, LinearHead(weight * scale, bias + weight @ mean))

    weight, bias = _optimize_head(_compute_initial_weight(batches, name_embeddings), batches, standardized_fixed_labels)
    head = LinearHead(weight / scale, bias - weight @ mean / scale)
    return fixed_labels.apply_to(head) if fixed_labels else head


def _compute_initial_weight(batches: list[tuple[Tensor, Tensor]], name_embeddings: Tensor) -> Tensor:
    """Point each label at the sum of its documents' directions and its name's direction."""
    document_sums = name_embeddings.new_zeros(name_embeddings.shape)
    for embeddings, targets in batches:
        document_sums += targets.T.float() @ normalize(embeddings)
    name_directions = normalize(name_embeddings - name_embeddings.mean(0))
    cosines = (name_directions * normalize(document_sums)).sum(1)
    mean_cosine = cosines[document_sums.any(1)].mean().nan_to_num()  # About 0 if the names are opaque codes.
    name_weight = NAME_WEIGHT * (mean_cosine / REFERENCE_COSINE).clamp(0.01, 1)
    return LOGIT_SCALE * normalize(document_sums + name_weight * name_directions)


def _optimize_head(
    initial_weight: Tensor, batches: list[tuple[Tensor, Tensor]], fixed_labels: FixedLabels | None
) -> LinearHead:
    """Run Adam with a linearly decaying learning rate."""
    weight = initial_weight.clone().requires_grad_()
    bias = torch.full((len(weight),), -LOGIT_SCALE / 2, device=weight.device, requires_grad=True)
    head = LinearHead(weight, bias)
    optimizer = torch.optim.Adam(head, LEARNING_RATE)
    document_count = sum(len(embeddings) for embeddings, _ in batches)
    for step_index in range(STEP_COUNT):
        embeddings, targets = batches[step_index % len(batches)]
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - step_index / STEP_COUNT)
        logits = linear(embeddings, *(fixed_labels.apply_to(head) if fixed_labels else head))
        data_loss = compute_zlpr_loss(logits, targets).sum() / min(document_count, BATCH_SIZE)
        penalty = L2_PENALTY * (weight - initial_weight).square().sum() / (2 * document_count)
        (data_loss + penalty).backward()
        optimizer.step()
        optimizer.zero_grad()
    return LinearHead(weight.detach(), bias.detach())
