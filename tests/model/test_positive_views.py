import numpy as np
import torch

from hgclr_dist.config.schema import MethodConfig
from hgclr_dist.model.positive_views import ViewArrays, build_random_view, build_view_arrays
from tests.model.small_model import build_small_batch


def test_random_view_keeps_same_tokens_when_compact_or_zeroed():
    batch = build_small_batch()
    compact_method = MethodConfig(positives="random", view="compact", keep_share=0.4)
    arrays = ViewArrays(*map(torch.from_numpy, build_view_arrays(batch, compact_method)))
    token_indices = build_random_view(arrays, compact_method).token_indices
    zeroed_view = build_random_view(arrays, compact_method.model_copy(update={"view": "paper"}))
    assert token_indices.tolist() == zeroed_view.weights.nonzero()[:, 0].tolist()
    assert arrays.document_indices[token_indices].bincount().tolist() == np.ceil(0.4 * batch.lengths).tolist()
    assert zeroed_view.weights[arrays.is_cls].all()
