"""The paper's equations in float64: padded, in two passes of a Hugging Face model, with loops over label pairs.

`weights` maps the parameter names of an `HgclrModel` to float64 tensors.
"""

import math

import torch
from torch.nn.functional import binary_cross_entropy_with_logits, cosine_similarity, layer_norm
from torch.nn.utils.rnn import pad_sequence

from hgclr_dist.model.positive_views import compute_token_seeds
from hgclr_kernels.hashing import compute_gumbel_noise

HEAD_COUNT = 8
LABEL_ENCODER = "token_selector.label_encoder"
GRAPH_ENCODER = f"{LABEL_ENCODER}.graph_encoder"


def apply_linear(weights, name, inputs):
    return inputs @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]


def compute_label_states(weights, word_table, label_paths, name_tokens):
    """L = LayerNorm(softmax(scores + bias) V + F)."""
    name_means = torch.stack([word_table[name].mean(0) for name in name_tokens])
    features = weights[f"{LABEL_ENCODER}.label_embeddings"] + name_means
    bias = torch.zeros(len(label_paths), len(label_paths), dtype=torch.float64)
    for row, row_path in enumerate(label_paths):
        for column, column_path in enumerate(label_paths):
            edges = sorted(set(row_path) ^ set(column_path))  # A label's index identifies the edge above it.
            edge_term = weights[f"{GRAPH_ENCODER}.edge_bias"][edges].mean() if edges else 0
            bias[row, column] = weights[f"{GRAPH_ENCODER}.spatial_bias"][len(edges)] + edge_term
    head_weights = [weight.chunk(HEAD_COUNT) for weight in weights[f"{GRAPH_ENCODER}.qkv.weight"].chunk(3)]
    head_outputs = []
    for query, key, value in zip(*head_weights, strict=True):
        scores = (features @ query.T) @ (features @ key.T).T / math.sqrt(len(query))
        head_outputs.append((scores + bias).softmax(1) @ (features @ value.T))
    norm_weight = weights[f"{GRAPH_ENCODER}.norm.weight"]
    return layer_norm(torch.cat(head_outputs, 1) + features, features.shape[1:], norm_weight)


def compute_target_probabilities(weights, method, embeddings, label_states, targets, seeds):
    """P_i: the sum over the target labels of the Gumbel-softmax of A_i."""
    keys = label_states @ weights["token_selector.key.weight"].T
    scores = (embeddings @ weights["token_selector.query.weight"]) @ keys.T / math.sqrt(embeddings.shape[2])
    document_indices, position_ids = torch.cartesian_prod(*map(torch.arange, embeddings.shape[:2])).T
    token_seeds = compute_token_seeds(torch.from_numpy(seeds), document_indices, position_ids)
    noise = compute_gumbel_noise(token_seeds, len(keys), torch.float64).view(scores.shape)
    return (((scores + noise) / method.gumbel_temperature).softmax(2) * targets[:, None]).sum(2)


def select_view(method, probabilities, mask):
    """Return the positive view's token weights and its attention mask."""
    is_cls = torch.arange(mask.shape[1]) == 0
    token_weights = torch.where(is_cls, 1, probabilities + (1 - probabilities).detach())
    if method.view == "paper":
        return token_weights * (is_cls | (probabilities > method.threshold)), mask
    # Masking a token in attention is equivalent to omitting it.
    priorities = probabilities.masked_fill(is_cls, 2).masked_fill(~mask, -1)
    ranks = priorities.argsort(descending=True, stable=True).argsort()
    return token_weights, ranks < (mask.sum(1, keepdim=True) * method.keep_share).ceil()


def compute_cls_states(hf_model, embeddings, token_weights, mask):
    base_model = hf_model.base_model
    token_weights = token_weights[..., None]
    if hf_model.config.model_type != "modernbert":
        return base_model(inputs_embeds=embeddings * token_weights, attention_mask=mask).last_hidden_state[:, 0]
    # The sliding window counts only unmasked tokens, so those move to the front and keep their position ids.
    position_ids = (~mask).argsort(stable=True)
    indices = torch.arange(len(mask))[:, None], position_ids
    with base_model.embeddings.register_forward_hook(lambda _module, _inputs, output: output * token_weights[indices]):
        output = base_model(inputs_embeds=embeddings[indices], attention_mask=mask[indices], position_ids=position_ids)
    return output.last_hidden_state[:, 0]


def compute_classification_loss(hf_model, weights, method, cls_states, targets):
    """The mean over the rows of BCE or ZLPR."""
    if hf_model.config.model_type == "modernbert":
        cls_states = hf_model.head(cls_states)
    logits = apply_linear(weights, "classifier", cls_states)
    if method.loss == "bce":
        return binary_cross_entropy_with_logits(logits, targets)
    negative_sums = (logits.exp() * (1 - targets)).sum(1)
    positive_sums = ((-logits).exp() * targets).sum(1)
    return ((1 + negative_sums).log() + (1 + positive_sums).log()).mean()


def compute_nt_xent(projections, temperature):
    """The mean over 2N projections, of which i and i + N are a pair."""
    losses = []
    for index, projection in enumerate(projections):
        similarities = (cosine_similarity(projection[None], projections) / temperature).exp()
        positive = similarities[(index + len(projections) // 2) % len(projections)]
        losses.append(-(positive / (similarities.sum() - similarities[index])).log())
    return torch.stack(losses).mean()


def compute_hgclr_loss(hf_model, weights, method, label_paths, name_tokens, batch):
    """The classification losses of both views, plus lambda times NT-Xent."""
    word_table = hf_model.get_input_embeddings().weight
    input_ids = pad_sequence(batch.input_ids.split(batch.lengths.tolist()), batch_first=True)
    mask = torch.arange(input_ids.shape[1]) < torch.from_numpy(batch.lengths)[:, None]
    embeddings = word_table[input_ids]
    targets = batch.targets.double()

    label_states = compute_label_states(weights, word_table, label_paths, name_tokens)
    probabilities = compute_target_probabilities(weights, method, embeddings, label_states, targets, batch.seeds)
    document_states = compute_cls_states(hf_model, embeddings, mask, mask)
    view_states = compute_cls_states(hf_model, embeddings, *select_view(method, probabilities, mask))

    document_loss = compute_classification_loss(hf_model, weights, method, document_states, targets)
    view_loss = compute_classification_loss(hf_model, weights, method, view_states, targets)
    hidden = apply_linear(weights, "projection_head.input_layer", torch.cat([document_states, view_states])).relu()
    projections = apply_linear(weights, "projection_head.output_layer", hidden)
    contrastive_loss = compute_nt_xent(projections, method.temperature)
    return document_loss + method.view_weight * view_loss + method.contrast_weight * contrastive_loss


def compute_synthetic_loss(hf_model, weights, method, sequences):
    """The sum of the classification losses of (token ids, label indices) pairs, each encoded on its own."""
    total = 0
    for input_ids, labels in sequences:
        cls_state = hf_model.base_model(torch.tensor([input_ids])).last_hidden_state[:, 0]
        targets = torch.zeros_like(weights["classifier.bias"]).index_fill(0, torch.tensor(labels), 1)
        total = total + compute_classification_loss(hf_model, weights, method, cls_state, targets[None])
    return total
