"""`extract=`: finds the final answer in a generated text."""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

from aggregator.metrics.definition import Undefined
from aggregator.metrics.text import mathematics

# The prompt may hold the opening tag, and a generation that was cut off lacks the closing one.
_BLOCK = "(?:think|thinking|reasoning)"
_REASONING = re.compile(rf"\A.*[<\[]/{_BLOCK}[>\]]|[<\[]{_BLOCK}[>\]].*", re.DOTALL | re.IGNORECASE)

_DECIMAL = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d{1,3}\b)?"
_NUMBER = re.compile(rf"((?<![\w)])-\\?[$€£]?)?({_DECIMAL})(?:/({_DECIMAL}))?")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac(?:\{(-?\d+)\}|(\d))(?:\{(\d+)\}|(\d))")
_MIXED_NUMBER = re.compile(r"(?<![\d.,/])(\d{1,9}) +(\d{1,9})/(\d{1,9})(?![\d/])")
_POWER_OF_A_UNIT = re.compile(r"(?<=[A-Za-z}])\^\{?-?\d\}?")
_MINUS = re.compile(r"\u2212|(?<![\w)])\u2013(?=\d)")
_LATEX_COMMA = re.compile(r"\{,\}|,\\!|(?<=\d)\\,(?=\d)")

# "A" and "I" are words too, "B or C" is no answer, and nor is a letter that is ruled out.
_NOT_RULED_OUT = r"(?![ )*]*(?:is (?:not\b|incorrect|wrong|false)|isn't))"
_LETTER = (
    r"(?![AI] (?!because|since|given|as\b|is\b)[a-z])([A-J]|(?<=\()[a-j](?=\)))(?![\w'\u2019])"
    rf"(?![ )*]*(?:or|and|/) ?[(*]*[A-J]\b){_NOT_RULED_OUT}"
)
_STATED = re.compile(
    r"(?:(?i:\b(?:answer|correct (?:option|choice))\b"
    r"(?:[\s*:>\"]|is\b|would be|option|choice)*)"
    rf"|\\boxed)(?:[\s*$(\[{{\"']|\\(?:boxed|text\w*|math\w+|\())*{_LETTER}"
)
_ALONE = re.compile(r"[\s*(\[]*([A-Ja-j])[\s*)\].]*")
_LABELLED = re.compile(
    rf"(?:^[ *(]*([A-J])(?:[ *]*$|[.):](?!\w))|(?<!not )\(([A-J])\)){_NOT_RULED_OUT}", re.MULTILINE
)


def _as_one_fraction(mixed: re.Match[str]) -> str:
    whole, above, below = map(int, mixed.groups())
    return f"{whole * below + above}/{below}" if above < below else mixed[0]


def _last_number(text: str) -> Fraction | None:
    text = _POWER_OF_A_UNIT.sub("", _LATEX_COMMA.sub(",", _MINUS.sub("-", text)))
    text = _LATEX_FRACTION.sub(r"\1\2/\3\4", re.sub(r"(?<=\d)(?=\\[dt]?frac)", " ", text))
    text = _MIXED_NUMBER.sub(_as_one_fraction, text)
    if not (found := _NUMBER.findall(text)):
        return None
    sign, *parts = found[-1]
    above, below = (Fraction(Decimal(part.replace(",", "") or 1)) for part in parts)
    return (-above if sign else above) / below if below else None


def _choice(text: str) -> str | None:
    """Takes the last letter stated, or one alone on the last line, or the only one labelled."""
    if stated := _STATED.findall(text):
        return str(stated[-1]).upper()
    if alone := _ALONE.fullmatch(text.strip().rpartition("\n")[2]):
        return alone[1].upper()
    labelled = {"".join(groups) for groups in _LABELLED.findall(text)}
    return labelled.pop() if len(labelled) == 1 else None


def _last_match(pattern: str | None, text: str) -> str | None:
    if not pattern:
        raise Undefined(
            "extract=pattern needs a regular expression in the config, such as "
            "options = { pattern = 'Answer: (.+)' }."
        )
    try:
        matches = list(re.finditer(pattern, text))
    except re.error as error:
        raise Undefined(f"The pattern {pattern!r} is no regular expression: {error}.") from None
    groups = (matches[-1].groups() or [matches[-1][0]]) if matches else []
    return next((group.strip() for group in groups if group), None) or None


@dataclass(frozen=True)
class Extraction:
    """One way to find answers. None stands for a text in which there is none."""

    kind: str
    pattern: str | None
    timeout: str | None = None

    def answers(self, texts: Sequence[str]) -> Sequence[Hashable]:
        """Gives a value for each text. Those of the same answer are equal."""
        texts = [_REASONING.sub("", text) for text in texts]
        if self.kind == "math":
            return mathematics.number_answers(texts, slow_is_wrong=self.timeout == "wrong")
        if self.kind == "pattern":
            return [_last_match(self.pattern, text) for text in texts]
        return [(_last_number if self.kind == "number" else _choice)(text) for text in texts]

    def said_and_meant(self, pred: str, references: list[str]) -> tuple[Hashable, list[Hashable]]:
        """Finds the answer of a prediction, and those of its references."""
        *meant, said = self.answers([*references, pred])
        if self.kind == "pattern":  # a reference may be the bare answer
            meant = [one or text.strip() for one, text in zip(meant, references, strict=True)]
        return said, [one for one in meant if one not in (None, "")]
