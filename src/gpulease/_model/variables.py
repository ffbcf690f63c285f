"""The environment variables that a lease sets."""

# In the environment, so that it reaches commands and the processes that a task starts.
LEASE_VARIABLE = "GPULEASE_LEASE"
RESTARTS_VARIABLE = "GPULEASE_RESTARTS"
MAILBOX_VARIABLE = "GPULEASE_MAILBOX"
MASK_VARIABLES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
SET_BY_LEASE = (*MASK_VARIABLES, "CUDA_DEVICE_ORDER")
DEFAULT_VARIABLE = "GPULEASE_DEFAULT"  # Names one more that the lease has set only for want of the user's value
CAP_VARIABLES = (  # A share sets these, unless the user has.
    "CUPY_GPU_MEMORY_LIMIT",
    "TF_FORCE_GPU_ALLOW_GROWTH",
    "XLA_PYTHON_CLIENT_PREALLOCATE",
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "XLA_CLIENT_MEM_FRACTION",
)
