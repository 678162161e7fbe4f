"""Selects the tokens of the positive view by scoring them against the labels."""

import pyarrow as pa
from torch import Tensor, nn

from hgclr_dist.config.schema import MethodConfig
from hgclr_dist.encoder.backends import ForwardContext
from hgclr_dist.model.label_encoder import LabelEncoder
from hgclr_dist.model.positive_views import PositiveView, ViewArrays, build_full_view, build_top_k_view
from hgclr_dist.taxonomy.graph import Taxonomy
from hgclr_kernels import apply_linear, select_tokens


class TokenSelector(nn.Module):
    """Keeps the tokens whose Gumbel-softmax over the labels assigns a high probability to the target labels.

    The score of token i for label j is (e_i W_Q) · (l_j W_K) / sqrt(d). Both projections are applied to the label, so
    their cost does not grow with the token count.
    """

    def __init__(
        self,
        taxonomy: Taxonomy,
        tokenized_names: pa.ListArray,
        hidden_size: int,
        method: MethodConfig,
        dropout_probability: float,
    ) -> None:
        super().__init__()
        self.label_encoder = LabelEncoder(taxonomy, tokenized_names, hidden_size, method, dropout_probability)
        self.key = nn.Linear(hidden_size, hidden_size, bias=False)
        self.query = nn.Linear(hidden_size, hidden_size, bias=False)

    def compute_keys(self, name_embeddings: Tensor, context: ForwardContext) -> Tensor:
        """Return [labels, hidden_size] keys, from the word embeddings of `label_encoder.name_input_ids`."""
        keys = self.label_encoder(name_embeddings, context).to(context.dtype)
        for projection in (self.key, self.query):
            keys = apply_linear(keys, [projection.weight], fused=context.backends.fused)
        return keys * keys.shape[1] ** -0.5

    def forward(
        self,
        token_embeddings: Tensor,
        label_keys: Tensor,
        arrays: ViewArrays[Tensor],
        method: MethodConfig,
        *,
        fused: bool,
    ) -> PositiveView:
        """Return the positive view for the documents' [tokens, hidden_size] embeddings. It keeps every CLS token."""
        weights, log_odds = select_tokens(
            token_embeddings,
            label_keys,
            arrays.targets,
            arrays.document_indices,
            arrays.token_seeds,
            method.threshold if method.view == "paper" else 0.0,
            method.gumbel_temperature,
            fused=fused,
        )
        weights = weights.masked_fill(arrays.is_cls, 1.0)
        if method.view == "paper":
            return build_full_view(weights)
        return build_top_k_view(weights, log_odds, arrays, fused=fused)
