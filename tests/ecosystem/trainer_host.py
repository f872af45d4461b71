"""One process of a training run: `python -m tests.ecosystem.trainer_host FOLDER RANK COUNT`.

It prints which samples each trainer gave to its model, when it stopped within an epoch and resumed.
"""

import itertools
import json
import os
import sys
from pathlib import Path

import accelerate
import lightning
import torch

from materialize import load

GLOBAL_BATCH, EPOCHS, STOP = 8, 2, 11


class Recorder(lightning.LightningModule):
    def __init__(self, has_schedule):
        super().__init__()
        self.layer, self.seen, self.has_schedule = torch.nn.Linear(1, 1), [], has_schedule

    def training_step(self, labels, _):
        self.seen += labels.tolist()
        return self.layer(labels[:, None].float()).mean()

    def validation_step(self, labels, _):
        assert len(labels)

    def configure_optimizers(self):
        if self.has_schedule:
            assert self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), 0.01)


def with_lightning(new_loader, folder, count, stop=None, has_schedule=False):
    """Without a step to `stop` at, it stops at the first epoch's end."""

    def fit(checkpoint, **options):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(accelerator="cpu", devices=count, **quiet, **options)
        trainer.fit(model, new_loader(), new_loader(), ckpt_path=checkpoint)

    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "last", every_n_train_steps=stop)
    model = Recorder(has_schedule)
    fit(None, callbacks=[saver], **{"max_steps": stop} if stop else {"max_epochs": 1})
    fit(folder / "last.ckpt", max_epochs=EPOCHS, enable_checkpointing=False)
    return model.seen


def with_accelerate(new_loader, folder):
    def prepared():
        accelerator = accelerate.Accelerator(cpu=True)
        loader = accelerator.prepare(new_loader(device=accelerator.device, epochs=EPOCHS))
        accelerator.register_for_checkpointing(loader)
        return accelerator, loader

    accelerator, loader = prepared()
    seen = [*itertools.islice(loader, STOP)]
    accelerator.save_state(folder)
    accelerator.wait_for_everyone()
    accelerator, loader = prepared()
    accelerator.load_state(folder)
    return torch.cat([*seen, *loader]).tolist()


def main(folder, rank, count):
    def new_loader(**options):
        cache = load(folder / "cache")
        return cache.loader(GLOBAL_BATCH // count, shuffle=True, fields=1, to="torch", **options)

    if count > 1:
        # As under torchrun, but the processes meet in a file.
        places = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
        os.environ.update({name: str(value) for name, value in places.items()})
        os.environ.update(TORCHELASTIC_RUN_ID="test", MASTER_ADDR="127.0.0.1", MASTER_PORT="1")
        torch.distributed.init_process_group(
            "gloo", f"file://{folder}/store", world_size=count, rank=rank
        )
    seen = {
        "Lightning": with_lightning(new_loader, folder / "a", count, STOP),
        "with a schedule": with_lightning(new_loader, folder / "b", count, STOP, True),
        "at the last batch": with_lightning(new_loader, folder / "c", count, 64 // GLOBAL_BATCH),
        "between epochs": with_lightning(new_loader, folder / "d", count),
        "Accelerate": with_accelerate(new_loader, folder / "accelerate"),
    }
    print(json.dumps(seen), flush=True)
    if count > 1:
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
