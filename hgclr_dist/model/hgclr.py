"""HGCLR (Wang et al. 2022): the taxonomy guides a positive view of each document, and one encoder reads both.

The forward pass reads no device value, so that a CUDA graph can capture it. It uses the same parameters in the same
order for every batch, because ZeRO 2 corrupts gradients that arrive in different orders on different ranks.
"""

from typing import NamedTuple, Protocol

import pyarrow as pa
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from hgclr_dist.config.schema import MethodConfig
from hgclr_dist.data.batch import Batch
from hgclr_dist.encoder.backends import ForwardContext
from hgclr_dist.encoder.base import PackedEncoder
from hgclr_dist.model.inputs import InputBuilder, InputTensors, ModelInputs
from hgclr_dist.model.label_name_sampler import LabelNameSampler
from hgclr_dist.model.losses import CLASSIFICATION_LOSSES
from hgclr_dist.model.positive_views import PositiveView, ViewArrays, build_full_view, build_random_view
from hgclr_dist.model.swapped_views import SwappedViewSampler
from hgclr_dist.model.token_selector import TokenSelector
from hgclr_dist.runtime.ragged import Lengths
from hgclr_dist.taxonomy.graph import Taxonomy
from hgclr_kernels import apply_dropout, gather_rows, sum_rows

ADVERSARIAL_EPSILON = 0.02  # The norm of a document's perturbation, relative to that of its token embeddings.
LABEL_DROPOUT_SITE = 2**16  # The label encoder can run on its own, so its dropout sites have their own range.


class TokenizeFunction(Protocol):
    """The signature of `Tokenizer.encode`."""

    def __call__(self, texts: list[str], /, *, add_special_tokens: bool) -> pa.ListArray:
        """Return the token ids of each text."""


class ModelOutput(NamedTuple):
    """The results of a forward pass. The engine divides the sums by the global batch size."""

    classification_loss: Tensor
    """The weighted sum over documents, positive views, label names and swapped views."""
    projections: Tensor
    """[2 * documents, hidden_size] unit vectors, in which rows 2i and 2i + 1 are a pair. A flat model has none."""
    kept_token_count: Tensor
    """The number of tokens that the positive views kept."""


class _TokenEmbeddings(NamedTuple):
    """The result of the embedding lookup, and two slices of it."""

    table: Tensor
    documents: Tensor
    label_names: Tensor


class ProjectionHead(nn.Module):
    """Maps CLS states to the unit vectors that NT-Xent compares."""

    def __init__(self, hidden_size: int, dropout_probability: float) -> None:
        super().__init__()
        self.dropout_probability = dropout_probability
        self.input_layer = nn.Linear(hidden_size, hidden_size)
        self.output_layer = nn.Linear(hidden_size, hidden_size)

    def forward(self, cls_states: Tensor, context: ForwardContext) -> Tensor:
        """Return c = W_2 ReLU(W_1 h), normalized, for [sequences, hidden_size] states h."""
        hidden = self.input_layer(cls_states).relu()
        hidden = apply_dropout(hidden, context.draw_dropout(self.dropout_probability), fused=context.backends.fused)
        return normalize(self.output_layer(hidden), dim=1)


class HgclrModel(nn.Module):
    """The model that is trained. Only `encoder` and `classifier` are exported.

    Attribute paths are the keys of checkpoint tensors, and the order of construction determines the initial weights.

    Args:
        encoder: The text encoder.
        taxonomy: The labels.
        tokenize: Tokenizes the labels' names.
        label_priors: [labels]: the fraction of documents that have each label.
        method: The loss and the positive views.
        dropout_probability: For every module but `encoder`.
    """

    def __init__(
        self,
        encoder: PackedEncoder,
        taxonomy: Taxonomy,
        tokenize: TokenizeFunction,
        label_priors: Tensor,
        method: MethodConfig,
        dropout_probability: float,
    ) -> None:
        super().__init__()
        hidden_size = encoder.hidden_size
        self.method = method
        self.dropout_probability = dropout_probability
        self.encoder = encoder
        self.classifier = nn.Linear(hidden_size, len(taxonomy))
        with torch.no_grad():  # With zero biases, the first epochs would only learn that most labels are negative.
            self.classifier.bias.copy_(label_priors.logit())

        label_texts = tokenize(taxonomy.get_label_texts(), add_special_tokens=True)
        name_sampler = LabelNameSampler(taxonomy, label_texts, method.name_share)
        swap_sampler = None
        self.token_selector: TokenSelector | None = None
        if method.positives == "guided":
            label_names = tokenize([label.name for label in taxonomy.labels], add_special_tokens=False)
            self.token_selector = TokenSelector(taxonomy, label_names, hidden_size, method, dropout_probability)
            if method.swap_weight:
                swap_sampler = SwappedViewSampler(taxonomy, name_sampler, label_priors.numpy(), encoder.max_tokens)
        self.projection_head = None if self.is_flat else ProjectionHead(hidden_size, dropout_probability)
        self.input_builder = InputBuilder(method, name_sampler, swap_sampler, encoder.max_tokens)

    @property
    def is_flat(self) -> bool:
        """Whether the model has neither positive views nor a contrastive loss."""
        return self.method.positives == "none"

    @property
    def fused(self) -> bool:
        """Whether the operators outside the encoder's layers use the Triton kernels."""
        return self.encoder.backends.fused

    def forward(self, inputs: ModelInputs | Batch, label_keys: Tensor | None = None) -> ModelOutput:
        """Return the classification loss, and the projections for `compute_contrastive_loss`.

        Args:
            inputs: The result of `input_builder.build_inputs` on the model's device, or a batch to build it from.
            label_keys: The result of `compute_label_keys`, if several micro-batches share it.
        """
        if isinstance(inputs, Batch):
            inputs = self.input_builder.build_inputs(inputs).to(self.classifier.weight.device)
        tensors = inputs.unpack_tensors()
        context = self.encoder.create_context(tensors.tokens.dropout_seed)

        # Token embeddings e: [tokens, d].
        embeddings = self._embed_tokens(tensors, with_label_names=label_keys is None)
        # Label states L = Graphormer(F), projected by W_K and W_Q: [labels, d].
        if label_keys is None:
            label_keys = self._encode_labels(embeddings.label_names, tensors.tokens.dropout_seed)
        # P_i = sum of gumbel_softmax(A_i) over the target labels. The view keeps tokens with a high P_i.
        view = self._select_view(embeddings.documents, label_keys, tensors.view)
        # CLS states h of the documents, their views and the synthetic sequences, in one pass: [sequences, d].
        cls_states = self._encode_sequences(embeddings, view, inputs, tensors, context)
        # Classification loss of W_C h + b: [sequences].
        losses = self._compute_classification_losses(cls_states, tensors.loss.targets)
        classification_loss = (losses * tensors.loss.loss_weights).sum()
        # Projections c = W_2 ReLU(W_1 h) of each document and its view: [2 * documents, d].
        projections = self._project_views(cls_states, tensors.loss.pair_indices, context)

        kept_token_count = (view.weights.detach() * tensors.loss.view_mask).sum()
        return ModelOutput(classification_loss, projections[: 2 * inputs.document_count], kept_token_count)

    def compute_label_keys(self, inputs: ModelInputs) -> Tensor | None:
        """Return the token selector's [labels, hidden_size] keys, or None without a selector.

        They depend on `inputs` only through its dropout seed.
        """
        if self.token_selector is None:
            return None
        name_embeddings = self._look_up_embeddings(self.token_selector.label_encoder.name_input_ids)
        return self._encode_labels(name_embeddings, inputs.unpack_tensors().tokens.dropout_seed)

    def cast_projections(self, projections: Tensor) -> Tensor:
        """Return `projections` in the dtype in which NT-Xent multiplies them."""
        return projections.to(self.encoder.activation_dtype) if self.fused else projections

    def _look_up_embeddings(self, input_ids: Tensor) -> Tensor:
        table = self.encoder.word_embeddings.weight
        return gather_rows(table, input_ids, self.encoder.activation_dtype, fused=self.fused)

    def _embed_tokens(self, tensors: InputTensors, *, with_label_names: bool) -> _TokenEmbeddings:
        """Look up all tokens at once, because each lookup allocates a gradient as large as the vocabulary."""
        input_ids = tensors.tokens.input_ids
        name_input_ids = input_ids[:0]
        if self.token_selector and with_label_names:
            name_input_ids = self.token_selector.label_encoder.name_input_ids
        table = self._look_up_embeddings(torch.cat([input_ids, name_input_ids]))
        document_token_count = len(tensors.view.is_cls)
        sizes = [document_token_count, len(input_ids) - document_token_count, len(name_input_ids)]
        documents, _, label_names = table.split(sizes)
        return _TokenEmbeddings(table, documents, label_names)

    def _encode_labels(self, name_embeddings: Tensor, dropout_seed: Tensor) -> Tensor | None:
        if self.token_selector is None:
            return None
        context = self.encoder.create_context(dropout_seed, LABEL_DROPOUT_SITE)
        return self.token_selector.compute_keys(name_embeddings, context)

    def _select_view(self, embeddings: Tensor, label_keys: Tensor | None, arrays: ViewArrays[Tensor]) -> PositiveView:
        if self.token_selector:
            return self.token_selector(embeddings, label_keys, arrays, self.method, fused=self.fused)
        if self.method.positives == "random":
            return build_random_view(arrays, self.method)
        view_token_count = 0 if self.is_flat else len(embeddings)
        return build_full_view(embeddings.new_ones(view_token_count, dtype=torch.float32))

    def _encode_sequences(
        self,
        embeddings: _TokenEmbeddings,
        view: PositiveView,
        inputs: ModelInputs,
        tensors: InputTensors,
        context: ForwardContext,
    ) -> Tensor:
        """Write the positive views into their reserved rows, and return the CLS states of all sequences."""
        tokens = tensors.tokens
        view_rows = tokens.view_row_indices
        source_indices = tokens.source_indices.index_copy(0, view_rows, view.token_indices)[:-1]  # [rows]
        row_embeddings = gather_rows(embeddings.table, source_indices, fused=self.fused)  # [rows, d]
        row_weights = row_embeddings.new_ones(len(tokens.source_indices))
        row_weights = row_weights.index_copy(0, view_rows, view.weights.to(context.dtype))[:-1, None]  # [rows, 1]
        if self.method.positives == "adversarial":
            perturbation = self._compute_perturbation(embeddings.documents, inputs.document_lengths, tensors.view)
            row_embeddings = row_embeddings.index_copy(0, view_rows, embeddings.documents + perturbation)
        position_ids = tokens.position_ids.index_select(0, source_indices)
        cls_states = self.encoder.encode_rows(
            row_embeddings, row_weights, position_ids, tensors.layout, inputs.sequence_lengths, context
        )
        return apply_dropout(cls_states, context.draw_dropout(self.dropout_probability), fused=self.fused)

    def _compute_classification_losses(self, cls_states: Tensor, targets: Tensor) -> Tensor:
        logits = self.classifier(self.encoder.head_transform(cls_states))
        return CLASSIFICATION_LOSSES[self.method.loss](logits, targets)

    def _project_views(self, cls_states: Tensor, pair_indices: Tensor, context: ForwardContext) -> Tensor:
        if self.projection_head is None:
            return cls_states[:0]
        return self.projection_head(gather_rows(cls_states, pair_indices, fused=self.fused), context)

    @torch.enable_grad()
    def _compute_perturbation(self, embeddings: Tensor, lengths: Lengths, arrays: ViewArrays[Tensor]) -> Tensor:
        """Return a [tokens, hidden_size] step along the gradient of the classification loss (Pan et al. 2021)."""
        embeddings = embeddings.detach().float().requires_grad_()
        loss = self._compute_classification_losses(self.encoder(embeddings, lengths), arrays.targets).sum()
        [gradient] = torch.autograd.grad(loss, embeddings)
        token_squares = torch.stack([embeddings.detach(), gradient], dim=1).square().sum(2)  # [tokens, 2]
        document_squares = sum_rows(token_squares, arrays.document_indices, len(lengths), fused=self.fused)
        embedding_squares, gradient_squares = document_squares.unbind(1)
        scales = ADVERSARIAL_EPSILON * (embedding_squares / gradient_squares.clamp(min=1e-30)).sqrt()
        return (gradient * scales[arrays.document_indices, None]).to(self.encoder.activation_dtype)
