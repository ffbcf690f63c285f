"""AMD GPUs, against a stand-in of the files that their driver exposes."""

import os
import re
import shutil

import pytest
from standin import GB

import gpulease
from gpulease._core.settings import Settings
from gpulease._devices.discovery import discover
from gpulease._devices.visibility import mask_for

pytestmark = pytest.mark.any_dask
MASKS = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")


@pytest.fixture
def root(tmp_path, driver):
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


def hip_sees(env):
    """The runtime's two filters, one on top of the other, over the GPUs that can be opened."""
    gpus = [1, 2, 3]
    for mask in (env.get(MASKS[0]), env.get(MASKS[1], env.get(MASKS[2]))):
        if mask is not None:
            gpus = [gpus[int(n)] for n in mask.split(",") if n.isdigit() and int(n) < len(gpus)]
    return gpus


def found(root, **env):
    return discover(Settings(system_root=str(root)), environ=env)


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({}, [1, 2, 3]),
        ({"ROCR_VISIBLE_DEVICES": "2,0"}, [3, 1]),
        ({"ROCR_VISIBLE_DEVICES": "GPU-000000000000abc3"}, [2]),
        ({"ROCR_VISIBLE_DEVICES": "1,1,2"}, [2]),
        ({"ROCR_VISIBLE_DEVICES": ""}, []),
        ({"ROCR_VISIBLE_DEVICES": "1,2", "HIP_VISIBLE_DEVICES": "1"}, [3]),
        ({"ROCR_VISIBLE_DEVICES": "2", "CUDA_VISIBLE_DEVICES": "2"}, []),
        ({"ROCR_VISIBLE_DEVICES": "2", "CUDA_VISIBLE_DEVICES": "2", "SLURM_JOB_ID": "7", "SLURM_JOB_GPUS": "2"}, [3]),
    ],
)
def test_inherited_masks(root, env, expected):
    inventory = found(root, **env)
    assert [gpu.index for gpu in inventory.gpus] == expected
    for gpu in inventory.gpus:
        assert (gpu.model, gpu.memory) == ("Instinct MI210", 64 * GB)
        assert hip_sees(env | mask_for(inventory, [gpu])) == [gpu.index]


def test_each_vendor_is_hidden_from_the_others_tasks(root, driver):
    driver.add(1).fail("nvmlInitWithFlags", 0)
    inventory = found(root)
    assert [(gpu.index, gpu.vendor) for gpu in inventory.gpus] == [(0, "nvidia"), (2, "amd"), (3, "amd"), (4, "amd")]
    assert hip_sees(mask_for(inventory, inventory.gpus[:1])) == []
    assert mask_for(inventory, inventory.gpus[1:2])["CUDA_VISIBLE_DEVICES"] == "-1"


def test_leases_outside_use_and_a_lost_card(root, start):
    (root / "sys/class/drm/renderD129/device/mem_info_vram_used").write_text(str(60 * GB))
    client = start({"system-root": str(root)})

    def masks():
        return {name: os.environ[name] for name in MASKS}

    assert hip_sees(client.submit(gpulease.task(masks, pin=2)).result()) == [2]
    assert hip_sees(client.submit(gpulease.task(masks, gpus=2)).result()) == [2, 3]
    assert client.submit(masks).result() == dict.fromkeys(MASKS, "-1")
    shutil.rmtree(root / "sys/class/kfd/kfd/topology/nodes/4")
    with pytest.raises(gpulease.UnsatisfiableRequestError, match="quarantined: the driver has lost it"):
        client.submit(gpulease.task(masks, gpus=3)).result()


def test_an_integrated_gpu_is_left_out_beside_a_discrete_one(root, driver):
    for node in (1, 3, 4):
        shutil.rmtree(root / f"sys/class/kfd/kfd/topology/nodes/{node}")
    (root / "sys/class/kfd/kfd/topology/nodes/2/mem_banks/0/properties").write_text(f"size_in_bytes {512 << 20}")
    assert [gpu.vendor for gpu in found(root).gpus] == ["amd"]
    driver.add(1).fail("nvmlInitWithFlags", 0)
    assert [gpu.vendor for gpu in found(root).gpus] == ["nvidia"]
    assert "name it in devices" in found(root).left_out[0].reason
    assert [gpu.vendor for gpu in discover(Settings(system_root=str(root)), devices=[1], environ={}).gpus] == ["amd"]


def test_partitions_with_one_id_each_get_a_mask_of_their_own(root):
    for path in root.glob("sys/class/kfd/kfd/topology/nodes/*/properties"):
        path.write_text(re.sub(r"unique_id \d+", "unique_id 7", path.read_text()))
    inventory = found(root)
    for by_uuid in (False, True):
        assert [hip_sees(mask_for(inventory, [gpu], by_uuid=by_uuid)) for gpu in inventory.gpus] == [[1], [2], [3]]
