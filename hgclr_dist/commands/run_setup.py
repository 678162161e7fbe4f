"""Resolves a run's settings, and validates them and its dataset before any worker starts."""

from collections.abc import Iterator
from contextlib import suppress

from hgclr_dist.artifacts.checkpoint import list_checkpoints
from hgclr_dist.artifacts.dataset import Dataset, is_dataset
from hgclr_dist.artifacts.model_metadata import ModelMetadata, find_model_directory
from hgclr_dist.artifacts.run_directory import DATASET_CHANGED, RunDirectory, RunManifest
from hgclr_dist.commands.prepare import prepare
from hgclr_dist.config.recipes import read_recipe
from hgclr_dist.config.schema import DEFAULT_ENCODER, Config, flatten_dict
from hgclr_dist.data.corpus import read_corpus
from hgclr_dist.encoder.loading import get_encoder_class
from hgclr_dist.errors import UserError, redact_credentials
from hgclr_dist.pretrained.download import download_model, resolve_model_name
from hgclr_dist.pretrained.tokenizer import Tokenizer
from hgclr_dist.runtime.ragged import ceil_div
from hgclr_dist.sources.reader import DocumentSource
from hgclr_dist.storage.lock import LOCK_NAME
from hgclr_dist.storage.path import StoragePath
from hgclr_dist.training.resolved_run import ResolvedRun


def set_up_run(
    config: Config, directory: RunDirectory, documents: DocumentSource = None, ray_address: str | None = None
) -> ResolvedRun:
    """Start a new run in `directory`, or verify that `config` resumes the one there. The caller holds its lock.

    Args:
        config: The user's settings.
        directory: The run's directory, with an absolute path.
        documents: Documents in memory, if `config.data` is unset.
        ray_address: The cluster on which to tokenize the documents, if they are not yet prepared.

    Raises:
        UserError: A setting or a document is invalid, or the stored run differs.
    """
    manifest = directory.read_manifest() if directory.has_results() else None
    config = _make_paths_absolute(config, directory)
    if manifest:
        config = _apply_stored_defaults(config, manifest)
    dataset = _open_prepared_dataset(config, manifest)
    if config.init_from:
        config = _apply_initial_model(config, directory, dataset, is_resuming=manifest is not None)
    config, tokenizer = _resolve_encoder(config, dataset)

    if dataset:
        encoder_name = redact_credentials(str(config.model.encoder))
        dataset.validate_tokenizer(tokenizer.fingerprint, tokenizer.max_tokens, encoder_name)
    elif manifest and is_dataset(directory.dataset_directory):
        dataset = Dataset.open(directory.dataset_directory)
        config = _verify_source(config, directory, documents, dataset)
    else:
        if not manifest:
            directory.write_manifest({})  # If preparation is killed, the directory is still recognized as a run.
        dataset = _prepare_run_dataset(config, directory, documents, ray_address)

    if not manifest:
        run = ResolvedRun.from_config(config, directory, dataset)
        directory.write_manifest(run.resume_signature)
        return run
    run = ResolvedRun.from_config(_apply_stored_epoch_limit(config, directory, manifest, dataset), directory, dataset)
    directory.validate_signature(manifest.resume_signature, run.resume_signature)
    if directory.report_file.is_file() and not list_checkpoints(directory.checkpoint_root):
        raise UserError(f"{directory.path} contains a run without its checkpoints. Choose another --out.")
    return run


def _make_paths_absolute(config: Config, directory: RunDirectory) -> Config:
    urls = {"data": config.data, "init_from": config.init_from}
    absolute_urls = {name: StoragePath(url).absolute().url for name, url in urls.items() if url}
    return config.with_overrides(out=directory.path.url, **absolute_urls)


def _apply_stored_defaults(config: Config, manifest: RunManifest) -> Config:
    """Give the settings that the user left unset the defaults of the release that started the run."""
    explicit_names = flatten_dict(config.get_explicit_settings())
    defaults = {name: value for name, value in manifest.defaults.items() if name not in explicit_names}
    return config.with_dotted_overrides(defaults)


def _apply_stored_epoch_limit(
    config: Config, directory: RunDirectory, manifest: RunManifest, dataset: Dataset
) -> Config:
    """Keep the schedule of a run from a release in which `max_steps` did not replace the default epoch limit."""
    if manifest.implicit_max_epochs is None or config.train.max_epochs:
        return config
    max_steps = config.train.max_steps
    stored_limits = {"max_steps": max_steps}
    if directory.config_file.is_file():
        stored_limits = read_recipe(directory.config_file.url).get("train") or {}
    max_epochs = None  # Without either limit, the default schedule is the same in every release, also for a warm start.
    if max_steps == stored_limits.get("max_steps"):
        max_epochs = stored_limits.get("max_epochs") or (manifest.implicit_max_epochs if max_steps else None)
    elif max_steps:
        # config.yaml records this limit, so that the implicit one does not apply again on the next resume.
        steps_per_epoch = ceil_div(dataset.count_documents("train"), config.train.batch_size)
        max_epochs = ceil_div(max_steps, steps_per_epoch)
    return config.with_overrides(train={"max_epochs": max_epochs})


def _open_prepared_dataset(config: Config, manifest: RunManifest | None) -> Dataset | None:
    """Return the dataset at `config.data`, in the version that the run started with, or None if that is a source."""
    if not config.data or not is_dataset(path := StoragePath(config.data)):
        return None
    if config.taxonomy:
        raise UserError(f"{path} is a prepared dataset, which has its own taxonomy. Omit --taxonomy.")
    return Dataset.open(path, manifest.resume_signature.get("dataset") if manifest else None)


def _apply_initial_model(
    config: Config, directory: RunDirectory, dataset: Dataset | None, *, is_resuming: bool
) -> Config:
    """Set the encoder to the model of `init_from`, and by default read no more tokens than that model does."""
    init_from = StoragePath(str(config.init_from))
    model_directory = find_model_directory(init_from)
    if directory.path in (init_from, model_directory.parent):
        raise UserError("--out is the run that --init-from names. Choose a new directory.")
    if config.model.encoder and not is_resuming:
        _validate_initial_encoder(config.model.encoder, model_directory)
    max_tokens = ModelMetadata.read(model_directory).max_tokens
    if dataset:
        max_tokens = min(max_tokens, dataset.max_tokens)
    max_tokens = config.model.max_tokens or max_tokens
    return config.with_overrides(model={"encoder": model_directory.url, "max_tokens": max_tokens})


def _validate_initial_encoder(encoder_name: str, model_directory: StoragePath) -> None:
    """Accept only an encoder from which the initial model derives, so that the recipe that trained it still works."""
    requested_name = redact_credentials(resolve_model_name(encoder_name)).rstrip("/")
    if not any(name.rstrip("/") == requested_name for name in _iter_encoder_lineage(model_directory)):
        raise UserError(
            f"--init-from provides the encoder in {model_directory}, but --model.encoder is {requested_name}. "
            "Omit --model.encoder, or unset a recipe's value with --model.encoder ''."
        )


def _iter_encoder_lineage(model_directory: StoragePath) -> Iterator[str]:
    """Yield the model's path, and then the encoder of each run in its chain of warm starts, without credentials."""
    yield str(model_directory)
    visited_directories = set()
    with suppress(UserError):  # The chain ends at a run that is no longer readable.
        while model_directory not in visited_directories:
            visited_directories.add(model_directory)
            directory = RunDirectory(model_directory.parent)
            if directory.model_directory != model_directory or not directory.manifest_file.is_file():
                return
            signature = directory.read_manifest().resume_signature
            if encoder_name := signature.get("model.encoder"):
                yield encoder_name
            if not signature.get("init_from"):
                return
            model_directory = StoragePath(signature["model.encoder"])


def _resolve_encoder(config: Config, dataset: Dataset | None) -> tuple[Config, Tokenizer]:
    """Return the settings with the final encoder and `max_tokens`, and that encoder's tokenizer."""
    encoder_name = resolve_model_name(config.model.encoder or (dataset.encoder if dataset else DEFAULT_ENCODER))
    encoder_directory = download_model(encoder_name)
    get_encoder_class(encoder_directory, redact_credentials(encoder_name))  # Rejects an unsupported architecture.
    tokenizer = Tokenizer(encoder_directory, config.model.max_tokens or (dataset.max_tokens if dataset else None))
    return config.with_overrides(model={"encoder": encoder_name, "max_tokens": tokenizer.max_tokens}), tokenizer


def _verify_source(config: Config, directory: RunDirectory, documents: DocumentSource, dataset: Dataset) -> Config:
    """Verify that the source still produces `dataset`, and return the settings with which it was read.

    Unset source settings take the dataset's values. config.yaml lists every setting, so it must contain those values.
    """
    corpus = read_corpus(config, config.data or documents, dataset.source)
    if not corpus.matches_dataset(dataset):
        raise directory.build_mismatch_error([DATASET_CHANGED])
    return config.with_overrides(source=corpus.reader.config.model_dump())


def _prepare_run_dataset(
    config: Config, directory: RunDirectory, documents: DocumentSource, ray_address: str | None
) -> Dataset:
    """Prepare the source inside the run's directory. An invalid source leaves a new run's directory empty."""
    directory.dataset_directory.remove()
    if ray_address == "local":  # A private Ray would add no cores.
        ray_address = None
    config = config.with_overrides(out=directory.dataset_directory.url, cluster={"address": ray_address})
    try:
        return prepare(config, documents)
    except UserError:
        directory.dataset_directory.remove()
        if {path.name for path in directory.path.list_directory()} <= {directory.manifest_file.name, LOCK_NAME}:
            directory.manifest_file.remove()
        raise
