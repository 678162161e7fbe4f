import pytest

from hgclr_dist.training.optimizer import build_optimizer, get_default_learning_rate
from tests.training.builders import build_model_and_loader


@pytest.mark.parametrize(
    ("batch_size", "hidden_size", "expected"), [(32, 384, 1e-4), (128, 768, 1e-4), (4096, 384, 5e-4), (32, 64, 2e-4)]
)
def test_default_learning_rate_scales_with_batch_and_hidden_size(batch_size, hidden_size, expected):
    assert get_default_learning_rate(batch_size, hidden_size) == pytest.approx(expected)


def test_optimizer_assigns_each_parameter_its_learning_rate(base_config):
    config = base_config.with_overrides(train={"learning_rate": 1, "boost": 3, "head_learning_rate": 5})
    model, _ = build_model_and_loader(config)
    groups = build_optimizer(model, config.train).param_groups
    learning_rates = {parameter: group["lr"] for group in groups for parameter in group["params"]}
    high_lr_prefixes = ("encoder.word_embeddings.", "encoder.layers.2.query.", "encoder.layers.2.key.")
    for name, parameter in model.named_parameters():
        encoder_learning_rate = 3 if name.startswith(high_lr_prefixes) else 1
        assert learning_rates[parameter] == (encoder_learning_rate if name.startswith("encoder.") else 5), name
