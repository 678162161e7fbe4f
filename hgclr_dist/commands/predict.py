"""`hgclr predict`: runs inference in this process or on Ray."""

from dataclasses import replace

from hgclr_dist.artifacts.dataset import is_dataset
from hgclr_dist.artifacts.model_metadata import find_model_directory
from hgclr_dist.config.schema import ClusterConfig
from hgclr_dist.errors import UserError
from hgclr_dist.inference.prediction_writers import (
    predict_blocks,
    read_text_blocks,
    validate_output_path,
    write_predictions,
)
from hgclr_dist.ray_backend.batch_inference import PredictionRequest, predict_on_ray
from hgclr_dist.storage.path import StoragePath


def predict(request: PredictionRequest, output_url: str | None, cluster: ClusterConfig) -> None:
    """Write a prediction for each document.

    Args:
        request: The model, the documents and the inference options.
        output_url: A new file, or None for standard output.
        cluster: With an `address` or several `workers`, inference runs on Ray.

    Raises:
        UserError: An argument or a document is invalid.
    """
    if isinstance(request.documents, str) and is_dataset(path := StoragePath(request.documents)):
        raise UserError(f"{path} is a prepared dataset, which contains no texts. Pass the documents themselves.")
    output_path = StoragePath(output_url).absolute() if output_url else None
    if output_path:
        validate_output_path(output_path)
    reader = request.create_reader()
    if not cluster.address and (cluster.workers or 1) == 1:
        write_predictions(predict_blocks(request.load_classifier(), read_text_blocks(reader)), output_path)
        return
    if not output_path or not reader.path:
        raise UserError("On a cluster, pass the documents as files, and the output file as --out.")
    if request.device not in ("auto", "cpu", "cuda"):
        raise UserError(
            f"Ray assigns the workers' GPUs, so --device must be auto, cpu or cuda, got {request.device!r}."
        )
    cluster = cluster.model_copy(update={"device": request.device})
    predict_on_ray(_make_paths_absolute(request, reader.path), output_path, cluster)


def _make_paths_absolute(request: PredictionRequest, documents_path: StoragePath) -> PredictionRequest:
    source = request.source
    if source.skip_to:
        source = source.model_copy(update={"skip_to": StoragePath(source.skip_to).absolute().url})
    model_directory = find_model_directory(StoragePath(request.model)).absolute()
    return replace(request, model=model_directory.url, documents=documents_path.absolute().url, source=source)
