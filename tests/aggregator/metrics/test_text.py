"""Text metrics against rouge-score, NLTK, sacreBLEU, jiwer and torchmetrics' SQuAD."""

import itertools
import random
import re
import sys
from pathlib import Path

import jiwer
import numpy as np
import pytest
import sacrebleu

from aggregator.metrics.text import porter, rouge
from aggregator.metrics.text.pairs import Pairs
from aggregator.metrics.text.tokenizers import TOKENIZERS
from tests.support.jobs import evaluate, write_ranks
from tests.support.metric_harness import check_metrics
from tests.support.processes import run
from tests.support.references import ROUGES, lines_of, references_of, rouge_score
from tests.support.slow_mark import some_quick

USUAL = ["exact_match", "token_f1", *ROUGES, "bleu", "chrf", "wer", "cer"]
TEXT = "the The a an cat cats Cat's running runs ran 3.5 U.S. café well-known , . dying £5"
WORDS = TEXT.split()
GAPS = [" "] * 12 + ["\n", "\n", "\n\n", "  ", "\t", "\r\n", "\xa0"]


def random_columns(seed, most_references=None, size=60):
    rng = random.Random(seed)

    def text():
        length = rng.choice([0, 1, 2, 8, 8, 20, 20, 90])
        return "".join(rng.choice(WORDS) + rng.choice(GAPS) for _ in range(length))

    preds = [text() for _ in range(size)]

    def reference(pred):
        return rng.choice([text(), text(), pred, pred.upper(), pred[: len(pred) // 2] + text()])

    if most_references is None:
        return {"pred": preds, "target": [reference(pred) for pred in preds]}
    several = [[reference(p) for _ in range(rng.randint(1, most_references))] for p in preds]
    return {"pred": preds, "target": several}


@pytest.mark.parametrize("most_references", [None, 3])
@pytest.mark.sweep
def test_rouge_equals_rouge_score(root, most_references):
    columns = random_columns(1, most_references)
    plain, stemmed = "(tokenizer=ascii)", "(tokenizer=ascii, stem=true)"
    expected = {**rouge_score(columns, plain), **rouge_score(columns, stemmed, use_stemmer=True)}
    check_metrics(root, columns, expected, metrics=[f"rouge{plain}", f"rouge{stemmed}"])


def test_bigram_keys_do_not_overflow_with_a_vast_vocabulary():
    columns = random_columns(2)
    compared = rouge._compare(
        Pairs(columns["pred"], references_of(columns), [], [], []), "ascii", 0
    )
    vast = rouge._Comparisons(compared.preds, compared.references, 2**30)
    assert rouge._rouge_n(2, vast).mean() == pytest.approx(rouge_score(columns)["rouge2"])


@pytest.mark.slow
def test_the_stemmer_equals_nltk():
    from nltk.stem import porter as reference

    # NLTK's source names every ending and irregular form, and has examples of each rule.
    known = sorted(
        set(re.findall("[a-z0-9]+", Path(reference.__file__).read_text("utf-8").lower()))
    )
    endings = [*porter._DOUBLE_ENDINGS, *porter._DERIVED_ENDINGS, *porter._LAST_ENDINGS]
    inflections = "s ss sses ies ied eed ed ing y ly logy logi ally sion tion ion e ll at bl iz"
    endings += inflections.split()
    rng = random.Random(0)
    bases = ("".join(rng.choices("aeiouyybtlszwx1", k=rng.randint(0, 5))) for _ in range(60_000))
    words = known + [base + "".join(rng.choices(endings, k=rng.randint(0, 3))) for base in bases]
    words += [word + ending for word in known for ending in ("s", "ed", "ing", "ly")]
    stem = reference.PorterStemmer().stem
    assert [w for w in words if porter.stem(w) != (stem(w) if len(w) > 3 else w)] == []


@pytest.mark.slow
@pytest.mark.fresh
def test_stemmed_rouge_imports_nothing_slow(root):
    batch = ([0], {"pred": ["running cats"], "target": ["cat runs"]})
    write_ranks(root, [[batch]], size=1)
    script = (
        "import sys, aggregator\n"
        "(result,) = aggregator.aggregate(sys.argv[1], 'rouge(stem=true)')\n"
        "print(result.metrics['rouge1(stem=true)'], {'nltk', 'pandas'} & set(sys.modules))"
    )
    assert run([sys.executable, "-c", script, root]).stdout == "1.0 set()\n"


def test_line_breaks_part_sentences_for_rouge_lsum_alone(root):
    columns = {"pred": ["a b\nc d", "e"], "target": ["c d\na b", "e"]}
    result = check_metrics(root, columns, {"rouge1": 1.0, "rougeL": 0.75, "rougeLsum": 1.0})
    assert result.to_pandas()["pred"].tolist() == columns["pred"]


@pytest.mark.parametrize(
    ("pred", "target", "value"),
    [
        ("schön über Bär", "schän äber Bür", 0),
        ("кот спит дома", "кот спит", 0.8),
        ("猫在睡觉。2024", "猫睡觉", 0.75),
        ("١٢", "١٢", 1),
    ],
)
def test_rouge_keeps_every_script_unless_told_otherwise(root, pred, target, value):
    columns = {"pred": [pred], "target": [target]}
    expected = {"rouge1": value, **rouge_score(columns, "(tokenizer=ascii)")}
    result = evaluate(root, columns, list(expected))
    assert (result.metrics, result.notes) == (pytest.approx(expected), {})


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Кот, СПИТ_дома!", "кот спит дома"),
        ("GPU是快的。ｺｰヒーです", "gpu 是 快 的 コ ー ヒ ー で す"),
        ("हिन्दी भाषा। 한국어 말", "हिन्दी भाषा 한국어 말"),
        ("cafe\u0301 ❤\ufe0f แมว", "café แ ม ว"),
    ],
)
def test_the_unicode_tokenizer(text, words):
    assert TOKENIZERS["unicode"](text) == words.split()


def test_the_tokenizers_agree_on_ascii(root):
    columns = {k: [t.replace("é", "e") for t in texts] for k, texts in random_columns(3).items()}
    expected = rouge_score(columns, "(stem=true)", use_stemmer=True)
    check_metrics(root, columns, expected)


SACREBLEU_OPTIONS = [
    ("BLEU", {}),
    ("BLEU", {"tokenize": "intl", "lowercase": True}),
    ("BLEU", {"tokenize": "char", "max_ngram_order": 2}),
    ("BLEU", {"tokenize": "zh"}),
    ("BLEU", {"smooth_method": "add-k", "smooth_value": 2.5, "effective_order": True}),
    ("CHRF", {}),
    ("CHRF", {"word_order": 2, "lowercase": True}),
    ("CHRF", {"char_order": 3, "beta": 1, "whitespace": True, "eps_smoothing": True}),
]


@pytest.mark.parametrize("most_references", [None, 3])
@pytest.mark.sweep
def test_bleu_and_chrf_equal_sacrebleu(root, most_references):
    columns, expected, cited = random_columns(4, most_references, size=30), {}, {}
    streams = list(itertools.zip_longest(*references_of(columns)))
    for kind, options in SACREBLEU_OPTIONS:
        name = f"{kind.lower()}({','.join(f'{key}={value}' for key, value in options.items())})"
        scorer = getattr(sacrebleu, kind)(**options)
        expected[name] = scorer.corpus_score(columns["pred"], streams).score
        cited[name] = str(scorer.get_signature())
    result = check_metrics(root, columns, expected)
    assert {name: result.signatures[name].split(" signature=")[1] for name in cited} == cited


def test_a_tokenizer_that_downloads_is_refused(root):
    with pytest.raises(ValueError, match="tokenize must be one of 13a"):
        evaluate(root, {"pred": ["a"], "target": ["a"]}, ["bleu(tokenize=flores200)"])


def test_error_rates_equal_jiwer(root):
    columns = random_columns(5)
    texts = columns["target"], columns["pred"]
    check_metrics(root, columns, {"wer": jiwer.wer(*texts), "cer": jiwer.cer(*texts)})


def test_wer_is_over_the_corpus_and_leaves_extras_unchanged(root):
    extra = [{"doc": "x", "page": 1}, {"doc": "y", "page": 2}]
    columns = {"pred": ["a b", "d"], "target": ["a b c", "d"], "extra": extra}
    frame = check_metrics(root, columns, {"wer": 0.25}).to_pandas()
    assert {name: frame[name].tolist() for name in columns} == columns


def test_error_rates_take_one_reference(root):
    check_metrics(root / "one", {"pred": ["a b"], "target": [["a c"]]}, {"wer": 0.5})
    columns = {"pred": ["a", "b"], "target": [["a"], ["b", "c"]]}
    result = check_metrics(root / "two", columns, {"wer": None, "cer": None})
    assert "several. This applies to 1 of 2 rows: ids 1." in result.notes["wer"]


def test_answers_equal_squad(root):
    from torchmetrics.functional.text import squad
    from torchmetrics.functional.text.squad import _normalize_text

    columns = random_columns(6, 3, size=200)
    # torchmetrics keeps the references that normalise to nothing, which SQuAD 2.0 drops.
    answers = [[*filter(_normalize_text, texts)] or [""] for texts in columns["target"]]
    found = squad(
        [{"id": i, "prediction_text": text} for i, text in enumerate(columns["pred"])],
        [{"id": i, "answers": {"text": texts}} for i, texts in enumerate(answers)],
    )
    expected = {f"squad_{name}": value.item() for name, value in found.items()}
    shares = {
        "exact_match(normalize=true)": expected["squad_exact_match"] / 100,
        "token_f1(normalize=true)": expected["squad_f1"] / 100,
    }
    # torchmetrics sums in float32.
    check_metrics(root, columns, expected | shares, tolerance=1e-6, metrics=["squad", *shares])


def test_no_references_is_an_unanswerable_question_and_otherwise_missing(root):
    columns = {"pred": ["", "cat", "dog"], "target": [[], [], ["dog"]]}
    expected = {**dict.fromkeys(USUAL), "exact_match": 2 / 3, "token_f1": 2 / 3}
    assert "ids 0, 1" in check_metrics(root, columns, expected).notes["bleu"]


@pytest.mark.parametrize(
    "columns",
    [
        {"pred": ["a", "b"], "target": ["a", None]},
        {"pred": ["a", "b"], "target": [["a"], ["b", None]]},
    ],
)
def test_a_reference_of_none_is_null_and_named(root, columns):
    result = check_metrics(root, columns, dict.fromkeys(USUAL), task="text")
    assert all("missing values at id 1" in result.notes[name] for name in USUAL)


def test_only_empty_strings(root):
    expected = {**dict.fromkeys(USUAL, 0.0), "exact_match": 1.0, "token_f1": 1.0}
    expected |= {"wer": None, "cer": None}
    check_metrics(root, {"pred": ["", ""], "target": ["", ""]}, expected)


def test_a_weight_counts_as_repeats_do(root):
    columns, weight = random_columns(7, size=12), np.arange(12) % 3
    repeated = {name: np.repeat(texts, weight).tolist() for name, texts in columns.items()}
    expected = evaluate(root / "repeated", repeated).metrics
    assert sorted(expected) == sorted(USUAL)
    check_metrics(root, {**columns, "weight": weight}, {**expected, "bleu": None, "chrf": None})


def published(folder, *labels):
    """The numbers of each row that begins with these labels, in the data's own description."""
    rows = (line.strip("| ").split(" | ") for line in lines_of(folder / "SOURCE.md"))
    cells = [row[len(labels) :] for row in rows if tuple(row[: len(labels)]) == labels]
    return [[float(cell) for cell in row] for row in cells if row[0][0].isdigit()]


@pytest.mark.slow
@pytest.mark.parametrize("system", some_quick(["berts2s", "ptgen"], quick=["ptgen"]))
@pytest.mark.parametrize("lines", [1, 4])
def test_xsum(root, data, system, lines):
    folder, columns, expected = data / "summaries", {}, {}
    for name, file in (("pred", system), ("target", "references")):
        texts = lines_of(folder / f"{file}.txt")
        columns[name] = ["\n".join(texts[at : at + lines]) for at in range(0, len(texts), lines)]
    for stem in ("False", "True"):
        values = published(folder, system, stem)[lines > 1]
        names = (f"{name}(tokenizer=ascii, stem={stem})" for name in ROUGES)
        expected.update(zip(names, values, strict=True))
    if lines == 1:
        expected["bleu"], expected["chrf"] = published(folder, system)[0]
    check_metrics(root, columns, expected)


def test_speech_recognition(root, data):
    pred, target = (lines_of(data / "asr" / f"{n}.txt") for n in ("hypotheses", "references"))
    expected = {name: published(data / "asr", name.upper())[0][0] for name in ("wer", "cer")}
    check_metrics(root, {"pred": pred, "target": target}, expected)


def test_a_reference_that_normalises_to_nothing_counts_only_when_alone(root):
    columns = {"pred": ["", ""], "target": [["the", "cat"], ["the"]]}
    check_metrics(root, columns, {"squad_exact_match": 50, "squad_f1": 50})
