"""`gpulease devices`."""

from gpulease._cli.output import notify, print_json, say, show, table
from gpulease._devices.inventory import Inventory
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
        rows = (
            (
                gpu.index,
                gpu.model + " (simulated)" * gpu.simulated + " (exclusive-process)" * gpu.exclusive_process,
                format_size(gpu.memory) if gpu.memory else "unknown",
                gpu.uuid,
            )
            for gpu in inventory.gpus
        )
        show(table(("GPU", "Model", "Memory", "UUID"), rows))
    for remark in remarks:
        (notify if as_json else say)(remark)
