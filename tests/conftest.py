import os
from dataclasses import replace

import pytest
import torch

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime.interpreter import interpreter_builder

    # The interpreter spends a third of its time on overflow checks, whose results it discards outside debug mode.
    interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)

import hgclr_dist
from hgclr_dist import Config
from tests.support import samples


@pytest.fixture(scope="session")
def encoders(tmp_path_factory):
    """The directory of a tiny encoder of each model type, with random weights."""
    root = tmp_path_factory.mktemp("encoders")
    return {name: str(samples.write_encoder(root / name, name)) for name in samples.MODEL_TYPES}


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """A directory with train.jsonl, dev.jsonl and test.jsonl."""
    return samples.write_corpus(tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="session")
def dataset(tmp_path_factory, source, encoders):
    output_directory = tmp_path_factory.mktemp("dataset")
    return hgclr_dist.prepare(Config.load(data=source, out=output_directory, model={"encoder": encoders["bert"]}))


@pytest.fixture(scope="session")
def base_config(dataset, encoders):
    """Settings under which the tiny BERT learns the corpus's keywords in a few seconds."""
    return Config.load(
        data=dataset.directory.url,
        model={"encoder": encoders["bert"]},
        method={"swap_weight": 1},
        train={
            "head_start": False,
            "batch_size": 16,
            "learning_rate": 3e-3,
            "head_learning_rate": 1e-2,
            "warmup_steps": 5,
            "max_epochs": 10,
        },
        cluster={"device": "cpu"},
    )


@pytest.fixture
def config(base_config, tmp_path):
    return base_config.with_overrides(out=tmp_path / "run")


@pytest.fixture(scope="session")
def trained_run(base_config, source, tmp_path_factory):
    """A finished run's directory. It is evaluated late, since the first model that is perfect on dev is underfit."""
    output_directory = tmp_path_factory.mktemp("trained")
    schedule = {"max_epochs": 15, "eval_every": 150}
    hgclr_dist.train(base_config.with_overrides(data=source, out=output_directory, train=schedule))
    return output_directory
