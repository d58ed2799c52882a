"""Finds the table in a file, and gives the wanted columns as text, indexed by their lines."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas
import webencodings
from pyarrow import ArrowException, parquet, types

from opsreg.errors import LogError
from opsreg.logs.cells import refuse

LARGEST_TEXT, MOST_ROWS = 2**30, 10**8

_USUAL = {
    "user": r"(user|customer|member)(id)?|uid",
    "item": r"(item|movie|film|product)(id)?|[im]id",
    "rating": r"(user|star)?(rating|score)s?|stars",
    "time": r"(unix|rating|rated|event)?(timestamp|time|date|datetime)(utc)?|ts|ratedat|createdat",
}
"""Also the columns of a table that has no header, in their order."""
_UNIT = "\x1f"
"""In place of MovieLens's `::`, since pandas is quick only with one character."""
_SEPARATORS = (_UNIT, "\t", ";", "|", ",", " ")
_COMMENT = r"[ \t]*#(?!N/A|[A-Z/0]+[!?]|#+[,;\t])"
"""Not a spreadsheet's error."""
_MOST_TITLES = 100

Wanted = Mapping[str, str | None]
"""For each column that the caller has a word for, its name, or None for any of the usual ones."""


def read_table(path: Path, wanted: Wanted) -> pandas.DataFrame:
    try:
        with path.open("rb") as file:
            if file.peek(4)[:4] == b"PAR1":
                return _from_parquet(parquet.ParquetFile(file), wanted)
            if path.stat().st_size > LARGEST_TEXT:
                limit = f"the limit of {LARGEST_TEXT >> 30} GiB"
                raise LogError(f"it is larger than {limit}; save it as Parquet")
            return _from_text(webencodings.decode(file.read(), "utf-8")[0], wanted)
    except (OSError, ArrowException, csv.Error) as error:
        raise LogError(f"it cannot be read: {getattr(error, 'strerror', '') or error}") from None


def _from_parquet(file: parquet.ParquetFile, wanted: Wanted) -> pandas.DataFrame:
    if (rows := file.metadata.num_rows) > MOST_ROWS:
        raise LogError(f"it has {rows:,} rows, but the limit is {MOST_ROWS:,}")
    schema, columns = file.schema_arrow, {}
    for word, n in _places("it", schema.names, wanted).items():
        if types.is_nested(schema.types[n]):
            raise LogError(f"{schema.names[n]} is a {schema.types[n]}, but needs one value a row")
        own = file.read([schema.names[n]])[0].to_pandas(types_mapper=pandas.ArrowDtype)
        is_time = types.is_timestamp(schema.types[n])
        columns[word] = own.astype("string" if is_time else "large_string[pyarrow]").astype(
            "string"
        )
    table = pandas.DataFrame(columns).fillna("")
    return table.set_axis(pandas.RangeIndex(1, rows + 1, name="row"))


def _from_text(text: str, wanted: Wanted) -> pandas.DataFrame:
    if "\0" in text:
        raise LogError("it is not text; unpack it, or save it as CSV or Parquet")
    text = re.sub(r"\r*\n|\r", "\n", text.rstrip("\x1a"))
    start, separator, first, places = _start(text.split("\n", _MOST_TITLES)[:_MOST_TITLES], wanted)
    body = "".join(text.split("\n", start)[start:])
    body = body.replace("::", _UNIT) if separator == _UNIT else body
    cells = rf"(?:[^{separator}\n]*[{separator}]){{{len(first) - 1}}}"
    is_row = "(?!)" if separator == " " else rf"[^\W\d]{cells}"
    body = re.sub(rf"(?m)^{_COMMENT}(?!{is_row}).*", "", body)  # An id may be a #tag.
    if separator == " ":
        body = re.sub(r"(?m)^[ \t]+", "", body)
    body = re.sub(rf"(?m)(?<![{separator} \t])[{separator} \t]+$", "", body)
    try:  # The first line is as wide as the table, and puts the file's lines at their numbers.
        table = pandas.read_csv(
            io.StringIO(separator.join("x" * len(first)) + "\n" * (start + 1) + body),
            sep=r"\s+" if separator == " " else separator, header=None, dtype="string",
            na_filter=False, skip_blank_lines=False, skipinitialspace=True,
        )[1:].fillna("")  # fmt: skip
    except pandas.errors.ParserError as error:
        if said := re.search(r"line (\d+), saw (\d+)", str(error)):
            came = f"line {int(said[1]) - 1} has {said[2]} columns"
            raise LogError(f"{came}, but the table has {len(first)}") from None
        raise LogError(f"it cannot be read: {error}") from None
    table = table.apply(_unquoted).rename_axis("line")
    table = table[(table != "").any(axis=1)]
    if places is not None:  # Files that were joined repeat their header.
        table = table[(table != first).any(axis=1)]
    else:
        filled = [n for n, cell in enumerate(first) if cell]
        _require_ratings(table[filled[2]])
        places = {w: filled[n] for w, n in _places("with no header, it", [*_USUAL], wanted).items()}
    return pandas.DataFrame({word: table[n] for word, n in places.items()})


def _unquoted(cells: pandas.Series) -> pandas.Series:
    """Also of single quotes, and of the one that keeps a spreadsheet's number as text."""
    return (
        cells.str.normalize("NFKC")
        .str.strip()
        .str.replace(r"^'(.*)'$|^'(\d.*)", r"\1\2", regex=True)
    )


def _start(lines: list[str], wanted: Wanted) -> tuple[int, str, list[str], dict[str, int] | None]:
    """Below any titles: the first line, its separator and cells, and if a header its columns."""
    for n, line in enumerate(lines):
        remark = re.match(_COMMENT, line)
        for separator in _SEPARATORS:
            cells = _cells(line[remark.end() if remark else 0 :], separator)
            found = sum(bool(_matches(cells, *column)) for column in wanted.items())
            filled = [cell for cell in cells if cell]
            # NumPy writes a header as a remark. A sentence may name two columns by chance.
            is_doubtful = remark or separator == " "
            if found >= (len(wanted) if is_doubtful else 2) and not (remark and len(cells) > 4):
                return n, separator, cells, _places(f"line {n + 1}", cells, wanted)
            if len(filled) >= 3 and not remark and any(map(_is_number, filled[:2])):
                if len(filled) == len(_USUAL):
                    return n, separator, cells, None
                if n and len(_cells(lines[n - 1], separator)) == len(cells):
                    raise LogError(_advice(lines[n - 1 :], wanted))
                came = f"line {n + 1} has {len(filled)} columns"
                raise LogError(f"{came}, but without a header there must be 4: {', '.join(_USUAL)}")
    raise LogError(_advice(lines, wanted) or "it holds no events")


def _advice(lines: list[str], wanted: Wanted) -> str:
    names = ", ".join(name or word for word, name in wanted.items())
    first = next((line for line in lines if line.strip(" \t,;|")), None)
    return (
        f"no header names {names}, and it begins {first[:80]!r}; name its columns" if first else ""
    )


def _cells(line: str, separator: str) -> list[str]:
    line = line.replace("::", _UNIT) if separator == _UNIT else line
    row = next(csv.reader([line.strip(" ")], delimiter=separator, skipinitialspace=True), [])
    cells = [cell.strip().strip("\"'") for cell in row]
    return cells[: max((n + 1 for n, cell in enumerate(cells) if cell), default=0)]


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[+-]?\d+([.,]\d+)?([eE]\+?\d{1,2})?", cell))


def _matches(header: Sequence[str], word: str, name: str | None) -> list[int]:
    """By the name itself, else by its letters and digits, and else by the usual names."""

    def bare(text: str) -> str:
        return re.sub(r"[\W_]", "", re.split(r"[:(]", text.lower())[0])

    own = bare(name or "")
    return (
        [n for n, cell in enumerate(header) if cell == name]
        or [n for n, cell in enumerate(header) if own and bare(cell) == own]
        or [
            n
            for n, cell in enumerate(header)
            if re.fullmatch(_USUAL.get(name or word, "(?!)"), bare(cell))
        ]
    )


def _places(where: str, header: Sequence[str], wanted: Wanted) -> dict[str, int]:
    found = {word: _matches(header, word, name) for word, name in wanted.items()}
    for word, places in found.items():
        if len(places) != 1:
            what = f"the {word}" if wanted[word] is None else repr(wanted[word])
            raise LogError(
                f"{where} has {len(places)} columns for {what}, but needs 1; name one of {header}"
            )
    return {word: places[0] for word, places in found.items()}


def _require_ratings(cells: pandas.Series) -> None:
    """Without a header, this is the only sign that the columns are in the usual order."""
    stars = pandas.to_numeric(cells.str.replace(",", "."), errors="coerce")
    need = "must be 0 to 10; check the columns' order"
    refuse(cells.rename("rating"), (cells != "") & ~stars.between(0, 10).fillna(False), need)
