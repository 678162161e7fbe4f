"""A real pretrained encoder, on real abstracts."""

from pathlib import Path

import pytest

from hgclr_dist import Classifier, Config, evaluate
from tests.support.workers import run_on_workers, train_under_torchrun

CORPUS = Path(__file__).parents[2] / "shared/data/wos-sample"


@pytest.mark.skipif(not CORPUS.is_dir(), reason="needs the Web of Science sample beside the repository")
def test_train_with_defaults_on_two_workers_learns(tmp_path):
    model = {"encoder": "google/bert_uncased_L-2_H-128_A-2", "max_tokens": 48}
    config = Config.load(data=CORPUS, out=tmp_path, model=model, train={"max_epochs": 1})
    run_on_workers(2, train_under_torchrun, config)
    scores = evaluate(Classifier.load(tmp_path), CORPUS)
    assert scores["documents"] == 1493
    assert scores["micro_f1"] > 0.4
