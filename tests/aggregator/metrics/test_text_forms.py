"""Text in another form than the metrics take it for, and differences that normalising hides."""

import jiwer
import pytest

from tests.support.jobs import evaluate
from tests.support.metric_harness import check_metrics
from tests.support.references import lines_of, rouge_score


def caveats(result):
    return {name: note for name, note in result.notes.items() if "This applies to" in note}


def test_normalising_that_hides_a_difference_is_said(root):
    columns = {"pred": ["8", "275", "34", "6"], "target": ["-8", "2.75", "3/4", "6"]}
    expected = {"exact_match": 1, "token_f1": 1, "exact_match(normalize=false)": 0.25}
    notes = check_metrics(root, columns, expected | rouge_score(columns)).notes
    assert set(notes) == {"exact_match", "token_f1", "rouge1", "rougeL", "rougeLsum"}
    assert "normalize=false" in notes["exact_match"]
    assert notes["exact_match"].endswith("3 of 4 rows: ids 0, 1, 2.")
    assert notes["rouge1"].endswith("1 of 4 rows: ids 0.")


@pytest.mark.parametrize(
    ("pairs", "is_said"),
    [
        ("5|.5; 1:2|1/2; C|C++; B+|B-; |A; +|-; x < 3|x > 3; 2,5|25; $5|-$5; 2 + 3|2 - 3", True),
        (
            "1,000|1000; US|U.S.; The -8.|-8; 3.5%|3.5; (A)|a; covid19|COVID-19; $2.50|2.50; |",
            False,
        ),
    ],
)
def test_only_marks_that_carry_meaning_are_said(root, pairs, is_said):
    pred, target = map(list, zip(*(one.split("|") for one in pairs.split("; ")), strict=True))
    result = evaluate(root, {"pred": pred, "target": target}, "exact_match", world_size=2)
    assert result.metrics == {"exact_match": 1}
    assert (
        f"{len(pred)} of {len(pred)}" in result.notes["exact_match"]
        if is_said
        else not result.notes
    )


def test_a_reference_that_matches_in_earnest_needs_no_note(root):
    assert not caveats(evaluate(root, {"pred": ["8."], "target": [["-8", "8"]]}))


@pytest.mark.slow
def test_chinese_is_said_unless_it_was_split(root):
    pred, target = "今天天气很好我们去学校", "今天天气很好我们去公园"
    expected = {"wer": jiwer.wer(target, pred), "token_f1": 0, "cer": 2 / 11, "exact_match": 0}
    notes = check_metrics(root, {"pred": [pred], "target": [target]}, expected).notes
    assert set(notes) == {"wer", "token_f1"}
    assert all("script without spaces" in note for note in notes.values())
    split = {"pred": ["今天 天气 很好 我们 去 学校"], "target": ["今天 天气 很好 我们 去 公园"]}
    assert not evaluate(root / "split", split, list(expected)).notes


@pytest.mark.parametrize(
    ("pred", "target", "names", "words"),
    [
        ("<pad> a cat</s>", "a cat", "rouge1 bleu chrf cer token_f1", "skip_special_tokens"),
        ("a cat<|eot_id|>", "a cat", "exact_match", "skip_special_tokens"),
        ("▁a ▁c at", "a cat", "wer", "subword marks"),
        ("a cat", "['a cat']", "rouge1 wer", "str() of a list"),
        ("[101, 7, 102]", "a cat", "bleu", "token ids"),
        ("the cat sat", ["the", "cat", "sat"], "rouge1 bleu", "split into words"),
        ("a cat", "A CAT", "wer cer", "count as errors"),
        ("A cat.", "a cat", "wer", "count as errors"),
        ("a cat .", "a cat.", "bleu", "tokenized already"),
    ],
)
@pytest.mark.slow
def test_other_forms_are_said(root, pred, target, names, words):
    notes = evaluate(root, {"pred": [pred], "target": [target]}, names.split()).notes
    assert [name for name in notes if words in notes[name]] == names.split()


@pytest.mark.slow
@pytest.mark.parametrize("file", ["asr/hypotheses", "summaries/berts2s", "summaries/ptgen"])
def test_public_data_gets_no_caveat(root, data, file):
    path = data / f"{file}.txt"
    result = evaluate(
        root, {"pred": lines_of(path), "target": lines_of(path.with_stem("references"))}
    )
    assert None not in result.metrics.values()
    assert not caveats(result)
