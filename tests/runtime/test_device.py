import pytest
import torch

from hgclr_dist import UserError
from hgclr_dist.runtime.device import select_device, select_dtype


@pytest.fixture
def set_gpu_count(monkeypatch):
    def patch_torch(gpu_count):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu_count > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)

    return patch_torch


@pytest.mark.parametrize(
    ("name", "gpu_count", "expected"),
    [("cuda:1", 3, "cuda:1"), ("cuda:0", 3, "cuda:0"), ("cuda", 3, "cuda:2"), ("cpu", 3, "cpu"), ("auto", 0, "cpu")],
)
def test_select_device_with_valid_name_returns_device(set_gpu_count, name, gpu_count, expected):
    set_gpu_count(gpu_count)
    assert select_device(name, default_index=2) == torch.device(expected)


@pytest.mark.parametrize(
    ("name", "gpu_count", "message"),
    [
        ("gpu", 1, "device must be auto, cpu, cuda or cuda:N, got 'gpu'"),
        ("cuda:-1", 1, "device must be"),
        ("cuda:1", 1, "last GPU is cuda:0"),
        ("cuda:1", 0, "no GPU"),
    ],
)
def test_select_device_with_invalid_name_is_rejected(set_gpu_count, name, gpu_count, message):
    set_gpu_count(gpu_count)
    with pytest.raises(UserError, match=message):
        select_device(name)


def test_select_dtype_on_cpu_uses_bf16_only_on_request():
    dtypes = [select_dtype(precision, torch.device("cpu")) for precision in ("auto", "fp32", "bf16")]
    assert dtypes == [torch.float32, torch.float32, torch.bfloat16]


def test_select_dtype_with_fp16_is_rejected():
    with pytest.raises(UserError, match="precision must be auto, fp32 or bf16, got 'fp16'"):
        select_dtype("fp16", torch.device("cpu"))
