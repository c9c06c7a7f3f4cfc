"""pycocotools and rouge-score, from the JSON files in a folder to their figures."""

from __future__ import annotations

import json
import sys
from pathlib import Path


def coco(folder: Path) -> dict[str, float]:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    truth = COCO(str(folder / "truth.json"))
    evaluation = COCOeval(truth, truth.loadRes(str(folder / "results.json")), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    sizes = ("_small", "_medium", "_large")
    names = [*(f"ap{n}" for n in ("", 50, 75, *sizes)), *(f"ar{n}" for n in (1, 10, 100, *sizes))]
    return {f"coco_{name}": value for name, value in zip(names, evaluation.stats, strict=True)}


def rouge(folder: Path) -> dict[str, float]:
    from rouge_score.rouge_scorer import RougeScorer

    names = ["rouge1", "rouge2", "rougeL", "rougeLsum"]
    scorer, texts = (
        RougeScorer(names, use_stemmer=True),
        json.loads((folder / "texts.json").read_text()),
    )
    scores = list(map(scorer.score, texts["target"], texts["pred"]))
    return {
        f"{n}(stem=true, tokenizer=ascii)": sum(one[n].fmeasure for one in scores) / len(scores)
        for n in names
    }


if __name__ == "__main__":
    print(json.dumps({"coco": coco, "rouge": rouge}[sys.argv[1]](Path(sys.argv[2]))))
