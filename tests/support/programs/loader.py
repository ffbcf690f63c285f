"""A training loop with a data loader, which saves on SIGTERM at the end of its step: `loader.py FOLDER`."""

import os
import signal
import sys
from pathlib import Path

import torch


def train(folder):
    folder, stopping = Path(folder), []
    signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))
    steps_after = 0
    for batch in torch.utils.data.DataLoader(range(10**7), num_workers=2):
        (folder / "training").touch()
        steps_after += bool(stopping)
        if steps_after > 100:  # More than the loader has ready, so its workers must still be alive
            torch.save({"step": batch}, folder / f"checkpoint-{os.environ.get('RANK', 0)}")
            print("saved", flush=True)
            return


if __name__ == "__main__":
    train(sys.argv[1])
