"""`gpulease devices`."""

from gpulease._cli.output import notify, out, print_json, say, table
from gpulease._host.devices.inventory import Inventory
from gpulease._model.gpu import GPU
from gpulease._model.units import format_size


def show_devices(inventory: Inventory, *, as_json: bool) -> None:
    remarks = [f"Left out: GPU {entry.index} ({entry.model}): {entry.reason}" for entry in inventory.left_out]
    if not inventory.gpus:
        remarks.insert(0, f"No GPUs. {inventory.note}".strip())
        if not inventory.left_out:
            remarks.append("To try gpulease without any, add --simulate 4.")
    if as_json:
        print_json([gpu.as_data() for gpu in inventory.gpus])
    elif inventory.gpus:
        out.print(table(("GPU", "Model", "Memory", "UUID"), map(_row, inventory.gpus)), soft_wrap=False)
    for remark in remarks:
        (notify if as_json else say)(remark)


def _row(gpu: GPU) -> tuple[object, ...]:
    mode = " (simulated)" if gpu.simulated else " (exclusive-process)" if gpu.exclusive_process else ""
    return gpu.index, gpu.model + mode, format_size(gpu.memory) if gpu.memory else "unknown", gpu.uuid
