"""`make demo-resume`: kills 3 workers, finishes on 2, and compares with an uninterrupted run.

In between it changes the prompt and keeps `resume=`, which is refused.
"""

from __future__ import annotations

import multiprocessing
import os
import shutil
import subprocess
import sys
import time
from collections import Counter
from multiprocessing.synchronize import Barrier
from pathlib import Path

import transformers
from rich.console import Console
from rich.table import Table

from aggregator import Result, aggregate
from examples import answer_questions
from examples.answer_questions import ANSWERS, QUESTIONS
from examples.small_model import find_model
from writer import InputError

OUTPUT = Path("build/demo-resume")
RESUMED, UNINTERRUPTED = OUTPUT / "resumed", OUTPUT / "uninterrupted"
PROGRAMS = Path(sys.executable).parent
# A fast model is slowed to this, or there would be no middle of the run in which to kill it.
MIN_SECONDS_PER_ANSWER = 0.4
REWORDED = "capital", "capital city"


def work(model: str, all_loaded: Barrier, tally: Path) -> None:
    """Runs the example, and notes each id that it begins, to count apart from Gatherless."""
    answer = answer_questions.load(model)
    all_loaded.wait()

    def note_and_answer(question: str) -> str:
        with tally.open("a") as file:
            file.write(f"{QUESTIONS.index(question)}\n")
        began, text = time.monotonic(), answer(question)
        time.sleep(max(0, began + MIN_SECONDS_PER_ANSWER - time.monotonic()))
        return text

    answer_questions.evaluate(str(RESUMED), model, note_and_answer)


def run_workers(model: str, count: int, *, kill_after: int | None = None) -> list[int]:
    """Returns the ids that they began. All are killed once there are `kill_after` of those."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["transformers.modeling_utils"])  # imported once for them all
    (tally := OUTPUT / f"begun-by-{count}.txt").touch()
    arguments = (model, context.Barrier(count), tally)
    workers = [context.Process(target=work, args=arguments, daemon=True) for _ in range(count)]
    for worker in workers:
        worker.start()
    while kill_after is None or len(tally.read_text().split()) < kill_after:
        statuses = [worker.exitcode for worker in workers]
        if any(statuses):
            raise SystemExit("A worker failed.")
        if None not in statuses:
            break
        time.sleep(0.05)
    for worker in workers:
        worker.kill()
    for worker in workers:
        worker.join()
    return [int(line) for line in tally.read_text().split()]


def change_the_prompt(model: str) -> None:
    say(f"\nRunning it again with the same resume=, but asking for the {REWORDED[1]!r}.")
    answer = answer_questions.load(model)
    try:
        answer_questions.evaluate(
            str(RESUMED), model, lambda asked: answer(asked.replace(*REWORDED))
        )
    except InputError as refusal:
        return say(f"Refused: {refusal}")
    raise SystemExit("The changed prompt went unnoticed.")


def kill_and_resume(model: str) -> None:
    say("\nStarting 3 workers.")
    before = run_workers(model, 3, kill_after=len(QUESTIONS) // 2)
    say(f"Killed all 3 with SIGKILL, with {len(before)} questions begun. `aggregator status` says:")
    subprocess.run([PROGRAMS / "aggregator", "status", RESUMED], check=False)
    change_the_prompt(model)
    with answer_questions.open_writer(str(RESUMED), model) as writer:
        done = {*writer.done}
    say("\nStarting 2 workers, with the first prompt.")
    begun = run_workers(model, 2)
    after = [one for one in begun if one not in done]
    twice = sorted(one for one, times in Counter(before + after).items() if times > 1)
    say(f"They checked {len(begun) - len(after)} earlier answers, which had not changed.")
    say(f"They answered {len(after)}. Redone, as in hand or not yet committed at the kill: {twice}")


def compare(resumed: Result, uninterrupted: Result) -> None:
    """Shows the two results. Exits with an error unless their metrics and outputs are equal."""
    for result in (resumed, uninterrupted):
        if result.state != "complete":
            raise SystemExit(f"{result.path} is {result.state}. {result.error}")
    table = Table("", "workers", "samples", *uninterrupted.metrics, box=None)
    for label, result in (("killed and resumed", resumed), ("uninterrupted", uninterrupted)):
        values = (f"{value:.6f}" for value in result.metrics.values())
        table.add_row(label, str(result.workers), str(result.samples), *values)
    Console().print("", table, "")
    ours, theirs = resumed.to_pandas(), uninterrupted.to_pandas()
    for index, pred in zip(ours["index"][:3], ours["pred"], strict=False):
        say(f" {index}  {QUESTIONS[index]}  {pred!r}")
    if not ours.equals(theirs):
        raise SystemExit(f"The outputs differ. Compare {resumed.path} and {uninterrupted.path}.")
    if resumed.metrics != uninterrupted.metrics:
        raise SystemExit(f"The metrics differ: {resumed.metrics} and {uninterrupted.metrics}.")
    say(f"\nThe metrics are equal, and so are all {len(ours)} outputs, in order.")


def say(text: str) -> None:
    print(text, flush=True)


def main() -> None:
    shutil.rmtree(OUTPUT, ignore_errors=True)
    OUTPUT.mkdir(parents=True)
    transformers.logging.disable_progress_bar()
    # One thread each, since the number of threads can change how sums round.
    os.environ.update(OMP_NUM_THREADS="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
    model = find_model(OUTPUT / "tiny-model", [*QUESTIONS, *ANSWERS])
    say(f"There are {len(QUESTIONS)} questions.")
    say("One process answers them all in the background, to compare with.")
    command = [sys.executable, answer_questions.__file__, str(UNINTERRUPTED), "--model", model]
    with subprocess.Popen(command) as alone:
        try:
            kill_and_resume(model)
            if alone.wait():
                raise SystemExit("The uninterrupted process failed.")
        finally:
            alone.kill()
    compare(aggregate(RESUMED)[0], aggregate(UNINTERRUPTED)[0])


if __name__ == "__main__":
    main()
