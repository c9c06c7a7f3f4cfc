"""t5-small's summaries from two ranks equal those of one process without Gatherless."""

import pytest

from tests.support.processes import REPOSITORY, cli, json_lines, torchrun
from tests.support.references import lines_of, rouge_score


@pytest.mark.slow
def test_summaries_and_rouge_equal_one_process(root, tmp_path):
    transformers = pytest.importorskip("transformers")
    from examples.summarise import MODEL, Articles

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(MODEL)
    except OSError as error:
        pytest.skip(f"{MODEL} could not be downloaded: {error}")
    articles, targets = map(list, zip(*Articles(), strict=True))
    inputs = tokenizer(articles, padding=True, return_tensors="pt")
    generated = model.generate(**inputs, max_new_tokens=32)
    preds = tokenizer.batch_decode(generated, skip_special_tokens=True)
    assert len(set(preds)) == len(articles)

    torchrun(2, REPOSITORY / "examples" / "summarise.py", root)

    (result,) = json_lines(cli("run", root, "--json"))
    assert (result["world_size"], result["samples"], result["duplicates"]) == (2, 5, 1)
    expected = rouge_score({"pred": preds, "target": targets}, "(stem=true)", use_stemmer=True)
    assert result["metrics"] == pytest.approx(expected, abs=1e-12)
    assert min(expected.values()) > 0
    for column, file, lines in (("pred", "predictions", preds), ("target", "targets", targets)):
        output = tmp_path / f"test_{file}.txt"
        assert cli("export", root, "--column", column, "-o", output).returncode == 0
        assert lines_of(output) == lines
