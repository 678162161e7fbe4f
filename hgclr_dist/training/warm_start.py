"""Initializes a model from a trained one, whose taxonomy may differ. `build_model` has already loaded its encoder."""

import torch
from torch import Tensor

from hgclr_dist.artifacts.checkpoint import load_checkpoint
from hgclr_dist.artifacts.run_directory import RunDirectory
from hgclr_dist.inference.classifier import Classifier
from hgclr_dist.model.hgclr import HgclrModel
from hgclr_dist.storage.path import StoragePath
from hgclr_dist.taxonomy.alignment import align_labels
from hgclr_dist.taxonomy.graph import Taxonomy
from hgclr_dist.training.checkpoint_writer import WEIGHTS_GROUP

INDEXED_BY_LABEL = (
    "classifier.weight",
    "classifier.bias",
    "token_selector.label_encoder.label_embeddings",
    "token_selector.label_encoder.graph_encoder.edge_bias",
)
INDEXED_BY_DISTANCE = "token_selector.label_encoder.graph_encoder.spatial_bias"


@torch.no_grad()
def load_initial_weights(model: HgclrModel, taxonomy: Taxonomy, init_from: StoragePath) -> Tensor:
    """Copy the classifier's rows for the shared labels, and from a run also the token selector and projection head.

    Args:
        model: The model to initialize.
        taxonomy: Its labels.
        init_from: A run or an exported model.

    Returns:
        A Boolean [labels] mask of the labels that the initial model also has.
    """
    initial_model = Classifier.load(init_from.url, device="cpu")
    weights = _load_unexported_weights(init_from)
    classifier_weight, classifier_bias = initial_model.encoder.read_linear_head(initial_model.hf_model)
    weights |= {"classifier.weight": classifier_weight, "classifier.bias": classifier_bias}
    alignment = align_labels(initial_model.metadata.taxonomy, taxonomy)
    old_labels = list(alignment.keys())
    new_labels = list(alignment.values())

    for name, parameter in model.named_parameters():
        if name not in weights:
            continue
        weight = weights[name].to(parameter)
        if name in INDEXED_BY_LABEL:
            parameter[new_labels] = weight[old_labels]
        elif name == INDEXED_BY_DISTANCE:
            distance_count = min(len(weight), len(parameter))
            parameter[:distance_count] = weight[:distance_count]
        elif weight.shape == parameter.shape:  # The shapes can differ if `method.graph` has changed.
            parameter.copy_(weight)

    is_inherited = torch.zeros(len(taxonomy), dtype=torch.bool)
    is_inherited[new_labels] = True
    return is_inherited.to(model.classifier.bias.device)


def _load_unexported_weights(path: StoragePath) -> dict[str, Tensor]:
    """Return the weights outside the encoder in a run's newest checkpoint, or none if `path` has no checkpoint."""
    loaded = load_checkpoint(RunDirectory(path).checkpoint_root, notify=lambda _: None)
    if loaded is None:
        return {}
    _, groups = loaded
    return {name: weight for name, weight in groups[WEIGHTS_GROUP].items() if not name.startswith("encoder.")}
