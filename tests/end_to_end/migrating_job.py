"""Runs the code in docs/migrating.md. Each rank leaves what its loops found in rank-N.json."""

import json
import re
from pathlib import Path

PAGE = (Path(__file__).parents[2] / "docs" / "migrating.md").read_text()
SAMPLES, WRONG, CLASSES = 100, 20, 4


def code_in(text):
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


def count_scored(found):
    if "writer" in found:
        return found["writer"].result(timeout=60).samples
    if "metric" in found:
        with (metric := found["metric"]).sync_context():
            return int(metric.tp + metric.fn)
    return len(found["rows"])


def main():
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    target = torch.arange(SAMPLES) % CLASSES
    guess = (target + (torch.arange(SAMPLES) < WRONG)) % CLASSES
    dataset = torch.utils.data.TensorDataset(guess, target)
    model = torch.nn.Embedding.from_pretrained(torch.eye(CLASSES) * 3)

    opening, *sections = PAGE.split("\n## ")
    (setup,) = code_in(opening)
    report = {"programs": []}
    for epoch, section in enumerate(one for one in sections if one.startswith("From ")):
        source = section.splitlines()[0].removeprefix("From ")
        for when, code in zip(("before", "after"), code_in(section), strict=True):
            found = {"model": model, "dataset": dataset, "C": CLASSES, "epoch": epoch}
            exec(setup + code, found)
            report["programs"].append(setup + code)
            report.setdefault(source, []).extend([count_scored(found), found["accuracy"]])
            if "rows" in found:
                rows = found["rows"]
                targets = [row[1] for row in rows] if when == "before" else rows["target"].tolist()
                report[f"targets {when}"] = targets
    Path(f"rank-{dist.get_rank()}.json").write_text(json.dumps(report))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
