"""Scores a TF-IDF baseline on a single-path corpus: python demo/tfidf.py DIRECTORY. It needs scikit-learn."""

import sys

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

from hgclr_dist.artifacts.records import Scores
from hgclr_dist.data.batch import encode_multi_hot
from hgclr_dist.data.corpus import build_corpus
from hgclr_dist.evaluation.metrics import ThresholdSweep
from hgclr_dist.inference.decoding import LabelDecoder
from hgclr_dist.reporting.console import build_score_table, create_console
from hgclr_dist.sources.reader import DocumentReader

UNTRAINED_LABEL_LOGIT = -9


def evaluate_tfidf(source: str) -> Scores:
    """Fit a linear SVM for each label on the train split, and score the best paths on the test split."""
    corpus = build_corpus(DocumentReader(source), None)
    label_count = len(corpus.taxonomy)
    documents = pa.concat_tables(corpus.read_tables())
    train_documents = documents.filter(pc.field("split") == "train")
    test_documents = documents.filter(pc.field("split") == "test")

    train_targets = encode_multi_hot(train_documents["labels"], label_count)
    is_trained = train_targets.any(axis=0)
    model = make_pipeline(TfidfVectorizer(sublinear_tf=True), OneVsRestClassifier(LinearSVC(random_state=0)))
    model.fit(train_documents["text"].to_pylist(), train_targets[:, is_trained])

    logits = np.full((len(test_documents), label_count), UNTRAINED_LABEL_LOGIT, np.float32)
    logits[:, is_trained] = model.decision_function(test_documents["text"].to_pylist())
    sweep = ThresholdSweep(label_count, [0])
    sweep.add(logits, encode_multi_hot(test_documents["labels"], label_count), LabelDecoder(corpus.taxonomy, []))
    return sweep.compute_scores(corpus.taxonomy, "test")


if __name__ == "__main__":
    create_console("stdout").print(build_score_table(evaluate_tfidf(sys.argv[1]), "TF-IDF, test"))
