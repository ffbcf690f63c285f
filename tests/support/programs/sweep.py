"""A sweep of PyTorch training functions with data loaders. One of them is cancelled, and leaves its checkpoint."""

import signal
import time
from pathlib import Path

import torch
from distributed import Client

import gpulease


@gpulease.task(grace="2m")
def train(lr, epochs):
    stopping = []
    signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))
    inputs = torch.randn(64, 2)
    data = torch.utils.data.TensorDataset(inputs, inputs @ torch.tensor([[2.0], [-3.0]]))
    model = torch.nn.Linear(2, 1, bias=False)
    optimiser = torch.optim.SGD(model.parameters(), lr=lr)
    for epoch in range(epochs):
        for x, y in torch.utils.data.DataLoader(data, batch_size=2, num_workers=2):
            optimiser.zero_grad()
            torch.nn.functional.mse_loss(model(x), y).backward()
            optimiser.step()
            Path(f"training-{lr}").touch()
        if stopping:
            torch.save({"epoch": epoch, "model": model.state_dict()}, f"checkpoint-{lr}")
            break
    return model.to(torch.bfloat16).state_dict()


with gpulease.LocalCluster(simulate=2) as cluster, Client(cluster) as client:
    endless, *others = (client.submit(train, lr, epochs) for lr, epochs in [(0.01, 10**9), (0.1, 2), (0.2, 2)])
    for weights in client.gather(others):
        print(weights["weight"].dtype, weights["weight"].float().round().tolist())
    while not Path("training-0.01").exists():
        time.sleep(0.1)
    endless.cancel()
print(sorted(torch.load("checkpoint-0.01")))
