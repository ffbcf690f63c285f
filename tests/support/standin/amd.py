"""A stand-in for the files of AMD's driver."""

from standin import GB


def hip_sees(env):
    """The runtime's two filters, one on top of the other, over the GPUs that can be opened."""
    gpus = [1, 2, 3]
    for mask in (env.get(MASKS[0]), env.get(MASKS[1], env.get(MASKS[2]))):
        if mask is not None:
            gpus = [gpus[int(n)] for n in mask.split(",") if n.isdigit() and int(n) < len(gpus)]
    return gpus


def make(tmp_path, driver):
    """A CPU and four GPUs. We may not open the first GPU."""
    driver.fail("nvmlInitWithFlags", 12)
    files = {"sys/class/kfd/kfd/topology/nodes/0/properties": "simd_count 0\n", "dev/kfd": ""}
    for node in range(1, 5):
        folder, drm = f"sys/class/kfd/kfd/topology/nodes/{node}", f"sys/class/drm/renderD{127 + node}/device"
        files[f"{folder}/properties"] = f"simd_count 416\nunique_id {0xABC0 + node}\ndrm_render_minor {127 + node}\n"
        files[f"{folder}/mem_banks/0/properties"] = f"heap_type 1\nsize_in_bytes {64 * GB}\n"
        files[f"{folder}/gpu_id"] = f"{node}00\n"
        files[f"{drm}/product_name"] = "Instinct MI210\n"
        files[f"{drm}/mem_info_vram_used"] = "0\n"
        if node > 1:
            files[f"dev/dri/renderD{127 + node}"] = ""
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


MASKS = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
