"""Formats tables as plain text, Markdown, LaTeX and CSV, and escapes the text in their cells."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from tabulate import tabulate

type TextRows = Sequence[Mapping[str, str]]

_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "|": r"\textbar{}", "^": r"\^{}", "~": r"\textasciitilde{}"}
    | {"<": r"\ensuremath{<}", ">": r"\ensuremath{>}"}
)
# pdfLaTeX rejects Greek letters in text. These are the ones that have a command.
for _letter in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ":
    _name = unicodedata.name(_letter).split()[-1].replace("LAMDA", "LAMBDA")
    _command = _name.lower() if _letter.islower() else _name.title()
    _LATEX_ESCAPES[ord(_letter)] = rf"\ensuremath{{\{_command}}}"


def format_table(rows: TextRows, table_format: str = "simple") -> str:
    cells = [{name: escape_unprintable(cell) for name, cell in row.items()} for row in rows]
    return tabulate(cells, "keys", table_format, disable_numparse=True) + "\n"


def format_markdown(rows: TextRows) -> str:
    escaped = [{name: escape_markdown(cell) for name, cell in row.items()} for row in rows]
    return format_table(escaped, "pipe")


def format_latex(rows: TextRows, notes: Sequence[str] = ()) -> str:
    header = list(map(escape_latex, rows[0]))
    cells = [list(map(escape_latex, row.values())) for row in rows]
    return format_tabular(header, cells, "l" * len(header), notes)


def format_tabular(
    header: Sequence[str], rows: Sequence[Sequence[str]], alignment: str, notes: Sequence[str]
) -> str:
    """A booktabs tabular of LaTeX cells, preceded by `notes` as comments."""
    # A leading [ or * would be parsed as an argument of the preceding line break.
    lines = [re.sub(r"^(?=[\[*])", "{}", " & ".join(row)) + r" \\" for row in (header, *rows)]
    comments = [f"% {escape_unprintable(note)}" for note in notes]
    body = [r"\toprule", lines[0], r"\midrule", *lines[1:], r"\bottomrule"]
    return "\n".join([*comments, rf"\begin{{tabular}}{{{alignment}}}", *body, "\\end{tabular}\n"])


def format_csv(rows: Sequence[Mapping[str, Any]]) -> str:
    def format_cell(value: Any) -> Any:
        if isinstance(value, str):  # Spreadsheets evaluate these prefixes as formulas.
            return f"'{value}" if re.match(r"\s*[=+\-@]", value) else value
        if isinstance(value, float):
            return "" if math.isnan(value) else f"{value:.8g}"
        return value

    text = io.StringIO()
    columns = list({name: None for row in rows for name in row})
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(escape_unprintable(name) for name in columns)
    writer.writerows([format_cell(row.get(name)) for name in columns] for row in rows)
    return text.getvalue()


def escape_latex(text: str) -> str:
    return escape_unprintable(text).translate(_LATEX_ESCAPES)


def escape_markdown(text: str) -> str:
    """Escapes Markdown's inline syntax, but not inner underscores or brackets that form no link."""
    syntax = r"[\\`*|<>&$~#]|(?<![^\W_])_|_(?![^\W_])|\](?=[(:\[])"
    return re.sub(syntax, r"\\\g<0>", escape_unprintable(text))


def escape_unprintable(text: object) -> str:
    """Replaces control characters and a path's non-UTF-8 bytes with backslash escapes."""

    def escape_character(character: str) -> str:
        # Python decodes the invalid byte 0xNN of a file name as the surrogate U+DCNN.
        return ascii(character)[1:-1].replace(r"\udc", r"\x")

    return "".join(c if c.isprintable() else escape_character(c) for c in str(text))
