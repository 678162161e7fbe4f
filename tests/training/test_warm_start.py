from pathlib import Path

import numpy as np
import pytest
import torch

from hgclr_dist import Classifier, UserError, train
from tests.support import samples
from tests.training.builders import load_newest_checkpoint

OLD_TAXONOMY = "id,parent,name\na,,animal\np,,plant\n0,a,cat\n1,a,dog\n2,a,other\n3,p,oak\n"
NEW_TAXONOMY = "id,parent,name\nA,,stone\n3,p,rose\np,,plant\na,,animal\n4,A,other\n1,p,dog\n0,a,cat\n"
SHARED_LABEL_IDS = ["a", "p", "0", "1", "3"]
INITIALIZE_ONLY = {"max_steps": 1, "learning_rate": 1e-12, "head_learning_rate": 1e-12, "head_start": True}


def generate_documents(label_ids):
    """Return documents whose label id is the index of their path in `samples.PATHS`."""
    ids_by_path = {" > ".join(path): str(index) for index, path in enumerate(samples.PATHS)}
    documents = samples.generate_documents(200, label_paths=samples.PATHS[:5])
    documents = [document | {"labels": [ids_by_path[document["labels"][0]]]} for document in documents]
    return [document for document in documents if document["labels"][0] in label_ids]


def compute_logits_by_label_id(run_directory):
    classifier = Classifier.load(run_directory, "cpu")
    texts = [document["text"] for document in generate_documents(set("01234"))]
    logits = classifier.compute_logits(classifier.tokenizer.encode(texts))
    return {label.id: column for label, column in zip(classifier.metadata.taxonomy.labels, logits.T, strict=True)}


@pytest.mark.parametrize(
    ("model_type", "pooling"), [*((model_type, "attention") for model_type in samples.MODEL_TYPES), ("bert", "first")]
)
def test_warm_start_with_changed_taxonomy_preserves_shared_labels(
    config, encoders, tmp_path, capfd, model_type, pooling
):
    (tmp_path / "old.csv").write_text(OLD_TAXONOMY)
    (tmp_path / "new.csv").write_text(NEW_TAXONOMY)
    old_config = config.with_overrides(
        out=tmp_path / "old",
        taxonomy=tmp_path / "old.csv",
        model={"encoder": encoders[model_type], "pooling": pooling},
        train={"max_steps": 12},
    )
    new_config = config.with_overrides(
        init_from=old_config.out, taxonomy=tmp_path / "new.csv", model={"encoder": None}, train=INITIALIZE_ONLY
    )
    train(old_config, generate_documents(set("0123")))
    train(new_config, generate_documents(set("0134")))

    old_logits = compute_logits_by_label_id(old_config.out)
    new_logits = compute_logits_by_label_id(new_config.out)
    for label_id in SHARED_LABEL_IDS:
        np.testing.assert_allclose(new_logits[label_id], old_logits[label_id], atol=2e-4)
    stderr = capfd.readouterr().err
    assert "added: 2 (stone; stone > other)\nLabels removed: 1 (animal > other)" in stderr
    assert "renamed: 1 (plant > oak to rose)\nLabels moved: 1 (animal > dog to plant > dog)" in stderr

    old_weights = load_newest_checkpoint(old_config.out)[1]["weights"]
    new_weights = load_newest_checkpoint(new_config.out)[1]["weights"]
    for name in ("graph_encoder.qkv.weight", "graph_encoder.spatial_bias"):
        name = f"token_selector.label_encoder.{name}"
        torch.testing.assert_close(new_weights[name], old_weights[name])
    old_rows = [list(old_logits).index(label_id) for label_id in SHARED_LABEL_IDS]
    new_rows = [list(new_logits).index(label_id) for label_id in SHARED_LABEL_IDS]
    for name in ("label_embeddings", "graph_encoder.edge_bias"):
        name = f"token_selector.label_encoder.{name}"
        torch.testing.assert_close(new_weights[name][new_rows], old_weights[name][old_rows])


def test_warm_start_from_exported_model_learns_new_branch(config, trained_run):
    label_paths = [*samples.PATHS, ("top0", "leaf0"), ("top0", "leaf1")]
    documents = list(samples.generate_documents(600, label_paths=label_paths))
    config = config.with_overrides(
        init_from=trained_run / "model", model={"encoder": None}, train={"max_epochs": None, "head_start": True}
    )
    assert train(config, documents).scores["macro_f1"] > 0.97
    with pytest.raises(UserError, match="Choose a new directory"):
        train(config.with_overrides(init_from=Path(config.out, "model")))
