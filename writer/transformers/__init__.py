"""Makes a Hugging Face `Trainer` write shards in place of gathering its predictions.

    from writer.transformers import attach_writer

    attach_writer(trainer, "evals")
    trainer.evaluate()  # {"eval_loss": ..., "eval_accuracy": ...}

docs/transformers.md has the rest.
"""

from writer.transformers.loop import attach_writer

__all__ = ["attach_writer"]
