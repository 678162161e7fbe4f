"""The description of a run that the driver sends to its workers."""

from dataclasses import dataclass
from typing import Self

from hgclr_dist.artifacts.dataset import Dataset
from hgclr_dist.artifacts.run_directory import ResumeSignature, RunDirectory, build_resume_signature
from hgclr_dist.config.schema import DEFAULT_ENCODER, Config, MethodConfig
from hgclr_dist.runtime.ragged import ceil_div
from hgclr_dist.storage.path import StoragePath
from hgclr_dist.training.schedule import Schedule

MIN_MEDIAN_TOKENS_FOR_SWAPS = 64


@dataclass(frozen=True)
class ResolvedRun:
    """A run's settings, and everything that they and the dataset determine. It is small and picklable."""

    config: Config
    """The settings as config.yaml records them."""
    directory: RunDirectory
    dataset_directory: StoragePath
    dataset_fingerprint: str
    encoder_name: str
    """A Hugging Face name, an absolute path or a URL. For a warm start, the directory of the initial model."""
    init_from: StoragePath | None
    method: MethodConfig
    """`config.method`, with the dataset's default for `swap_weight`."""
    schedule: Schedule
    resume_signature: ResumeSignature

    @classmethod
    def from_config(cls, config: Config, directory: RunDirectory, dataset: Dataset) -> Self:
        """Resolve a run. The paths in `config` must be absolute, and its encoder and `max_tokens` final."""
        init_from = StoragePath(config.init_from) if config.init_from else None
        document_count = dataset.count_documents("train")
        return cls(
            config=config,
            directory=directory,
            dataset_directory=dataset.directory,
            dataset_fingerprint=dataset.fingerprint,
            encoder_name=config.model.encoder or DEFAULT_ENCODER,
            init_from=init_from,
            method=config.method.model_copy(update={"swap_weight": resolve_swap_weight(config.method, dataset)}),
            schedule=Schedule.from_config(config.train, document_count, is_warm_start=init_from is not None),
            resume_signature=build_resume_signature(config, dataset),
        )

    def open_dataset(self) -> Dataset:
        """Return the version of the dataset that the run started with, even if documents were appended since."""
        return Dataset.open(self.dataset_directory, self.dataset_fingerprint)

    def get_micro_batch_size(self, world_size: int) -> int:
        """Return the maximum number of documents that one of `world_size` workers encodes at once."""
        train = self.config.train
        return train.micro_batch_size or ceil_div(train.batch_size, world_size)


def resolve_swap_weight(method: MethodConfig, dataset: Dataset) -> float:
    """Return `method.swap_weight`, or by default 1 for long single-path documents and 0 for others.

    A short text has no passage to swap. With several paths per document, a swapped view's targets would omit labels
    that its passage supports.
    """
    if method.swap_weight is not None:
        return method.swap_weight
    if dataset.path_ends is None or dataset.length_quantiles is None:
        return 0.0
    median_length, _ = dataset.length_quantiles
    return 1.0 if median_length >= MIN_MEDIAN_TOKENS_FOR_SWAPS else 0.0
