import json
from pathlib import Path

import pytest

from hgclr_dist.config.schema import ModelConfig
from hgclr_dist.encoder.loading import load_encoder
from hgclr_dist.errors import UserError
from tests.support.samples import write_encoder


@pytest.mark.parametrize(
    ("model_type", "config_overrides", "message"),
    [("mpnet", {}, "of type mpnet"), ("bert", {"is_decoder": True}, "different states on packed sequences")],
)
def test_load_encoder_rejects_unsupported_architecture(tmp_path, model_type, config_overrides, message):
    write_encoder(tmp_path, model_type, **config_overrides)
    with pytest.raises(UserError, match=f"my-encoder .*{message}"):
        load_encoder(tmp_path, "my-encoder", 64, ["a"])


def test_load_encoder_rejects_pickled_weights(tmp_path):
    write_encoder(tmp_path, "bert")
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match="Pickled weights are never loaded"):
        load_encoder(tmp_path, "my-encoder", 64, ["a"])


def test_load_encoder_rejects_missing_layer(tmp_path):
    config_file = write_encoder(tmp_path, "bert") / "config.json"
    config_file.write_text(json.dumps(json.loads(config_file.read_text()) | {"num_hidden_layers": 3}))
    with pytest.raises(UserError, match=r"layer\.2\..* is missing"):
        load_encoder(tmp_path, "my-encoder", 64, ["a"])


def test_load_encoder_without_new_labels_rejects_missing_head(encoders):
    with pytest.raises(UserError, match=r"classifier\.bias is missing"):
        load_encoder(Path(encoders["bert"]), "my-encoder", 64)


@pytest.mark.parametrize(
    ("settings", "attention_dropout", "other_dropout"),
    [({}, 0.0, 0.1), ({"attention_dropout": True}, 0.1, 0.1), ({"dropout": 0.3}, 0.3, 0.3), ({"dropout": 0}, 0, 0)],
)
def test_load_encoder_applies_dropout_settings(encoders, settings, attention_dropout, other_dropout):
    _, encoder = load_encoder(Path(encoders["bert"]), "bert", 64, ["a"], ModelConfig(**settings))
    assert {layer.dropout for layer in encoder.layers} == {(attention_dropout, other_dropout, other_dropout)}
    assert encoder.embedding_dropout == other_dropout
