"""Metrics for generated text: summaries, translations, transcripts and answers."""

from aggregator.metrics.definition import Context
from aggregator.metrics.text import answers, error_rates, rouge, translation
from writer.format.column_types import unnest

__all__ = ["METRICS", "usual"]

METRICS = [*answers.METRICS, *rouge.METRICS, *translation.METRICS, *error_rates.METRICS]


def usual(context: Context) -> list[str]:
    unweighted = [] if "weight" in context.columns else ["bleu", "chrf"]
    one_reference = [] if unnest(context.columns["target"])[1] else ["wer", "cer"]
    return ["exact_match", "token_f1", "rouge", *unweighted, *one_reference]
