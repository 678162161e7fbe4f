import copy

import pytest
import torch

from hgclr_dist.config.schema import MethodConfig
from hgclr_dist.encoder import backends
from hgclr_dist.model import graph_encoders, hgclr
from hgclr_dist.model.losses import compute_contrastive_loss
from hgclr_kernels import Dropout
from tests.model import reference_model
from tests.model.small_model import (
    CLS,
    LABEL_COUNT,
    NAME_TOKENS,
    SEP,
    TAXONOMY,
    build_small_batch,
    build_small_model,
    list_synthetic_sequences,
)
from tests.support.samples import MODEL_TYPES


def compute_loss(model, batch):
    """Return the training loss on one worker, and the model's output."""
    output = model(batch)
    projections = output.projections
    contrastive_loss = compute_contrastive_loss(projections, projections, 0, model.method.temperature, fused=False)
    loss_sum = output.classification_loss + model.method.contrast_weight * contrastive_loss / 2
    return loss_sum / max(batch.document_count, 1), output


def compute_reference_gradients(hf_model, model, batch):
    """Return the reference model's float64 loss, and its gradients by parameter name."""
    method = model.method
    reference = copy.deepcopy(hf_model).double()
    reference.set_attn_implementation("sdpa")  # The eager implementation computes its softmax in float32.
    reference_parameters = dict(zip(hf_model.parameters(), reference.parameters(), strict=True))
    weights = {
        name: reference_parameters.get(parameter, parameter.detach().double().requires_grad_())
        for name, parameter in model.named_parameters()
    }
    loss = reference_model.compute_hgclr_loss(reference, weights, method, TAXONOMY.paths, NAME_TOKENS, batch)
    if method.name_share:
        assert method.name_share == 0.5  # This selects the seeds whose sign bit is 0.
        labels = [seed % LABEL_COUNT for seed in batch.seeds.tolist() if seed >= 0]
        names = [([CLS, *NAME_TOKENS[label], SEP], TAXONOMY.add_ancestors([label])) for label in labels]
        loss = loss + reference_model.compute_synthetic_loss(reference, weights, method, names) / batch.document_count
    if method.swap_weight:
        swapped_views = list_synthetic_sequences(model.input_builder.swap_sampler.sample_batch(batch))
        assert swapped_views
        swap_loss = reference_model.compute_synthetic_loss(reference, weights, method, swapped_views)
        loss = loss + method.swap_weight * swap_loss / batch.document_count
    loss.backward()
    return loss.item(), {name: weight.grad for name, weight in weights.items()}


def assert_matches_reference(encoder_directory, method):
    hf_model, model = build_small_model(encoder_directory, method)
    graphormer = model.token_selector.label_encoder.graph_encoder
    with torch.no_grad():
        for parameter in (graphormer.spatial_bias, graphormer.edge_bias, model.token_selector.query.weight):
            parameter.normal_()
    # Without labels all tokens tie, so the compact view has no unique result for that document.
    batch = build_small_batch([[7], [6, 2], [1], [] if method.view == "paper" else [0], [3]])
    expected_loss, expected_gradients = compute_reference_gradients(hf_model, model, batch)

    loss, output = compute_loss(model, batch)
    loss.backward()
    assert batch.document_count < output.kept_token_count < len(batch.input_ids)
    assert loss.item() == pytest.approx(expected_loss, abs=1e-5)
    gradients = {name: parameter.grad.double() for name, parameter in model.named_parameters()}
    torch.testing.assert_close(gradients, expected_gradients, atol=1e-5, rtol=0)
    for name, expected in expected_gradients.items():
        if not name.endswith("key.bias"):  # Softmax is invariant to it, so its gradient is rounding error.
            assert (gradients[name] - expected).norm() < 1e-3 * expected.norm(), name


@pytest.mark.parametrize(
    "settings",
    [
        {"view": "paper", "loss": "bce", "name_share": 0, "swap_weight": 0},
        {"view": "compact", "loss": "zlpr", "name_share": 0.5, "swap_weight": 0.6},
    ],
    ids=lambda settings: settings["view"],
)
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_model_loss_and_gradients_match_reference(encoders, model_type, settings):
    method = MethodConfig(threshold=0.25, contrast_weight=0.7, temperature=0.5, gumbel_temperature=0.8, **settings)
    assert_matches_reference(encoders[model_type], method)


def test_model_with_blocked_graphormer_matches_reference(encoders, monkeypatch):
    monkeypatch.setattr(graph_encoders, "BLOCK_PAIRS", 24)
    assert_matches_reference(encoders["bert"], MethodConfig(view="paper", loss="bce", threshold=0.25))


@pytest.mark.parametrize("settings", [{}, {"spatial": False}, {"edges": False}, {"graph": "gcn"}, {"graph": "gat"}])
@pytest.mark.parametrize("model_type", ["bert", "modernbert"])
def test_model_loads_parameters_only_state_strictly(encoders, model_type, settings):
    _, model = build_small_model(encoders[model_type], MethodConfig(**settings))
    result = model.load_state_dict(dict(model.named_parameters()), strict=False)
    assert not result.missing_keys
    assert not result.unexpected_keys


@pytest.mark.parametrize("positives", ["guided", "random", "dropout", "adversarial", "none"])
def test_dummy_sample_gives_zero_gradients_in_same_order_as_real_batch(encoders, positives):
    """ZeRO 2 reduces gradients in their order of arrival, which must be the same on a rank without documents."""
    _, model = build_small_model(encoders["bert"], MethodConfig(positives=positives, swap_weight=1), 0.1)
    arrivals = []
    for name, parameter in model.named_parameters():
        parameter.register_post_accumulate_grad_hook(lambda _, name=name: arrivals.append(name))
    compute_loss(model, build_small_batch())[0].backward()
    expected_order = arrivals.copy()
    assert sorted(expected_order) == sorted(dict(model.named_parameters()))

    arrivals.clear()
    model.zero_grad()
    loss, output = compute_loss(model, build_small_batch([]))
    loss.backward()
    assert arrivals == expected_order
    assert output.kept_token_count == 0
    assert not any(parameter.grad.any() for parameter in model.parameters())


def test_forward_with_precomputed_label_keys_gives_same_output(encoders):
    _, model = build_small_model(encoders["bert"], MethodConfig(view="paper", threshold=0.25), 0.3)
    inputs = model.input_builder.build_inputs(build_small_batch())
    torch.testing.assert_close(model(inputs, model.compute_label_keys(inputs)), model(inputs), atol=0, rtol=0)


def test_forward_uses_distinct_site_for_each_dropout_mask(encoders, monkeypatch):
    sites = []

    def record_dropout(probability, seed, site):
        sites.append(site)
        return Dropout(probability, seed, site)

    monkeypatch.setattr(backends, "Dropout", record_dropout)
    _, model = build_small_model(encoders["bert"], MethodConfig(), 0.1)
    model(build_small_batch())
    # Three in each layer, and one each for the embeddings, the Graphormer, the CLS states and the projection head.
    assert len(set(sites)) == len(sites) == 3 * len(model.encoder.layers) + 4


def test_dropout_view_differs_from_document_only_in_training_mode(encoders):
    _, model = build_small_model(encoders["bert"], MethodConfig(positives="dropout"), 0.1)
    batch = build_small_batch()
    projections = model(batch).projections
    assert (projections[0::2] - projections[1::2]).norm(dim=1).min() > 0.1
    projections = model.eval()(batch).projections
    torch.testing.assert_close(projections[0::2], projections[1::2])


def test_adversarial_view_increases_classification_loss(encoders, monkeypatch):
    _, model = build_small_model(encoders["bert"], MethodConfig(positives="adversarial"))
    batch = build_small_batch()
    losses = []
    for epsilon in (-0.01, 0, 0.01):
        monkeypatch.setattr(hgclr, "ADVERSARIAL_EPSILON", epsilon)
        losses.append(model(batch).classification_loss.item())
    assert losses[0] < losses[1] < losses[2]
