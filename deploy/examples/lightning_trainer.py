"""Lightning's Trainer under DDP, with checkpoints that are written in the background.
    python lightning_trainer.py FOLDER [EPOCHS]
Kill it and run it again, and it goes on from its last epoch."""

import sys

import lightning
import torch
from dcpd.integrations.lightning import CheckpointIO, load_from_checkpoint
from lightning.pytorch.callbacks import ModelCheckpoint


class Autoencoder(lightning.LightningModule):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Sequential(torch.nn.Linear(64, width), torch.nn.Linear(width, 64))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return torch.nn.functional.mse_loss(self.net(batch[0]), batch[0])

    def on_train_epoch_end(self) -> None:
        self.print(f"epoch {self.current_epoch} is done")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def main() -> None:
    lightning.seed_everything(0)
    rows = torch.utils.data.TensorDataset(torch.randn(1024, 64))
    loader = torch.utils.data.DataLoader(rows, 32)
    saving = ModelCheckpoint(sys.argv[1], save_last=True)
    trainer = lightning.Trainer(
        plugins=CheckpointIO(),
        callbacks=[saving],
        max_epochs=int(sys.argv[2]) if sys.argv[2:] else 10,
        devices=torch.cuda.device_count() or 2,
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(Autoencoder(width=16), loader, ckpt_path="last")
    print(load_from_checkpoint(Autoencoder, saving.best_model_path).hparams)


if __name__ == "__main__":
    main()
