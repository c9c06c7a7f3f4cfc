"""Text that differs only slightly, and text that a metric would misread."""

import json

import pytest
import sacrebleu

from tests.support.jobs import evaluate
from tests.support.metric_harness import check_metrics
from tests.support.references import lines_of

CHINESE = {"pred": ["今天天气很好我们去学园"], "target": ["今天天气很好我们去公园"]}


def columns_of(pairs):
    pred, target = zip(*(one.split("|") for one in pairs.split("; ")), strict=True)
    return {"pred": list(pred), "target": list(target)}


@pytest.mark.parametrize(
    ("pairs", "plain", "normalized"),
    [
        ("-8|8; |A; x<y|x>y; 275|2.75; C|C++; b|B; The cat.|cat ", 0, 1),
        (" 8\n|8; cafe\u0301|café; |", 1, 2 / 3),
    ],
)
def test_only_outer_spaces_and_canonical_forms_are_ignored(root, pairs, plain, normalized):
    expected = dict.fromkeys(["exact_match", "token_f1"], plain)
    expected |= {f"{name}(normalize=true)": normalized for name in expected}
    assert not check_metrics(root, columns_of(pairs), expected).notes


def test_chinese_needs_a_tokenizer(root):
    nulls = {"wer": "tokenizer=unicode", "token_f1": "tokenizer=unicode", "bleu": "tokenize=zh"}
    expected = {
        **dict.fromkeys(nulls),
        **dict.fromkeys(["cer", "wer(tokenizer=unicode)"], 1 / 11),
        **dict.fromkeys(["rouge1", "token_f1(tokenizer=unicode)"], 10 / 11),
        **dict.fromkeys(["token_f1(tokenizer=spaces)", "bleu(tokenize=13a)", "squad_f1"], 0),
        "wer(tokenizer=spaces)": 1,
        "bleu(tokenize=zh)": sacrebleu.corpus_bleu(
            CHINESE["pred"], [CHINESE["target"]], tokenize="zh"
        ).score,
    }
    notes = check_metrics(root, CHINESE, expected).notes
    assert notes.keys() == nulls.keys()
    assert all(fix in notes[name] for name, fix in nulls.items())


@pytest.mark.parametrize(
    ("target", "value"),
    [
        (["今天 天气 很好 我们 去 公园"], 1),
        (["the sign said 猫", "Tokyo (東京都) is large", "猫"], 1),
        (["a film"] * 30 + ["千と千尋の神隠し"], 1),
        ([["Spirited Away", "千と千尋の神隠し"]], 1),
        (["a film"] * 9 + CHINESE["target"], 1),
    ],
)
def test_split_or_stray_characters_make_no_null(root, target, value):
    pred = [one if isinstance(one, str) else one[0] for one in target]
    result = evaluate(root, {"pred": pred, "target": target}, "token_f1")
    assert result.metrics == {"token_f1": value}
    assert bool(result.notes) == (value is None)


def test_one_sample_in_ten_whose_score_needs_a_tokenizer_is_null(root):
    columns = {name: ["a film"] * 9 + texts for name, texts in CHINESE.items()}
    check_metrics(root, columns, {"token_f1": None})


def test_special_tokens_in_most_predictions_are_null_unless_meant(root):
    columns = columns_of("<pad> a cat</s>|a cat")
    result = evaluate(root, columns)
    assert [name for name, value in result.metrics.items() if value is not None] == ["bleu", "chrf"]
    assert "skip_special_tokens" in result.notes["wer"]
    meant = evaluate(root / "meant", columns, "wer(as_logged=true), token_f1")
    assert meant.metrics == {"wer(as_logged=true)": 1, "token_f1": 0.4}
    assert not evaluate(root / "few", columns_of("a</s>|a; <s>b</s>|<s>b</s>; c|c"), "wer").notes


def texts_of(data, name):
    """The predictions and references of one system."""
    path = data / name
    if path.suffix == ".txt":
        return lines_of(path), lines_of(path.with_stem("references"))
    files = {"solution": path, "ground_truth": path.with_stem("answers")}
    return (
        [json.loads(one)[key] for one in file.read_bytes().splitlines()]
        for key, file in files.items()
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "asr/hypotheses.txt",
        "summaries/berts2s.txt",
        "summaries/ptgen.txt",
        "gsm8k/6b_verification.jsonl",
        "gsm8k/175b_finetuning.jsonl",
    ],
)
def test_public_data_gets_no_note_and_no_null(root, data, name):
    pred, target = texts_of(data, name)
    result = evaluate(root, {"pred": pred, "target": target})
    assert (len(result.metrics), result.notes) == (10, {})
    assert None not in result.metrics.values()
