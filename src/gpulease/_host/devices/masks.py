"""The environment variables that show a process exactly some GPUs."""

from collections.abc import Sequence

from gpulease._host.devices.amd import PARTITION_MARK
from gpulease._host.devices.inventory import Inventory
from gpulease._model.gpu import GPU
from gpulease._model.lease import in_mask_order


def as_leased(inventory: Inventory, gpus: Sequence[GPU]) -> tuple[GPU, ...]:
    """In the order for their mask."""
    numbers = {gpu: int(entry) for gpu in gpus if (entry := inventory.mask_entries[gpu.uuid]).isdigit()}
    return tuple(in_mask_order(gpus, numbers.get))


def mask_for(inventory: Inventory, gpus: Sequence[GPU] = (), *, by_uuid: bool = False) -> dict[str, str]:
    """Show `gpus`, which are of one vendor, and hide all others.

    `by_uuid` is for a host that has lost a GPU, after which CUDA may count differently.
    """
    by_uuid = by_uuid and all(gpu.uuid.startswith("GPU-") and PARTITION_MARK not in gpu.uuid for gpu in gpus)
    entries = ",".join(gpu.uuid if by_uuid else inventory.mask_entries[gpu.uuid] for gpu in gpus)
    mask = {"CUDA_VISIBLE_DEVICES": entries}
    if gpus and gpus[0].vendor == "amd":
        # HIP's mask counts within what ROCr's leaves.
        within = ",".join(map(str, range(len(gpus))))
        return {
            "ROCR_VISIBLE_DEVICES": entries,
            "HIP_VISIBLE_DEVICES": within,
            "GPU_DEVICE_ORDINAL": within,
            "CUDA_VISIBLE_DEVICES": "-1" if "nvidia" in inventory.vendors else within,
        }
    if gpus:
        mask["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    if "amd" in inventory.vendors:
        mask |= {"ROCR_VISIBLE_DEVICES": "-1", "HIP_VISIBLE_DEVICES": "-1", "CUDA_VISIBLE_DEVICES": entries or "-1"}
    return mask
