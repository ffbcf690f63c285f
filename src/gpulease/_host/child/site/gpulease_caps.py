"""Telling PyTorch and TensorFlow their share of a GPU, if and when a program imports them.

This may run in any Python 3, so it uses only the standard library, and old syntax.
"""

import json
import os
import sys
from typing import Any

FRACTION_VARIABLE = "GPULEASE_MEMORY_FRACTION"
BYTES_VARIABLE = "GPULEASE_MEMORY_BYTES"
TENSORFLOW_VIEW_VARIABLE = "GPULEASE_TENSORFLOW_VIEW"
_TORCH_SETTINGS = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


def install(when_imported: Any) -> None:
    if TENSORFLOW_VIEW_VARIABLE in os.environ:
        when_imported("tensorflow", _narrow_view)
    if FRACTION_VARIABLE in os.environ:
        when_imported("torch", _cap_torch)
        when_imported("tensorflow", _cap_tensorflow)


def _narrow_view(_: Any) -> None:
    """Show TensorFlow only its rank's own GPUs, because it takes the memory of all that it sees."""
    # TensorFlow imports JAX itself, so only a JAX that has joined its cluster counts.
    jax_cluster = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    # Other frameworks' programs import TensorFlow just for TensorBoard or tf.data.
    if "torch" not in sys.modules and getattr(jax_cluster, "client", None) is None:
        os.environ.update(json.loads(os.environ[TENSORFLOW_VIEW_VARIABLE]))


def _cap_torch(torch: Any) -> None:
    if any("per_process_memory_fraction" in os.environ.get(name, "") for name in _TORCH_SETTINGS):
        return
    fraction = float(os.environ[FRACTION_VARIABLE])
    # Deferred until the program first uses the GPU, so that a later call of its own has the last word.
    torch.cuda._lazy_call(lambda: torch.cuda.set_per_process_memory_fraction(fraction))


def _cap_tensorflow(tensorflow: Any) -> None:
    if BYTES_VARIABLE not in os.environ:
        return
    config = tensorflow.config
    context = sys.modules["tensorflow.python.eager.context"].Context
    initialise = context.ensure_initialized

    # A limit set at import would make the program's own set_memory_growth() fail, so wait until the end.
    def cap_and_initialise(self: Any) -> Any:
        context.ensure_initialized = initialise
        for gpu in config.list_physical_devices("GPU"):
            if not config.get_logical_device_configuration(gpu) and not config.experimental.get_memory_growth(gpu):
                limit = config.LogicalDeviceConfiguration(memory_limit=int(os.environ[BYTES_VARIABLE]) >> 20)
                config.set_logical_device_configuration(gpu, [limit])
        return initialise(self)

    context.ensure_initialized = cap_and_initialise
