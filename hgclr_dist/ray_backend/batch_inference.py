"""Predicts on Ray Data. Each finished block is stored as a part file, so that an interrupted command can resume."""

import hashlib
import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypedDict

from hgclr_dist.artifacts.model_metadata import MODEL_FORMAT, ModelMetadata, find_model_directory
from hgclr_dist.config.schema import ClusterConfig, Precision, Source
from hgclr_dist.errors import UserError
from hgclr_dist.inference.classifier import Classifier
from hgclr_dist.inference.prediction_writers import predict_blocks, read_text_blocks, write_predictions
from hgclr_dist.ray_backend.connection import connect_to_ray
from hgclr_dist.runtime.environment import override_environment
from hgclr_dist.sources.reader import DocumentReader, DocumentSource
from hgclr_dist.storage.path import TEMPORARY_SUFFIX, StoragePath

PART_SUFFIX = ".part"


@dataclass(frozen=True)
class PredictionRequest:
    """Everything that a process needs to read the documents and load the model."""

    model: str
    documents: DocumentSource
    source: Source
    device: str = "auto"
    precision: Precision = "auto"
    min_confidence: float = 0

    def create_reader(self) -> DocumentReader:
        """Return a reader whose defaults are the source settings that the model was trained with."""
        metadata = ModelMetadata.read(find_model_directory(StoragePath(self.model)))
        return DocumentReader(self.documents, self.source, metadata.source, labeled=False)

    def load_classifier(self) -> Classifier:
        """Load the model."""
        return Classifier.load(self.model, self.device, self.precision, self.min_confidence)


class _BlockRow(TypedDict):
    """A row of the Ray dataset, which stands for one block of documents."""

    block_index: int
    part_name: str
    content: str
    """The JSON of the texts, and after inference of the predictions. It is empty if the part file exists."""
    user_error: str
    """An error travels as data, because Ray would log a traceback for an exception."""


def predict_on_ray(request: PredictionRequest, output_path: StoragePath, cluster: ClusterConfig) -> None:
    """Write the predictions for a request with absolute paths. Only this node reads the source and writes files.

    Raises:
        UserError: A document or the model is invalid, or the directory for part files is in use.
    """
    parts_directory = StoragePath(f"{output_path.url}.parts")
    existing_names = {path.name for path in parts_directory.list_directory()}
    if parts_directory.is_file() or not all(name.endswith((PART_SUFFIX, TEMPORARY_SUFFIX)) for name in existing_names):
        raise UserError(f"{parts_directory} is needed for part files, but has other content. Choose another --out.")
    part_names = {}
    # At a lower log level, Ray warns about the way in which Ray Data starts its actors.
    with override_environment({"RAY_BACKEND_LOG_LEVEL": "fatal"}), connect_to_ray(cluster):
        for row in _run_pipeline(request, existing_names, cluster):
            if row["user_error"]:
                raise UserError(row["user_error"])
            if row["content"]:
                (parts_directory / row["part_name"]).write_atomically(row["content"].encode())
            part_names[row["block_index"]] = row["part_name"]
    part_files = [parts_directory / part_names[block_index] for block_index in range(len(part_names))]
    write_predictions((json.loads(file.read_bytes()) for file in part_files), output_path)
    parts_directory.remove()


def _run_pipeline(request: PredictionRequest, existing_names: set[str], cluster: ClusterConfig) -> Iterator[_BlockRow]:
    """Return the rows of one reader task and a pool of inference actors, in any order."""
    import ray.data

    from hgclr_dist.ray_backend.resources import WorkerResources, get_local_node_selector

    resources = WorkerResources.from_cluster(cluster)
    actor_count = min(resources.max_workers, resources.count_capacity())
    if not actor_count:
        raise UserError(f"The cluster has no {resources.resource_name} for a worker.")
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    context.target_max_block_size = 1  # Each row is already a block of documents.
    text_rows = ray.data.from_items([0]).map_batches(
        _read_rows, fn_args=(request, existing_names), num_cpus=0, label_selector=get_local_node_selector()
    )
    actor_resources = {"num_gpus" if resources.uses_gpu else "num_cpus": resources.amount_per_worker}
    prediction_rows = text_rows.map(
        _InferenceActor,
        fn_constructor_args=(request,),
        compute=ray.data.ActorPoolStrategy(size=actor_count),
        **actor_resources,
    )
    return prediction_rows.iter_rows()


def _read_rows(_batch: Any, request: PredictionRequest, existing_names: set[str]) -> Iterator[dict[str, list[Any]]]:
    """Yield each block as a batch of one row.

    A part's name is a hash of the model, the options and the texts, so that another request never reuses the part.
    """
    try:
        metadata_bytes = (StoragePath(request.model) / MODEL_FORMAT.file_name).read_bytes()
        hash_prefix = metadata_bytes + f"{request.precision} {request.min_confidence}".encode()
        for block_index, block in enumerate(read_text_blocks(request.create_reader())):
            content = json.dumps(block)
            part_name = hashlib.sha256(hash_prefix + content.encode()).hexdigest() + PART_SUFFIX
            if part_name in existing_names:
                content = ""
            yield _to_batch(_BlockRow(block_index=block_index, part_name=part_name, content=content, user_error=""))
    except UserError as error:
        yield _to_batch(_BlockRow(block_index=-1, part_name="", content="", user_error=str(error)))


def _to_batch(row: _BlockRow) -> dict[str, list[Any]]:
    return {column: [value] for column, value in row.items()}


class _InferenceActor:
    """Loads the model on its first row, so that an error in loading also travels as data."""

    def __init__(self, request: PredictionRequest) -> None:
        self._request = request
        self._classifier: Classifier | None = None

    def __call__(self, row: _BlockRow) -> _BlockRow:
        if not row["content"]:
            return row
        try:
            if self._classifier is None:
                self._classifier = self._request.load_classifier()
            records = next(predict_blocks(self._classifier, [json.loads(row["content"])]))
        except UserError as error:
            return row | {"user_error": str(error)}
        return row | {"content": json.dumps(records)}
