"""Converts what earlier releases stored to the current formats. No other module knows the earlier formats.

Migrations run in memory when a file is read, and never rewrite it.
"""

import re
from typing import Any

from hgclr_dist.artifacts.manifest import Fields

# Version 1 had no column settings: it read the untrimmed column `text`, and no split column.
_VERSION_1_SOURCE = {"text": ["text"], "split": "", "trim": False}

_RELEASE_0_1_DEFAULTS = {
    "model.pooling": "first",
    "model.attention_dropout": True,
    "method.keep_share": 0.25,
    "method.view_weight": 1,
    "method.name_share": 0,
    "method.contrast_weight": 0.3,
    "train.boost": 1,
}
_RELEASE_0_2_DEFAULTS = {"method.swap_weight": 0}

_VERSION_1_TENSOR_PREFIXES = {  # The first match applies.
    r"encoder\.words": "encoder.word_embeddings",
    r"encoder\.places": "encoder.position_embeddings",
    r"encoder\.types": "encoder.token_type_embeddings",
    r"encoder\.norm": "encoder.embedding_norm",
    r"encoder\.neck": "encoder.head_transform",
    r"encoder\.layers\.(\d+)\.parts": r"encoder.layers.\1",
    r"guide\.labels\.embedding": "token_selector.label_encoder.label_embeddings",
    r"guide\.labels\.graph\.spatial": "token_selector.label_encoder.graph_encoder.spatial_bias",
    r"guide\.labels\.graph\.edges": "token_selector.label_encoder.graph_encoder.edge_bias",
    r"guide\.labels\.graph": "token_selector.label_encoder.graph_encoder",
    r"guide": "token_selector",
    r"project_in": "projection_head.input_layer",
    r"project_out": "projection_head.output_layer",
}


def migrate_dataset(version: int, fields: Fields) -> Fields:
    """Return the current fields of a dataset manifest."""
    if version > 1:
        return fields
    unrecorded_fields: Fields = {"labelling": None, "lengths": None, "shared": None, "notes": []}
    return fields | unrecorded_fields | {"source": _VERSION_1_SOURCE | fields["source"]}


def migrate_model(version: int, fields: Fields) -> Fields:
    """Return the current fields of a model's metadata."""
    return fields if version > 1 else fields | {"source": _VERSION_1_SOURCE | fields["source"]}


def _get_changed_defaults(signature: Fields) -> dict[str, Any]:
    """Identify the release that wrote a resume signature by the settings that it lacks."""
    defaults: dict[str, Any] = {}
    if "model.pooling" not in signature:
        defaults |= _RELEASE_0_1_DEFAULTS
    if "method.swap_weight" not in signature:
        defaults |= _RELEASE_0_2_DEFAULTS
    return defaults


def _migrate_signature(signature: Fields) -> Fields:
    return {"init_from": None} | _get_changed_defaults(signature) | signature


def migrate_run(version: int, fields: Fields) -> Fields:
    """Return the current fields of a run manifest."""
    if version > 2 or not fields["identity"]:  # A run has no signature until its source is prepared.
        return fields
    signature = _migrate_signature(fields["identity"])
    defaults = {name: signature[name] for name in _get_changed_defaults(fields["identity"])}
    # Up to version 2, max_steps did not replace the default limit of three epochs.
    return fields | {"identity": signature, "defaults": defaults, "implicit_max_epochs": 3}


def migrate_checkpoint(version: int, fields: Fields) -> Fields:
    """Return the current fields of a checkpoint manifest."""
    return fields if version > 1 else fields | {"identity": _migrate_signature(fields["identity"])}


def migrate_tensor_name(version: int, name: str) -> str:
    """Return the current name of a tensor in a checkpoint."""
    if version == 1:
        for pattern, replacement in _VERSION_1_TENSOR_PREFIXES.items():
            new_name, match_count = re.subn(rf"^{pattern}(?=\.|$)", replacement, name)
            if match_count:
                return new_name
    return name
