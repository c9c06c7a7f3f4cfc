"""Says where a column's name has had an effect that may surprise, or has failed to have one."""

from __future__ import annotations

from writer.format.columns import OUTPUTS, TARGET, WEIGHT, head_of, join_name, leaf_of
from writer.format.messages import some_of
from writer.format.records import Layout

_MEANT = {
    **dict.fromkeys(("label", "labels", "targets", "y", "y_true", "gold", "gt"), "target"),
    **dict.fromkeys(("reference", "references"), "target"),
    **dict.fromkeys(("preds", "prediction", "predictions", "y_pred", "y_hat"), "pred"),
    "logit": "logits",
    "prob": "probs",
    "probabilities": "probs",
}


def explain_weights(layout: Layout) -> str | None:
    """Says which columns weigh the samples, since `weight` may as well hold kilograms."""
    names = (join_name(head, WEIGHT) for head in dict.fromkeys(["", *layout.tasks]))
    if not (weights := [name for name in names if name in layout.columns]):
        return None
    return (
        f"The metrics are weighted by the column {some_of(weights)}. "
        "Rename it if it does not hold sample weights."
    )


def explain_no_task(layout: Layout) -> str | None:
    """Explains an evaluation with no task, where its columns look as if one was meant."""
    if layout.tasks:
        return None
    last = {name: leaf_of(name) for name in layout.columns}
    meant = {_MEANT.get(word, word) for word in last.values()}
    renames = [f"{name!r} as {_MEANT[word]!r}" for name, word in last.items() if word in _MEANT]
    for output in dict.fromkeys(map(head_of, last)):
        if leaf_of(output) in OUTPUTS and join_name(head_of(output), TARGET) in last:
            keys = [word for name, word in last.items() if head_of(name) == output]
            return (
                f"No task was recognised, because {output!r} was a dict, with the keys "
                f"{some_of(keys)}. Log the one tensor that is to be scored."
            )
    if TARGET not in meant or meant.isdisjoint(OUTPUTS):
        return None
    if renames:
        return f"No task was recognised. For its metrics, log {' and '.join(renames)}."
    heads = {head_of(name) for name, word in last.items() if word in OUTPUTS}
    if not any(join_name(head, TARGET) in last for head in heads):
        return "No task was recognised. Each head needs its own target, as in age/pred, age/target."
    return None
