"""A warm start against a full retraining, after a corpus gains a tenth more documents and a branch of its taxonomy."""

import time
from collections import Counter
from typing import Any

import pyarrow as pa

from benchmarks import harness, inputs
from benchmarks.harness import Options, Row
from hgclr_dist import Classifier, Config, evaluate, prepare, train
from hgclr_dist.data.corpus import read_corpus
from hgclr_dist.data.hashing import compute_stable_hash

BRANCH_FRACTION = 0.05  # The new branch is the top-level label whose fraction of the documents is nearest to this.
OLD_DOCUMENTS_PER_NEW_DOCUMENT = 10


def compare_retraining(options: Options) -> list[Row]:
    """Run the `retraining` suite."""
    documents = _read_documents(options)
    branch = _select_branch(documents)
    old_documents = [document for document in documents if not _is_new(document, branch)]
    new_documents = [document for document in documents if _is_new(document, branch)]
    model_settings = {"encoder": options.encoder, "max_tokens": options.tokens}
    dataset_config = Config.load(out=inputs.get_scratch_path(options).url, model=model_settings)

    def build_run_config(init_from: str | None = None) -> Config:
        return Config.load(data=dataset_config.out, out=inputs.get_scratch_path(options).url, init_from=init_from)

    prepare(dataset_config, old_documents)
    old_config = build_run_config()
    harness.run_in_subprocess(train, old_config)
    prepare(dataset_config, new_documents, append=True)
    configs = {"full": build_run_config(), "warm": build_run_config(init_from=old_config.out)}
    rows = [
        {"name": name, "branch": branch} | harness.run_in_subprocess(_measure_run, config)
        for name, config in configs.items()
    ]
    return harness.add_ratios(rows, "seconds", rows[0], "relative_time")


def _read_documents(options: Options) -> inputs.Documents:
    """Return the source's documents with their splits, and with their labels as paths of names."""
    corpus = read_corpus(Config(), options.data)
    taxonomy = corpus.taxonomy
    return [
        document | {"labels": [taxonomy.get_name_path(label) for label in taxonomy.get_leaf_labels(document["labels"])]}
        for document in pa.concat_tables(corpus.read_tables()).to_pylist()
    ]


def _get_top_level_labels(document: dict[str, Any]) -> set[str]:
    return {path[0] for path in document["labels"]}


def _select_branch(documents: inputs.Documents) -> str:
    document_counts = Counter(label for document in documents for label in _get_top_level_labels(document))
    return min(
        sorted(document_counts), key=lambda label: abs(document_counts[label] / len(documents) - BRANCH_FRACTION)
    )


def _is_new(document: dict[str, Any], branch: str) -> bool:
    is_sampled = compute_stable_hash(document["id"]) % (OLD_DOCUMENTS_PER_NEW_DOCUMENT + 1) == 0
    return is_sampled or branch in _get_top_level_labels(document)


def _measure_run(config: Config) -> Row:
    start = time.perf_counter()
    result = train(config)
    seconds = time.perf_counter() - start
    scores = evaluate(Classifier.load(result.model), config.data)
    return {"seconds": seconds, "test_micro_f1": scores["micro_f1"], "test_macro_f1": scores["macro_f1"]}
