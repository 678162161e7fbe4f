"""The supported architectures, and how each stores a linear classifier in its Hugging Face head."""

import copy
from typing import Any, override

import torch
from torch import Tensor, nn

from hgclr_dist.encoder.backends import ForwardContext
from hgclr_dist.encoder.base import PackedEncoder
from hgclr_dist.encoder.layers import DropoutProbabilities, PostNormLayer, RotaryAngles, RotaryLayer
from hgclr_kernels import add_and_normalize, apply_dropout, gather_rows

TANH_INPUT_SCALE = 2.0**-12  # With this scale s, tanh(s * x) / s equals x to the precision of float32.
POOLING_GAINS = {"query": 0.0, "key": 1.0, "value": 8.0, "attention_out": 8.0, "down": 0.0}
"""Each projection of a new pooling layer is initialized to this multiple of the identity."""


def _set_linear_parameters(linear: nn.Linear, weight: Tensor, bias: Tensor) -> None:
    linear.load_state_dict({"weight": weight, "bias": bias})


class AbsolutePositionEncoder(PackedEncoder):
    """An encoder that adds learned position embeddings to the token embeddings, and normalizes the sum."""

    def __init__(self, hf_model: Any, max_tokens: int, embedding_dropout: float = 0.0) -> None:
        super().__init__(hf_model, max_tokens)
        embeddings = hf_model.base_model.embeddings
        self.word_embeddings = embeddings.word_embeddings
        self.position_embeddings = embeddings.position_embeddings
        self.token_type_embeddings = getattr(embeddings, "token_type_embeddings", None)
        self.embedding_norm = embeddings.LayerNorm
        self.embedding_dropout = embedding_dropout
        self.position_offset = 0

    @override
    def embed_inputs(
        self, token_embeddings: Tensor, token_weights: Tensor | None, position_ids: Tensor, context: ForwardContext
    ) -> tuple[Tensor, RotaryAngles]:
        fused = context.backends.fused
        position_table = self.position_embeddings.weight[self.position_offset :]
        hidden, _ = add_and_normalize(
            gather_rows(position_table, position_ids, token_embeddings.dtype, fused=fused),
            token_embeddings if token_weights is None else token_embeddings * token_weights,
            self.embedding_norm,
            branch_bias=None if self.token_type_embeddings is None else self.token_type_embeddings.weight[0],
            fused=fused,
        )
        return apply_dropout(hidden, context.draw_dropout(self.embedding_dropout), fused=fused), {}

    @classmethod
    @override
    @torch.no_grad()
    def add_pooling_layer(cls, hf_model: Any) -> None:
        """Append an ordinary layer, so that transformers can load the model, and initialize it to mean pooling.

        Zero queries make its attention uniform. The value and output projections scale the tokens' mean until the
        residual is negligible, and the MLP outputs zero. Training then learns the tokens' weights.
        """
        base_model = hf_model.base_model
        hf_layers = (base_model.encoder if hasattr(base_model, "encoder") else base_model.transformer).layer
        hf_layers.append(copy.deepcopy(hf_layers[-1]))
        hf_model.config.num_hidden_layers = len(hf_layers)
        hf_model.config.pooling_layer = True
        pooling_layer: Any = cls(hf_model, max_tokens=0).layers[-1]
        for name, gain in POOLING_GAINS.items():
            linear = pooling_layer.get_submodule(name)
            _set_linear_parameters(linear, gain * torch.eye(*linear.weight.shape), torch.zeros_like(linear.bias))
        pooling_layer.attention_norm.reset_parameters()
        pooling_layer.out_norm.reset_parameters()


class PackedBert(AbsolutePositionEncoder):
    """BERT. Its head is linear, tanh, linear, so a linear classifier is stored in the range where tanh is linear."""

    def __init__(self, hf_model: Any, max_tokens: int) -> None:
        config = hf_model.config
        super().__init__(hf_model, max_tokens, config.hidden_dropout_prob)
        dropout = DropoutProbabilities(
            attention=config.attention_probs_dropout_prob,
            attention_output=config.hidden_dropout_prob,
            mlp=config.hidden_dropout_prob,
        )
        self.layers = nn.ModuleList(
            PostNormLayer(
                config.num_attention_heads,
                config.hidden_act,
                dropout,
                query=hf_layer.attention.self.query,
                key=hf_layer.attention.self.key,
                value=hf_layer.attention.self.value,
                attention_out=hf_layer.attention.output.dense,
                attention_norm=hf_layer.attention.output.LayerNorm,
                up=hf_layer.intermediate.dense,
                activation=hf_layer.intermediate.intermediate_act_fn,
                down=hf_layer.output.dense,
                out_norm=hf_layer.output.LayerNorm,
            )
            for hf_layer in hf_model.base_model.encoder.layer
        )

    @staticmethod
    def _get_head_layers(hf_model: Any) -> tuple[nn.Linear, nn.Linear]:
        if hasattr(hf_model.classifier, "out_proj"):
            return hf_model.classifier.dense, hf_model.classifier.out_proj
        return hf_model.base_model.pooler.dense, hf_model.classifier

    @staticmethod
    @override
    def apply_head(hf_model: Any, cls_states: Tensor) -> Tensor:
        hidden_layer, output_layer = PackedBert._get_head_layers(hf_model)
        return output_layer(hidden_layer(cls_states).tanh())

    @staticmethod
    @override
    def write_linear_head(hf_model: Any, weight: Tensor, bias: Tensor) -> None:
        hidden_layer, output_layer = PackedBert._get_head_layers(hf_model)
        hidden_size = hidden_layer.in_features
        _set_linear_parameters(hidden_layer, TANH_INPUT_SCALE * torch.eye(hidden_size), torch.zeros(hidden_size))
        _set_linear_parameters(output_layer, weight / TANH_INPUT_SCALE, bias)

    @staticmethod
    @override
    def read_linear_head(hf_model: Any) -> tuple[Tensor, Tensor]:
        _, output_layer = PackedBert._get_head_layers(hf_model)
        return output_layer.weight * TANH_INPUT_SCALE, output_layer.bias


class PackedRoberta(PackedBert):
    """RoBERTa and its multilingual variants, whose positions start after the padding index."""

    def __init__(self, hf_model: Any, max_tokens: int) -> None:
        super().__init__(hf_model, max_tokens)
        self.position_offset = hf_model.config.pad_token_id + 1


class PackedDistilBert(AbsolutePositionEncoder):
    """DistilBERT. Its head is linear, ReLU, linear."""

    def __init__(self, hf_model: Any, max_tokens: int) -> None:
        config = hf_model.config
        super().__init__(hf_model, max_tokens, config.dropout)
        dropout = DropoutProbabilities(attention=config.attention_dropout, attention_output=0.0, mlp=config.dropout)
        self.layers = nn.ModuleList(
            PostNormLayer(
                config.n_heads,
                config.activation,
                dropout,
                query=hf_layer.attention.q_lin,
                key=hf_layer.attention.k_lin,
                value=hf_layer.attention.v_lin,
                attention_out=hf_layer.attention.out_lin,
                attention_norm=hf_layer.sa_layer_norm,
                up=hf_layer.ffn.lin1,
                activation=hf_layer.ffn.activation,
                down=hf_layer.ffn.lin2,
                out_norm=hf_layer.output_layer_norm,
            )
            for hf_layer in hf_model.base_model.transformer.layer
        )

    @staticmethod
    @override
    def apply_head(hf_model: Any, cls_states: Tensor) -> Tensor:
        return hf_model.classifier(hf_model.pre_classifier(cls_states).relu())

    @staticmethod
    @override
    def write_linear_head(hf_model: Any, weight: Tensor, bias: Tensor) -> None:
        """Shift the CLS state by the lower bound of the last LayerNorm's output, so that the ReLU is the identity."""
        last_norm = hf_model.base_model.transformer.layer[-1].output_layer_norm
        hidden_size = weight.shape[1]
        shift = (last_norm.weight.abs() * hidden_size**0.5 - last_norm.bias).detach().to(weight)
        _set_linear_parameters(hf_model.pre_classifier, torch.eye(hidden_size), shift)
        _set_linear_parameters(hf_model.classifier, weight, bias.double() - weight.double() @ shift.double())

    @staticmethod
    @override
    def read_linear_head(hf_model: Any) -> tuple[Tensor, Tensor]:
        weight = hf_model.classifier.weight
        shift = hf_model.pre_classifier.bias
        return weight, hf_model.classifier.bias.double() + weight.double() @ shift.double()


class PackedModernBert(PackedEncoder):
    """ModernBERT. Its head contains a LayerNorm, which has no inverse, so that part is trained as `head_transform`."""

    def __init__(self, hf_model: Any, max_tokens: int) -> None:
        super().__init__(hf_model, max_tokens)
        base_model = hf_model.base_model
        config = hf_model.config
        config.classifier_pooling = "cls"
        self.word_embeddings = base_model.embeddings.tok_embeddings
        self.embedding_norm = base_model.embeddings.norm
        self.embedding_dropout = config.embedding_dropout
        self.rotary_embedding = base_model.rotary_emb
        self.final_norm = base_model.final_norm
        self.head_transform = hf_model.head
        self.layer_types = sorted(set(config.layer_types))
        self.layers = nn.ModuleList(
            RotaryLayer(hf_layer, config, layer_type)
            for hf_layer, layer_type in zip(base_model.layers, config.layer_types, strict=True)
        )

    @override
    def embed_inputs(
        self, token_embeddings: Tensor, token_weights: Tensor | None, position_ids: Tensor, context: ForwardContext
    ) -> tuple[Tensor, RotaryAngles]:
        fused = context.backends.fused
        hidden, _ = add_and_normalize(token_embeddings, None, self.embedding_norm, fused=fused)
        if token_weights is not None:  # The norm is scale-invariant, so it would cancel weights applied before it.
            hidden = hidden * token_weights
        angles = {}
        for layer_type in self.layer_types:
            # The first argument only sets the dtype of the results. The two halves of each result are equal.
            cos, sin = self.rotary_embedding(self.embedding_norm.weight, position_ids[None], layer_type)
            half_size = cos.shape[2] // 2
            angles[layer_type] = cos[0, :, :half_size].contiguous(), sin[0, :, :half_size].contiguous()
        return apply_dropout(hidden, context.draw_dropout(self.embedding_dropout), fused=fused), angles

    @override
    def finalize_states(self, hidden: Tensor, residual: Tensor) -> Tensor:
        return self.final_norm(hidden.float() + residual)

    @staticmethod
    @override
    def apply_head(hf_model: Any, cls_states: Tensor) -> Tensor:
        return hf_model.classifier(hf_model.head(cls_states))

    @staticmethod
    @override
    def write_linear_head(hf_model: Any, weight: Tensor, bias: Tensor) -> None:
        _set_linear_parameters(hf_model.classifier, weight, bias)

    @staticmethod
    @override
    def read_linear_head(hf_model: Any) -> tuple[Tensor, Tensor]:
        return hf_model.classifier.weight, hf_model.classifier.bias


ENCODER_CLASSES: dict[str, type[PackedEncoder]] = {
    "bert": PackedBert,
    "roberta": PackedRoberta,
    "xlm-roberta": PackedRoberta,
    "camembert": PackedRoberta,
    "distilbert": PackedDistilBert,
    "modernbert": PackedModernBert,
}
"""By the `model_type` in config.json."""
