"""Summarise a few articles with t5-small, and get ROUGE and the summaries in order.

torchrun --standalone --nproc-per-node 2 examples/summarise.py evals/t5
aggregator run evals/t5
aggregator export evals/t5 --column pred -o test_predictions.txt
aggregator export evals/t5 --column target -o test_targets.txt

It needs `transformers`, and downloads the model (240 MB) on the first run.
"""

import argparse

import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from writer import Writer, indexed

MODEL = "google-t5/t5-small"

# Made-up articles and their summaries. 2 ranks do not divide 5, so the sampler repeats one.
ARTICLES = [
    (
        "The old harbour bridge will close for six weeks from Monday while engineers replace its "
        "rusted cables. A free ferry will carry walkers and cyclists across the river every twenty "
        "minutes. Drivers must use the ring road.",
        "The harbour bridge closes for six weeks of repairs, and a free ferry will run.",
    ),
    (
        "A late frost has destroyed about a third of the valley's apple crop. Growers lit fires "
        "between the trees overnight, but the blossom on the lower slopes was lost. Prices are "
        "expected to rise in the autumn.",
        "Frost has destroyed a third of the apple crop, and prices are expected to rise.",
    ),
    (
        "The town library will stay open until midnight during the exam season. Students had asked "
        "for a quiet place to work. The longer hours will be paid for by the sale of old books.",
        "The library will open until midnight for students during exams.",
    ),
    (
        "Otters have returned to the canal for the first time in forty years. Cameras recorded a "
        "mother and two cubs near the lock last week. The water has become cleaner since a dye "
        "works closed, and fish are plentiful again.",
        "Otters are back in the canal after forty years, thanks to cleaner water.",
    ),
    (
        "A night train will link the capital and the coast from next June. It will have twelve "
        "sleeping cars and room for thirty bicycles. The journey takes nine hours, and tickets go "
        "on sale in March.",
        "A night train between the capital and the coast starts next June.",
    ),
]


class Articles(Dataset[tuple[str, str]]):
    def __len__(self) -> int:
        return len(ARTICLES)

    def __getitem__(self, index: int) -> tuple[str, str]:
        article, summary = ARTICLES[index]
        return f"summarize: {article}", summary


def main(root: str) -> None:
    dist.init_process_group("gloo")
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForSeq2SeqLM.from_pretrained(MODEL)
    dataset = Articles()
    loader = DataLoader(dataset, 2, sampler=DistributedSampler(dataset, shuffle=False))

    with Writer(root, size=len(dataset), model=model, metrics=["rouge(stem=true)"]) as writer:
        for index, (articles, summaries) in indexed(loader):
            inputs = tokenizer(list(articles), padding=True, return_tensors="pt")
            generated = model.generate(**inputs, max_new_tokens=32)
            pred = tokenizer.batch_decode(generated, skip_special_tokens=True)
            writer.log(index, pred=pred, target=summaries)

    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root")
    main(parser.parse_args().root)
