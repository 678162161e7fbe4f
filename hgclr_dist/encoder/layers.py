"""Transformer layers over packed sequences. They hold a Hugging Face model's own modules, so the weights are shared.

A layer takes and returns two tensors, its input and the residual stream. That lets one operator perform each residual
addition together with the norm that follows it.
"""

from typing import Any, NamedTuple

from torch import Tensor, nn

from hgclr_dist.encoder.backends import ForwardContext
from hgclr_kernels import (
    SequenceLayout,
    add_and_normalize,
    apply_dropout,
    apply_gelu,
    apply_linear,
    apply_rotary,
    compute_attention,
    gather_rows,
)

RotaryAngles = dict[str, tuple[Tensor, Tensor]]
"""The [rows, head size / 2] cosines and sines of the rotary positions, by layer type."""


class DropoutProbabilities(NamedTuple):
    """The dropout probabilities of one layer."""

    attention: float
    attention_output: float
    mlp: float


def _apply_linears(
    inputs: Tensor, linears: list[nn.Linear], context: ForwardContext, *, with_bias: bool = True
) -> Tensor:
    """Return the outputs of `linears`, concatenated along the columns."""
    biases = [linear.bias for linear in linears if with_bias and linear.bias is not None]
    return apply_linear(inputs, [linear.weight for linear in linears], biases, fused=context.backends.fused_layers)


def _add_projection(
    inputs: Tensor,
    residual: Tensor,
    linear: nn.Linear,
    norm: nn.LayerNorm,
    dropout_probability: float,
    context: ForwardContext,
    *,
    pre_norm: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return `norm(residual + dropout(linear(inputs)))` and the residual stream."""
    return add_and_normalize(
        _apply_linears(inputs, [linear], context, with_bias=False),
        residual,
        norm,
        branch_bias=linear.bias,
        dropout=context.draw_dropout(dropout_probability),
        pre_norm=pre_norm,
        fused=context.backends.fused_layers,
    )


class Layer(nn.Module):
    """The base class of layers. The keywords of `modules` become attributes, and so keys of checkpoint tensors."""

    attention_out: nn.Linear
    attention_norm: nn.LayerNorm
    up: nn.Linear
    activation: nn.Module
    down: nn.Linear

    def __init__(
        self, head_count: int, activation_name: str, dropout: DropoutProbabilities, **modules: nn.Module
    ) -> None:
        super().__init__()
        self.head_count = head_count
        self.uses_gelu = activation_name == "gelu"
        self.dropout = dropout
        for name, module in modules.items():
            self.add_module(name, module)

    def _compute_mlp_activations(self, hidden: Tensor, context: ForwardContext, *, gated: bool) -> Tensor:
        outputs = _apply_linears(hidden, [self.up], context, with_bias=not self.uses_gelu)
        if self.uses_gelu:
            return apply_gelu(outputs, self.up.bias, gated=gated, fused=context.backends.fused_layers)
        if not gated:
            return self.activation(outputs)
        outputs, gates = outputs.chunk(2, dim=1)
        return self.activation(outputs) * gates


class PostNormLayer(Layer):
    """BERT's layer, in which a norm follows each residual addition."""

    query: nn.Linear
    key: nn.Linear
    value: nn.Linear
    out_norm: nn.LayerNorm

    def forward(
        self,
        hidden: Tensor,
        residual: Tensor,
        layout: SequenceLayout,
        cls_indices: Tensor | None,
        _angles: RotaryAngles,
        context: ForwardContext,
    ) -> tuple[Tensor, Tensor]:
        """Return the [rows, hidden_size] output and residual stream, or with `cls_indices` only those rows."""
        linears = [self.query, self.key, self.value]
        cls_queries = None
        if cls_indices is not None:
            linears = [self.key, self.value]
            residual = gather_rows(residual, cls_indices, fused=context.backends.fused)
            cls_queries = _apply_linears(residual, [self.query], context).unflatten(1, (self.head_count, -1))
        attention_output = compute_attention(
            _apply_linears(hidden, linears, context).unflatten(1, (len(linears), self.head_count, -1)),
            layout,
            cls_queries=cls_queries,
            dropout=context.draw_dropout(self.dropout.attention),
            backend=context.backends.attention,
        )
        hidden, residual = _add_projection(
            attention_output, residual, self.attention_out, self.attention_norm, self.dropout.attention_output, context
        )
        activations = self._compute_mlp_activations(hidden, context, gated=False)
        return _add_projection(activations, residual, self.down, self.out_norm, self.dropout.mlp, context)


class RotaryLayer(Layer):
    """ModernBERT's layer: pre-norm, with rotary positions, an optional sliding window and a gated MLP."""

    qkv: nn.Linear
    feed_norm: nn.LayerNorm
    """The norm before the MLP."""

    def __init__(self, hf_layer: Any, config: Any, layer_type: str) -> None:
        super().__init__(
            config.num_attention_heads,
            config.hidden_activation,
            DropoutProbabilities(config.attention_dropout, config.attention_dropout, config.mlp_dropout),
            attention_norm=hf_layer.attn_norm,
            qkv=hf_layer.attn.Wqkv,
            attention_out=hf_layer.attn.Wo,
            feed_norm=hf_layer.mlp_norm,
            up=hf_layer.mlp.Wi,
            activation=hf_layer.mlp.act,
            down=hf_layer.mlp.Wo,
        )
        self.layer_type = layer_type
        self.window = config.local_attention // 2 if layer_type == "sliding_attention" else None

    def forward(
        self,
        hidden: Tensor,
        residual: Tensor,
        layout: SequenceLayout,
        cls_indices: Tensor | None,
        angles: RotaryAngles,
        context: ForwardContext,
    ) -> tuple[Tensor, Tensor]:
        """Return the MLP's [rows, hidden_size] output and the residual stream, or with `cls_indices` only those rows.

        The next norm adds the two.
        """
        fused = context.backends.fused_layers
        # The first layer has no attention norm, and both of its inputs are the embeddings.
        if isinstance(self.attention_norm, nn.LayerNorm):
            hidden, residual = add_and_normalize(hidden, residual, self.attention_norm, pre_norm=True, fused=fused)
        projections = _apply_linears(hidden, [self.qkv], context).unflatten(1, (3, self.head_count, -1))
        projections = apply_rotary(projections, *angles[self.layer_type], fused=fused)
        cls_queries = None
        if cls_indices is not None:
            queries, projections = projections.split([1, 2], dim=1)
            residual = gather_rows(residual, cls_indices, fused=context.backends.fused)
            cls_queries = gather_rows(queries.flatten(1), cls_indices, fused=context.backends.fused)
            cls_queries = cls_queries.unflatten(1, (self.head_count, -1))
        attention_output = compute_attention(
            projections,
            layout,
            cls_queries=cls_queries,
            window=self.window,
            dropout=context.draw_dropout(self.dropout.attention),
            backend=context.backends.attention,
        )
        hidden, residual = _add_projection(
            attention_output,
            residual,
            self.attention_out,
            self.feed_norm,
            self.dropout.attention_output,
            context,
            pre_norm=True,
        )
        activations = self._compute_mlp_activations(hidden, context, gated=True)
        activations = apply_dropout(activations, context.draw_dropout(self.dropout.mlp), fused=fused)
        return _apply_linears(activations, [self.down], context), residual
