"""Writes the table of runs as a DataFrame, Markdown, CSV or LaTeX. Names stay text in each."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable
from typing import TYPE_CHECKING

from aggregator.analysis.table import Cell, Table
from writer.format.result_text import printable

if TYPE_CHECKING:
    import pandas as pd

_SIGNS = {"better": "▲", "worse": "▼", "not told apart": "≈", "different": "≠"}
_UNLIKE = "†"
# An underscore inside a word starts no emphasis.
_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")
# LaTeX's default font encoding lacks these, and the ogonek. T1 is there without a package.
_T1_SYMBOLS = {
    '"': "textquotedbl",
    "þ": "th",
    "Þ": "TH",
    "ð": "dh",
    "Ð": "DH",
    "đ": "dj",
    "Đ": "DJ",
}
_GREEK = (
    *("alpha", "beta", "gamma", "delta", "epsilon", "zeta", "eta", "theta", "iota", "kappa", "mu"),
    *("nu", "xi", "pi", "rho", "sigma", "tau", "upsilon", "phi", "chi", "psi", "omega"),
)
_LATEX = str.maketrans(
    {
        **{one: f"\\{one}" for one in "&%$#_{}"},
        # After the end of a row these would be its arguments, and -- and ,, make ligatures.
        **{one: f"{{{one}}}" for one in "[]*-,"},
        **{one: rf"\UseTextSymbol{{T1}}{{\{name}}}" for one, name in _T1_SYMBOLS.items()},
        **{
            one: rf"{{\fontencoding{{T1}}\selectfont\k{{{letter}}}}}"
            for one, letter in zip("ąęįųĄĘĮŲ", "aeiuAEIU", strict=True)
        },
        **{unicodedata.lookup(f"GREEK SMALL LETTER {name}"): rf"$\{name}$" for name in _GREEK},
        "λ": r"$\lambda$",  # Unicode spells it "lamda"
        "'": r"\textquotesingle{}",
        "`": r"\textasciigrave{}",
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
        "▲": r"$\bigtriangleup$",
        "▼": r"$\bigtriangledown$",
        "≈": r"$\approx$",
        "≠": r"$\neq$",
        "†": r"$\dagger$",
    }
)


def as_grid(table: Table, escape: Callable[[str], str] = str) -> list[list[str]]:
    """Gives the header and then the rows, as people read them."""
    header = ["run", "step", *(one.title for one in table.columns)]
    body = [
        [row.run, str(row.step), *(_text_of(one.cells[row]) for one in table.columns)]
        for row in table.rows
    ]
    return [[escape(printable(text)) for text in line] for line in (header, *body)]


def footnotes(table: Table) -> list[str]:
    """Explains the signs that the table uses, and then gives its notes."""
    cells = [cell for column in table.columns for cell in column.cells.values()]
    lines = ["After ± is the standard error."]
    if table.baseline:
        verdicts = {"better", "worse", "not told apart", *(cell.verdict for cell in cells)}
        signs = ", ".join(f"{sign} {word}" for word, sign in _SIGNS.items() if word in verdicts)
        lines.append(f"Against {table.baseline}, by a paired test at 5%: {signs}.")
    if any(cell.mark and cell.value is not None for cell in cells):
        lines.append(f"{_UNLIKE} marks other samples or another recipe, and is in no average.")
    return [printable(line) for line in (*lines, *table.notes)]


def as_frame(table: Table) -> pd.DataFrame:
    import pandas as pd

    tested = ("difference", "p", "verdict") if table.baseline else ()
    columns = {"run": [row.run for row in table.rows], "step": [row.step for row in table.rows]}
    numbers = {
        column.title if part == "value" else f"{column.title} {part}": pd.Series(
            [getattr(column.cells[row], part) for row in table.rows],
            dtype=object if part in ("mark", "verdict") else float,
        )
        for column in table.columns
        for part in ("value", "stderr", *tested, "mark")
    }
    frame = pd.DataFrame({**columns, **numbers})
    frame.attrs["notes"] = table.notes
    return frame


def as_csv(table: Table) -> str:
    def as_text(name: str) -> str:
        return re.sub(r"^(?=\s*[=+\-@])", "'", printable(name))  # or a spreadsheet would run it

    frame = as_frame(table).assign(run=[as_text(row.run) for row in table.rows])
    return str(frame.rename(columns=as_text).to_csv(index=False, lineterminator="\n"))


def as_markdown(table: Table) -> str:
    def escape(text: str) -> str:
        return _MARKDOWN.sub(r"\\\g<0>", text)

    header, *body = as_grid(table, escape)
    rule = ["---", *["---:"] * (len(header) - 1)]
    lines = [f"| {' | '.join(line)} |" for line in (header, rule, *body)]
    return "\n".join([*lines, "", *(f"- {escape(line)}" for line in footnotes(table)), ""])


def as_latex(table: Table) -> str:
    # pdfLaTeX reads no combining accent, and macOS may store a folder's name with those.
    grid = as_grid(table, lambda text: unicodedata.normalize("NFC", text).translate(_LATEX))
    for line in grid[1:]:
        line[1:] = [cell.replace("{-}", "$-$") for cell in line[1:]]
    header, *body = (" & ".join(line) + r" \\" for line in grid)
    begin = rf"\begin{{tabular}}{{l{'r' * (len(grid[0]) - 1)}}}"
    lines = [begin, r"\hline", header, r"\hline", *body, r"\hline", r"\end{tabular}"]
    return "\n".join([*lines, *(f"% {line}" for line in footnotes(table)), ""])


WRITERS = {".md": as_markdown, ".csv": as_csv, ".tex": as_latex}


def _text_of(cell: Cell) -> str:
    if cell.value is None:
        return cell.mark or ""
    style = ".2e" if 0 < abs(cell.value) < 1e-3 else ".4f"
    error = "" if cell.stderr is None else f"± {cell.stderr:{style}}"
    sign = _UNLIKE if cell.mark else _SIGNS.get(cell.verdict or "")
    return " ".join(filter(None, [f"{cell.value:{style}}", error, sign]))
