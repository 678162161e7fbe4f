import pyarrow as pa
import pytest

from hgclr_dist import UserError
from hgclr_dist.artifacts.shards import SHARD_SCHEMA, read_shard, write_shard
from hgclr_dist.storage.path import StoragePath

TABLE = pa.table(
    {"id": [""] * 600, "tokens": [[index] * 9 for index in range(600)], "labels": [[0]] * 600}, SHARD_SCHEMA
)


def truncate_file(file):
    file.write_bytes(file.read_bytes()[: 512 * 40])


def flip_bit(file):
    content = bytearray(file.read_bytes())
    content[5000] ^= 1
    file.write_bytes(content)


def delete_file(file):
    file.unlink()


@pytest.mark.parametrize("corruption", [truncate_file, flip_bit, delete_file])
def test_read_shard_after_corruption_names_file(tmp_path, corruption):
    directory = StoragePath(str(tmp_path))
    shard = write_shard(directory, "shard.tar", TABLE)
    assert read_shard(directory, shard) == TABLE
    corruption(tmp_path / "shard.tar")
    with pytest.raises(UserError, match=r"shard\.tar"):
        read_shard(directory, shard)
