"""`make demo-suite`: takes three checkpoints to a table, as docs/benchmarks.md describes.

The checkpoints are a small language model and two pruned copies. A step is the percentage pruned.
"""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import torch
import transformers

from examples.answer_questions import PAIRS, QUESTIONS
from examples.small_model import find_model
from writer import Writer

OUTPUT = Path("build/demo-suite").absolute()
PROGRAMS = Path(sys.executable).parent
DECODING = {"do_sample": False, "max_new_tokens": 12}
TASKS = {
    "sums": [(f"What is {a} + {b}?", str(a + b)) for a in range(2, 10) for b in range(4, 10)],
    "capitals": [(question, city) for question, (_, city) in zip(QUESTIONS, PAIRS, strict=True)],
}
UNFINISHED = 3  # the aggregator's exit status

Generate = Callable[[list[str]], list[str]]


def load(folder: str, percent_pruned: int) -> Generate:
    """Returns a function that answers questions, with each layer's smallest weights set to 0."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for weight in model.requires_grad_(False).parameters():
        if percent_pruned and weight.ndim == 2 and weight is not model.lm_head.weight:
            sizes = weight.abs()
            weight[sizes <= sizes.flatten()[::7].quantile(percent_pruned / 100)] = 0

    def generate(prompts: list[str]) -> list[str]:
        brief = {"role": "system", "content": "Be brief."}
        chats = [[brief, {"role": "user", "content": prompt}] for prompt in prompts]
        inputs = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
        )
        tokens = model.generate(**inputs, **DECODING, pad_token_id=tokenizer.pad_token_id)
        new_tokens = tokens[:, inputs["input_ids"].shape[1] :]
        return list(tokenizer.batch_decode(new_tokens, skip_special_tokens=True))

    return generate


def evaluate(run: str, step: int, generate: Generate, batch_size: int = 8) -> None:
    for task, problems in TASKS.items():
        key = {"checkpoint": f"{run}-{step}", **DECODING}
        with Writer(f"evals/{run}", name=task, step=step, size=len(problems), resume=key) as writer:
            for ids in writer.remaining(range(len(problems)), batch_size=batch_size):
                prompts = [problems[i][0] for i in ids]
                targets = [problems[i][1] for i in ids]
                writer.log(ids, pred=generate(prompts), target=targets, prompt=prompts)


def interrupted(generate: Generate, after_batches: int) -> Generate:
    """Returns `generate`, but it times out once it has answered that many batches."""
    batches = iter(range(after_batches))

    def generate_or_fail(prompts: list[str]) -> list[str]:
        if next(batches, None) is None:
            raise TimeoutError
        return generate(prompts)

    return generate_or_fail


def show(command: str, *statuses: int) -> None:
    """Prints a command and runs it. The demo fails unless it exits with 0 or one of `statuses`."""
    print(f"\n$ {command}", flush=True)
    program, *arguments = shlex.split(command)
    status = subprocess.run([PROGRAMS / program, *arguments], check=False).returncode
    if status not in (0, *statuses):
        raise SystemExit(f"That command exited with {status}.")


def main() -> None:
    shutil.rmtree(OUTPUT, ignore_errors=True)
    shutil.copytree(Path(__file__).with_name("suite"), OUTPUT)
    os.chdir(OUTPUT)
    transformers.logging.disable_progress_bar()
    texts = [text for problems in TASKS.values() for problem in problems for text in problem]
    model = find_model(OUTPUT / "tiny-model", texts)

    print("Evaluating the original, then with 20% and 40% of its weights pruned.", flush=True)
    evaluate("original", 0, load(model, 0))
    evaluate("pruned", 20, load(model, 20))
    last = load(model, 40)
    try:
        # An estimate needs 20 batches for its interval, so these are small.
        evaluate("pruned", 40, interrupted(last, after_batches=24), batch_size=1)
    except TimeoutError:
        print("\nThe last evaluation was interrupted. Here is an early look at it.")
    show("aggregator run evals/pruned --config suite.toml --allow-partial", UNFINISHED)

    print("\nRunning it again, which does only what is left.", flush=True)
    evaluate("pruned", 40, last)
    show("aggregator run evals --config suite.toml")
    show("aggregator table evals --baseline original")
    show("aggregator table evals --baseline original -o table.tex")
    # It exits with 1 where the two differ.
    show("aggregator compare evals/original evals/pruned --steps 0 40", 1)
    print(f"\nThe evaluations and table.tex are in {OUTPUT}.")


if __name__ == "__main__":
    main()
