"""Telling GPU failures apart."""

import pytest

from gpulease._host.child.shell import is_out_of_memory


@pytest.mark.parametrize(
    "text",
    [
        "RuntimeError: CUDA driver error: out of memory",
        "RuntimeError: Triton Error [CUDA]: out of memory",
        "RuntimeError: cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "ncclUnhandledCudaError: Call to CUDA function failed. Last error: Cuda failure 2 'out of memory'",
        "torch.AcceleratorError: CUDA error: out of memory",
    ],
)
def test_running_out_of_memory_is_recognised(text):
    assert is_out_of_memory(text) and not is_out_of_memory(text.replace("out of", "bad").replace("ALLOCATION", "X"))
