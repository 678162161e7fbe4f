"""The base class of encoders that read many sequences as one unpadded tensor."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hgclr_dist.encoder.backends import REFERENCE, ForwardContext
from hgclr_dist.encoder.layers import RotaryAngles
from hgclr_dist.encoder.layout import FILLER_LENGTH, LayoutArrays, order_rows
from hgclr_dist.runtime.ragged import Indices, Lengths, compute_position_ids
from hgclr_dist.runtime.transfer import PackedArrays
from hgclr_kernels import SequenceLayout, gather_rows


class _RowArrays[Array](NamedTuple):
    table_indices: Array
    position_ids: Array
    sequence_indices: Array


def has_pooling_layer(hf_model: Any) -> bool:
    """Return whether the model's last layer was added by `PackedEncoder.add_pooling_layer`."""
    return getattr(hf_model.config, "pooling_layer", False)


class PackedEncoder(nn.Module, ABC):
    """Runs a Hugging Face `...ForSequenceClassification` model on packed sequences, and shares its parameters.

    It returns only CLS states: the last hidden state of each sequence's first token. Attribute paths are the keys of
    checkpoint tensors, so renaming a submodule needs a migration.
    """

    word_embeddings: nn.Embedding
    layers: nn.ModuleList

    def __init__(self, hf_model: Any, max_tokens: int) -> None:
        super().__init__()
        self.hidden_size: int = hf_model.config.hidden_size
        self.max_tokens = max_tokens
        self.has_pooling_layer = has_pooling_layer(hf_model)
        self.head_transform: nn.Module = nn.Identity()
        """Maps CLS states to the input of the linear classifier."""
        self.backends = REFERENCE
        self.activation_dtype = torch.float32

    def forward(self, table: Tensor, lengths: Lengths, input_ids: Indices | None = None) -> Tensor:
        """Return the [sequences, hidden_size] CLS states of concatenated sequences, without dropout.

        Args:
            table: [tokens, hidden_size] token embeddings, or with `input_ids` the table to look them up in.
            lengths: [sequences], on the host.
            input_ids: [tokens], on the host: each token's row of `table`.
        """
        order = order_rows(lengths)
        table_indices = order.token_indices if input_ids is None else input_ids[order.token_indices]
        host_rows = _RowArrays(table_indices, compute_position_ids(order.lengths), order.sequence_indices)
        packed_arrays = PackedArrays.from_records(host_rows, order.build_arrays(), pin_memory=table.is_cuda)
        rows, layout_arrays = packed_arrays.to(table.device).unpack()
        context = self.create_context()
        token_embeddings = gather_rows(table, rows.table_indices, context.dtype, fused=self.backends.fused)
        cls_states = self.encode_rows(token_embeddings, None, rows.position_ids, layout_arrays, order.lengths, context)
        return gather_rows(cls_states, rows.sequence_indices, fused=self.backends.fused)

    def encode_rows(
        self,
        token_embeddings: Tensor,
        token_weights: Tensor | None,
        position_ids: Tensor,
        arrays: LayoutArrays[Tensor],
        lengths: Lengths,
        context: ForwardContext,
    ) -> Tensor:
        """Return [sequences, hidden_size] float32 CLS states. Rows and sequences are in the order of a `RowOrder`.

        Args:
            token_embeddings: [rows, hidden_size].
            token_weights: [rows, 1] factors for `token_embeddings`.
            position_ids: [rows].
            arrays: The result of `RowOrder.build_arrays`, on the device.
            lengths: `RowOrder.lengths`, on the host.
            context: The result of `create_context`.
        """
        layout = SequenceLayout(lengths, arrays.cu_seqlens, arrays.tiles, max(self.max_tokens, FILLER_LENGTH))
        hidden, angles = self.embed_inputs(token_embeddings, token_weights, position_ids, context)
        residual = hidden
        for layer in self.layers:
            cls_indices = arrays.cls_indices if layer is self.layers[-1] else None
            hidden, residual = layer(hidden, residual, layout, cls_indices, angles, context)
        return self.finalize_states(hidden, residual)

    def create_context(self, dropout_seed: Tensor | None = None, first_site: int = 0) -> ForwardContext:
        """Return the context of one forward pass. It applies dropout only in training mode, and with `dropout_seed`."""
        return ForwardContext(self.backends, self.activation_dtype, dropout_seed if self.training else None, first_site)

    def get_high_lr_parameters(self) -> list[Tensor]:
        """Return the parameters trained at `train.boost` times the encoder's learning rate.

        They are the word embeddings, whose gradients are sparse, and the pooling layer's query and key projections.
        """
        parameters: list[Tensor] = [self.word_embeddings.weight]
        if self.has_pooling_layer:
            for name in ("query", "key"):
                parameters += self.layers[-1].get_submodule(name).parameters()
        return parameters

    @abstractmethod
    def embed_inputs(
        self, token_embeddings: Tensor, token_weights: Tensor | None, position_ids: Tensor, context: ForwardContext
    ) -> tuple[Tensor, RotaryAngles]:
        """Return the first layer's [rows, hidden_size] input, and the rotary angles if the layers use them."""

    def finalize_states(self, hidden: Tensor, residual: Tensor) -> Tensor:
        """Return float32 CLS states from the last layer's two outputs."""
        return hidden.float()

    @classmethod
    def add_pooling_layer(cls, hf_model: Any) -> None:
        """Append a layer that pools all tokens into the CLS state. By default an architecture gets none."""

    @staticmethod
    @abstractmethod
    def apply_head(hf_model: Any, cls_states: Tensor) -> Tensor:
        """Return the [sequences, labels] logits of the Hugging Face model's classification head."""

    @staticmethod
    @abstractmethod
    def write_linear_head(hf_model: Any, weight: Tensor, bias: Tensor) -> None:
        """Make the Hugging Face model's head compute `head_transform(cls_states) @ weight.T + bias`."""

    @staticmethod
    @abstractmethod
    def read_linear_head(hf_model: Any) -> tuple[Tensor, Tensor]:
        """Return the weight and the bias that `write_linear_head` stored."""
