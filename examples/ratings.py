"""Reads MovieLens ratings, as GroupLens ships them and as people save them again.

Without a header the columns are user, item, rating and time. With one they may come in any order,
among others. The whole file is held in memory.
"""

import codecs
import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

LARGEST_FILE = 2**30

_SEPARATORS = ("::", "\t", ";", "|", ",", " ")
_HEADINGS = {
    "user": r"(user|customer|member)(id)?|uid",
    "item": r"(item|movie|film|product)(id)?|[im]id",
    "rating": r"(user|star)?(rating|score)s?|stars",
    "time": r"(unix|rating|rated|event)?(timestamp|time|date|datetime)(utc)?|ts|ratedat|createdat",
}
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?([eE]\+?\d{1,2})?")
_COMMENT = re.compile(r"\s*#(?!N/A|[A-Z/0]+[!?]|#+[,;\t])")  # Not a spreadsheet's error.
_GROUPED = re.compile(r"\d{1,3}(?P<mark>[,.' \u00a0\u202f])\d{3}((?P=mark)\d{3})*")
_DAY_AND_MONTH = re.compile(r"(\d{1,2})([/.-])(\d{1,2})\2(\d{4}|\d{2})\b,?(.*)")
_DATES = ("%Y/%m/%d", "%Y-%m-%d", "%Y.%m.%d", "%Y-%b-%d", "%d %b %Y", "%d %B %Y", "%d-%b-%Y")
_DATES += ("%d-%b-%y", "%b %d %Y", "%B %d %Y", "%a %d %b %Y")
_CLOCKS = ("", " %H:%M:%S", " %H:%M", " %I:%M:%S %p", " %I:%M %p", " %H:%M:%S.%f", " %H:%M:%S %z")
_SERIAL_DAYS = range(10**4, 10**5)
"""A spreadsheet's numbers for the days from 1927 to 2173."""


class RatingsError(ValueError):
    """The file cannot be read without guessing."""


class Rating(NamedTuple):
    user: int
    item: int
    time: int
    """Seconds since 1970."""
    stars: float | None = None
    """Only if it was asked for."""


class _Row(NamedTuple):
    line: int
    cells: list[str]


def read_ratings(path: Path, date_order: str | None = None, stars: bool = False) -> list[Rating]:
    """`date_order`, `"dmy"` or `"mdy"`, settles dates that could be read either way.

    With `stars`, each row must give its rating's value.
    """
    try:
        lines = _lines(path)
        rows, columns = _table(lines, stars)
        times = [_Row(row.line, [row.cells[columns["time"]]]) for row in rows]
        order = date_order or _date_order(times)
        ratings = [_rating(row, columns, order, stars) for row in rows]
        if all(rating.time in _SERIAL_DAYS for rating in ratings):
            raise RatingsError(
                f"line {times[0].line}: the time {times[0].cells[0]!r} may count days, as a "
                "spreadsheet's dates do, or seconds; save it as a date"
            )
        return ratings
    except RatingsError as error:
        raise RatingsError(f"{path}: {error}") from None


def _lines(path: Path) -> list[tuple[int, str]]:
    try:
        if path.stat().st_size > LARGEST_FILE:
            raise RatingsError(f"it is larger than the limit of {LARGEST_FILE >> 30} GiB")
        data = path.read_bytes()
    except OSError as error:
        raise RatingsError(f"it cannot be read: {error.strerror}") from None
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if wide else "utf-8-sig", errors="replace").rstrip("\x1a")
    if "\0" in text:
        raise RatingsError("it is not text; unpack it, or save it as CSV")
    numbered = enumerate(re.split(r"\r*\n|\r", text), start=1)
    return [(n, line) for n, line in numbered if line.strip(' \t,;|:"\u00a0')]


def _split(line: str, separator: str) -> list[str]:
    if separator == "::" or '"' not in line:
        cells = line.split(None if separator == " " else separator)
    else:
        cells = next(csv.reader([line.strip(" ")], delimiter=separator, skipinitialspace=True))
    cells = [cell.strip().strip("\"'") for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _table(lines: list[tuple[int, str]], stars: bool) -> tuple[list[_Row], dict[str, int]]:
    """The data rows and each field's column. Titles above the table are passed over."""
    for start, (number, line) in enumerate(lines[:100]):
        for separator in _SEPARATORS:
            cells = _split(_COMMENT.sub("", line, 1) if _COMMENT.match(line) else line, separator)
            if _COMMENT.match(line) and not _names_the_columns(cells):
                continue
            if columns := _header(number, cells, stars):
                rows = _rows(lines[start + 1 :], separator, cells, max(columns.values()) + 1)
                return _some(list(rows)), columns
            filled = [n for n, cell in enumerate(cells) if cell]
            if len(filled) >= 3 and any(_NUMBER.fullmatch(cells[n]) for n in filled[:2]):
                if len(filled) != 4:
                    raise RatingsError(
                        f"line {number} has {len(filled)} columns, but without a header there "
                        "must be 4: user, item, rating, time"
                    )
                fields = dict(zip(("user", "item", "rating", "time"), filled, strict=True))
                return list(
                    _rows(lines[start:], separator, cells, len(cells), header=False)
                ), fields
    if not lines:
        raise RatingsError("it holds no ratings")
    raise RatingsError(
        f"line {lines[0][0]} is {lines[0][1][:60]!r}, but the table must start with a header "
        "that names user, item and time, or with a row of user, item, rating and time"
    )


def _some(rows: list[_Row]) -> list[_Row]:
    if not rows:
        raise RatingsError("it holds no ratings")
    return rows


def _names_the_columns(cells: list[str]) -> bool:
    """Whether a comment is a header, as NumPy writes one, and not a sentence about the table."""
    try:
        return len(cells) <= 4 and _header(0, cells, False) is not None
    except RatingsError:
        return False


def _header(line: int, cells: list[str], stars: bool) -> dict[str, int] | None:
    names = [re.sub(r"[^a-z]", "", re.split(r"[:(]", cell.lower())[0]) for cell in cells]
    found = {
        field: [n for n, name in enumerate(names) if re.fullmatch(pattern, name)]
        for field, pattern in _HEADINGS.items()
        if stars or field != "rating"
    }
    if sum(map(bool, found.values())) < 2:
        return None
    for field, columns in found.items():
        if len(columns) != 1:
            raise RatingsError(
                f"line {line} has {len(columns)} columns for the {field}, but needs 1: {cells}"
            )
    return {field: columns[0] for field, columns in found.items()}


def _rows(
    lines: list[tuple[int, str]], separator: str, first: list[str], least: int, header: bool = True
) -> Iterator[_Row]:
    for number, line in lines:
        cells = _split(line, separator)
        if _COMMENT.match(line) or (header and cells == first):  # Joined files repeat the header.
            continue
        if not least <= len(cells) <= len(first):
            raise RatingsError(
                f"line {number} has {len(cells)} columns, but the table has {len(first)}: "
                f"{line[:60]!r}"
            )
        yield _Row(number, cells)


def _rating(row: _Row, columns: dict[str, int], date_order: str | None, stars: bool) -> Rating:
    try:
        user, item = (_identifier(row.cells[columns[field]], field) for field in ("user", "item"))
        text = row.cells[columns["rating"]] if "rating" in columns else ""
        value = _stars(text) if text or stars else None
        time = _seconds(row.cells[columns["time"]], date_order)
        return Rating(user, item, time, value if stars else None)
    except ValueError as error:
        raise RatingsError(f"line {row.line}: {error}") from None


def _stars(text: str) -> float:
    """Without a header, this is the only sign that the columns are in the usual order."""
    with suppress(ValueError):
        if 0 <= (value := float(text.replace(",", "."))) <= 10:
            return value
    raise ValueError(f"the rating is {text!r}, but must be 0 to 10; check the columns' order")


def _identifier(text: str, field: str) -> int:
    if re.fullmatch(r"\+?\d{1,19}([.,]0{1,2})?", text):
        return int(re.split(r"[.,]", text)[0])
    if re.fullmatch(r"\d\.\d+[eE]\+?\d\d?", text):  # Whole, and with no digit rounded away.
        number = Decimal(text)
        if int(number.as_tuple().exponent) <= 0 and number == int(number):
            return int(number)
    if _GROUPED.fullmatch(text) and not re.fullmatch(r"\d+[.,]000", text):
        return int(re.sub(r"\D", "", text))
    raise ValueError(f"the {field} is {text!r}, but must be a plain whole number")


def _seconds(text: str, date_order: str | None) -> int:
    if _GROUPED.fullmatch(text) and len(text) > 7:
        text = re.sub(r"\D", "", text)
    if re.fullmatch(r"(19|20)\d\d[01]\d[0-3]\d(\d{6})?", text) or not _NUMBER.fullmatch(text):
        moment = _date(text, date_order)
        return int((moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp())
    number = Decimal(text.replace(",", "."))
    if int(number.as_tuple().exponent) > 2:
        raise ValueError(f"the time {text!r} has lost digits; save the column as a whole number")
    if number < 10**5 and number % 1:
        raise ValueError(f"the time {text!r} may count days or seconds; save it as a date")
    while abs(number) >= 10**11:  # Milli-, micro- or nanoseconds.
        number /= 1000
    return int(number)


def _date(text: str, order: str | None) -> datetime:
    plain = re.sub(r"\s*(UTC|GMT)$", "", re.sub(r"\s+", " ", text))
    if re.fullmatch(r"\d{14}", plain):
        plain = f"{plain[:8]}T{plain[8:]}"
    if match := _DAY_AND_MONTH.fullmatch(plain):
        first, _, second, year, clock = match.groups()
        day, month = (first, second) if order == "dmy" else (second, first)
        year = year if len(year) == 4 else str(datetime.strptime(year, "%y").year)
        plain = f"{year}-{int(month):02}-{int(day):02}{clock}"
    try:
        return datetime.fromisoformat(plain)
    except ValueError:
        pass
    for form in (date + clock for date in _DATES for clock in _CLOCKS):
        try:
            return datetime.strptime(plain.replace(",", ""), form)
        except ValueError:
            continue
    raise ValueError(f"the time is {text!r}, but must be seconds since 1970 or a date")


def _date_order(times: list[_Row]) -> str | None:
    """Day or month first, as shown by a number above 12."""
    dates = [(row.line, m) for row in times if (m := _DAY_AND_MONTH.fullmatch(row.cells[0]))]
    for _, match in dates:
        if max(int(match[1]), int(match[3])) > 12:
            return "dmy" if int(match[1]) > 12 else "mdy"
    for line, match in dates:
        if int(match[1]) != int(match[3]):
            raise RatingsError(
                f"line {line}: {match[0]!r} may have the day or the month first; "
                "pass --date-order dmy or mdy"
            )
    return None
