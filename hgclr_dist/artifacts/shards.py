"""WebDataset shards, in which each sample is an Arrow stream with a block of tokenized documents."""

import hashlib
import io
from typing import Annotated

import numpy as np
import pyarrow as pa
from pydantic import Field
from webdataset.tariterators import group_by_keys, tar_file_expander
from webdataset.writer import TarWriter

from hgclr_dist.artifacts.manifest import StoredModel
from hgclr_dist.errors import UserError
from hgclr_dist.storage.path import StoragePath

INT32_LIST = pa.list_(pa.int32())
SHARD_SCHEMA = pa.schema({"id": pa.string(), "tokens": INT32_LIST, "labels": INT32_LIST})
DOCUMENTS_PER_SAMPLE = 512  # One sample for each document would be fifty times as slow to read.


class Shard(StoredModel):
    """A shard's entry in the dataset manifest."""

    file_name: Annotated[str, Field(alias="name")]
    document_count: Annotated[int, Field(alias="documents")]
    sha256: Annotated[str, Field(alias="sha256")]


def write_shard(directory: StoragePath, file_name: str, table: pa.Table) -> Shard:
    """Write the columns of `SHARD_SCHEMA` from `table`."""
    table = table.select(SHARD_SCHEMA.names).combine_chunks()
    archive = io.BytesIO()
    with TarWriter(archive, encoder=False, mtime=0) as tar_writer:
        for start in range(0, len(table), DOCUMENTS_PER_SAMPLE):
            sample = pa.BufferOutputStream()
            with pa.ipc.new_stream(sample, SHARD_SCHEMA) as writer:
                writer.write_table(table.take(np.arange(start, min(start + DOCUMENTS_PER_SAMPLE, len(table)))))
            tar_writer.write({"__key__": f"{start:06d}", "arrow": sample.getvalue().to_pybytes()})
    content = archive.getvalue()
    (directory / file_name).write_atomically(content)
    return Shard(file_name=file_name, document_count=len(table), sha256=hashlib.sha256(content).hexdigest())


def read_shard(directory: StoragePath, shard: Shard) -> pa.Table:
    """Verify a shard's checksum and return its documents. A truncated tar file would otherwise read without error."""
    file = directory / shard.file_name
    content = file.read_bytes()
    if hashlib.sha256(content).hexdigest() != shard.sha256:
        raise UserError(f"The shard {file} is corrupt. Copy it again, or prepare the dataset again.")
    samples = group_by_keys(tar_file_expander([{"url": shard.file_name, "stream": io.BytesIO(content)}]))
    return pa.concat_tables(pa.ipc.open_stream(sample["arrow"]).read_all() for sample in samples).combine_chunks()
