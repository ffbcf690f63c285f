"""One job of a real sweep: FRAMEWORK SEED [FOLDER]. Without a folder, it writes where the framework does by default."""

import os
import sys
import time

import torch

framework, seed, *folder = sys.argv[1:]
seed = int(seed)
torch.manual_seed(seed)
torch.set_num_threads(1)
inputs = torch.randint(0, 16, (8, 4))
if signals := os.environ.get("ACT_SIGNALS"):
    with open(f"{signals}/tries.lock", "a") as file:
        file.write(f"{seed}\n")


def meet():
    """The earlier seed saves last, and only once both have run at the same time."""
    if signals:
        open(f"{signals}/{seed}.lock", "a").close()
    while signals and not os.path.exists(f"{signals}/{'saved' if seed == 1 else 1}.lock"):
        time.sleep(0.05)


if framework == "trainer":
    from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 4}
    model = BertForSequenceClassification(BertConfig(vocab_size=16, **sizes))
    given = TrainingArguments(*folder, max_steps=2, save_steps=1, save_total_limit=1, seed=seed, use_cpu=True)
    meet()
    trainer = Trainer(model, given, train_dataset=[{"input_ids": row, "labels": row[0] % 2} for row in inputs])
    trainer.train()
    trainer.save_model()
else:
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch):
            return self.layer(batch.float()).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.001)

    meet()
    logger = lightning.pytorch.loggers.CSVLogger(folder[0] if folder else ".")
    trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", logger=logger, enable_progress_bar=False)
    trainer.fit(Model(), torch.utils.data.DataLoader(inputs, batch_size=4))
if signals:
    open(f"{signals}/saved.lock", "a").close()
