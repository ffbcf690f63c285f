"""Lightning on two ranks. It checks that they are two, and that together they see all the data."""

import os

import lightning
import psutil
import torch


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(1, 1), 0

    def training_step(self, batch, _):
        self.seen += len(batch)
        return self.layer(batch).sum()

    def on_train_end(self):
        self.total = int(self.all_gather(self.seen).sum())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def train():
    model = Model()
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, barebones=True)
    trainer.fit(model, torch.utils.data.DataLoader(torch.ones(16, 1), batch_size=2))
    return f"{torch.distributed.get_world_size()} ranks saw {model.total} of 16"


if __name__ == "__main__":
    print(f"{train()}\n", end="", flush=True)  # In one write, since both ranks share the pipe.
    psutil.wait_procs(psutil.Process().children())
    os._exit(0)  # A thread of Gloo's that frees a tensor while Python shuts down aborts the process.
