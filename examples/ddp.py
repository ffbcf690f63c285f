"""An ordinary PyTorch DDP script, as written for torchrun. To run it on four GPUs, on any hosts:

echo "python examples/ddp.py" | gpulease run - --ranks 4
"""

import os

import torch
import torch.distributed as dist

rank, size, local_rank = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
device = torch.device(f"cuda:{local_rank}" if torch.cuda.is_available() else "cpu")
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")


def train(model, inputs, targets):
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(20):
        optimiser.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        optimiser.step()
    return torch.nn.utils.parameters_to_vector(model.parameters())


def new_model():
    torch.manual_seed(0)
    return torch.nn.Linear(4, 1).to(device)


torch.manual_seed(1)
inputs = torch.randn(16 * size, 4).to(device)
targets = inputs.sum(1, keepdim=True)
together = train(torch.nn.parallel.DistributedDataParallel(new_model()), inputs[rank::size], targets[rank::size])
alone = train(new_model(), inputs, targets)
mask = os.environ["CUDA_VISIBLE_DEVICES"]
print(f"same weights as one process: {torch.allclose(together, alone, atol=1e-5)}; GPU {local_rank} of {mask}")
dist.destroy_process_group()
