"""A rank that narrows its mask to its own number, as many programs do, and then opens what it sees."""

import os

os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["LOCAL_RANK"]

import torch.distributed
import work

work.open_gpus()
torch.distributed.init_process_group("gloo")
count = torch.ones(1)
torch.distributed.all_reduce(count)
print(f"sum {int(count)} sees {work.visible()}")
torch.distributed.destroy_process_group()
