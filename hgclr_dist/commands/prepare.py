"""`hgclr prepare`: creates a dataset or appends to one, tokenizing on this machine or on Ray."""

from functools import partial
from pathlib import Path

from hgclr_dist.artifacts.dataset import Dataset, is_dataset
from hgclr_dist.config.schema import Config
from hgclr_dist.data.append import append_documents
from hgclr_dist.data.prepare import create_dataset
from hgclr_dist.data.tokenization import TokenizeFunction, tokenize_locally
from hgclr_dist.errors import UserError
from hgclr_dist.ray_backend.tokenization import tokenize_on_ray
from hgclr_dist.sources.reader import DocumentSource
from hgclr_dist.storage.path import StoragePath


def prepare(
    config: Config,
    documents: DocumentSource = None,
    append: bool = False,  # noqa: FBT001, FBT002 (the documented signature allows it as a positional argument)
) -> Dataset:
    """Prepare documents as a dataset in `config.out`.

    Args:
        config: The settings. With `cluster.address`, Ray tasks tokenize the documents.
        documents: A path, a data frame or a list of dictionaries. By default `config.data`.
        append: Add the documents to the existing dataset in `config.out`.

    Raises:
        UserError: A setting or a document is invalid, or `config.out` is in use.
    """
    if documents is None:
        documents = config.data
    if documents is None or not config.out:
        raise UserError("Pass the documents as `data`, and the output directory as `out`.")
    if isinstance(documents, str | Path) and is_dataset(path := StoragePath(str(documents))):
        raise UserError(f"{path} is already a prepared dataset.")
    tokenize: TokenizeFunction = tokenize_locally
    if config.cluster.address:
        tokenize = partial(tokenize_on_ray, config.cluster)
    write_dataset = append_documents if append else create_dataset
    return write_dataset(config, documents, StoragePath(config.out), tokenize)
