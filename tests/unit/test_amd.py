"""AMD GPUs, against a stand-in of the files that their driver exposes."""

import re
import shutil

import pytest
from standin import GB
from standin.amd import hip_sees

from gpulease._host.devices.discovery import discover
from gpulease._host.devices.inventory import mask_for
from gpulease._model.settings import Settings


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
