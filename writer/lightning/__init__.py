"""Log what a LightningModule's validation, test or predict step returns.

    from writer.lightning import WriterCallback

    def validation_step(self, batch, batch_idx):
        x, y = batch
        return {"logits": self(x), "target": y}

    trainer = Trainer(callbacks=[WriterCallback("evals")])

It serves both `lightning.pytorch` and `pytorch_lightning`.
"""

from writer.lightning.callback import WriterCallback

__all__ = ["WriterCallback"]
