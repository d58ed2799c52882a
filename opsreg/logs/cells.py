"""Turns a column of text into ids, numbers or times, or names the cell that is in doubt."""

import hashlib
import re
import unicodedata
from datetime import datetime
from decimal import Decimal
from typing import Any

import numpy
import pandas
from pandas import Series

from opsreg.errors import LogError

_MARKS = ",.' \u00a0\u202f"
_GROUPED = "|".join(rf"[1-9]\d{{0,2}}(?:[{mark}]\d{{3}})+" for mark in _MARKS)
_NUMBER = r"[+-]?\d+(?:[.,]\d+)?(?:[eE][+-]?\d{1,2})?"
_MISSING = r"|(?i:nan|null|none|n/a)|NA|<NA>|\\N|#[A-Z/0#]+[!?]?"
_TRUTHS = {"true": "1", "yes": "1", "false": "0", "no": "0"}
_DAY_AND_MONTH = r"^(\d{1,2})[/.-](\d{1,2})[/.-](\d{4}|\d{2})\b,?(.*)"
_FEW = 100
"""Among so few values, two that differ only in case are taken for a slip."""
_SERIAL_DAYS = 10**4, 10**5
"""A spreadsheet's numbers for the days from 1927 to 2173."""


def refuse(cells: Series, wrong: Any, why: str) -> None:
    if len(bad := cells[wrong]):
        where = f"{cells.index.name} {bad.index[0]}"
        raise LogError(f"{where}: the {cells.name} is {bad.iloc[0][:60]!r}, but {why}")


def id_of(text: str) -> int:
    """A whole number is its own id. Any other text is 8 bytes of its BLAKE2b, little-endian."""
    if (whole := _whole(text := unicodedata.normalize("NFKC", text))) is not None:
        return (whole + 2**63) % 2**64 - 2**63
    if re.fullmatch(r"-?\d+[.,]\d+", text):
        text = f"{Decimal(text.replace(',', '.')).normalize():f}"
    digest = hashlib.blake2b(text.encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def _whole(text: str) -> int | None:
    if re.fullmatch(r"[+-]?\d{1,20}([.,]0{1,2})?", text):
        whole = int(re.split(r"[.,]", text)[0])
        return whole if -(2**63) <= whole < 2**64 else None
    if re.fullmatch(r"\d(\.\d+)?[eE]\+?\d\d?", text):  # If no digit was rounded away.
        number = Decimal(text)
        return int(number) if int(number.as_tuple().exponent) <= 0 == number % 1 else None
    if re.fullmatch(_GROUPED, text) and not re.fullmatch(r"\d+[.,]000", text):
        return int(re.sub(r"\D", "", text))
    return None


def ids(cells: Series, *, is_key: bool = False, is_text: bool = False) -> numpy.ndarray:
    """A key, as users and items are, is never missing. Among numbers, text is a slip."""
    refuse(cells, cells.str.contains("\ufffd"), "is not UTF-8; save the file as that")
    codes, distinct = cells.factorize()
    if is_key:
        refuse(cells, cells.str.fullmatch(_MISSING), "must be an id")
    if is_key and not is_text and cells.str.fullmatch(f"{_NUMBER}|{_GROUPED}").mean() >= 0.5:
        wrong = numpy.array([_whole(text) is None for text in distinct])[codes]
        refuse(
            cells, wrong, "must be a plain whole number like the others; or say that ids are text"
        )
    if not (is_key or is_text) and len(distinct) <= _FEW:
        spellings = pandas.DataFrame({"id": [*map(id_of, distinct)]})
        firsts = spellings.groupby(distinct.str.lower().str.rstrip("."))["id"].transform("first")
        wrong = (spellings["id"] != firsts).to_numpy()[codes]
        refuse(cells, wrong, "an earlier row spells it otherwise; or say that ids are text")
    return numpy.array([id_of(text) for text in distinct], numpy.int64)[codes]


def numbers(cells: Series) -> numpy.ndarray:
    """A missing one is NaN. The column shows whether a comma parts the decimals."""
    text = cells.str.lower().replace(_TRUTHS).str.replace(f"[{_MARKS[2:]}]", "", regex=True)
    has_commas, has_points = (
        text.str.contains(
            rf"[{a}](?:\d{{1,2}}|\d{{4,}})(?:e|$)|(?:^-?0|\d{{4}})[{a}]|[{b}].*[.,]"
        ).any()
        for a, b in (",.", ".,")
    )
    if not (has_commas or has_points):
        refuse(cells, text.str.contains(","), "its comma may part decimals or thousands")
    group, point = ".," if has_commas and not has_points else ",."
    is_plain = text.str.fullmatch(
        rf"[+-]?(?:\d*|\d{{1,3}}(?:[{group}]\d{{3}})+)(?:[{point}]\d*)?(?:e[+-]?\d+)?"
    )
    text = text.str.replace(group, "").str.replace(point, ".").where(is_plain)
    values = pandas.to_numeric(text, errors="coerce").to_numpy(float, na_value=numpy.nan)
    refuse(cells, ~numpy.isfinite(values) & ~cells.str.fullmatch(_MISSING), "must be a number")
    return values


def seconds(cells: Series, date_order: str | None) -> numpy.ndarray:
    """Since 1970. A date that has no zone is in UTC."""
    is_grouped = cells.str.fullmatch(_GROUPED) & (cells.str.len() > 7)
    text = cells.mask(is_grouped, cells.str.replace(r"\D", "", regex=True))
    is_compact = text.str.fullmatch(r"(?:19|20)\d\d[01]\d[0-3]\d(?:\d{6})?")
    is_number = (text.str.fullmatch(_NUMBER) & ~is_compact).to_numpy(bool)
    result = numpy.empty(len(cells))
    result[is_number] = _counted(text[is_number])
    result[~is_number] = _dated(text[~is_number], date_order)
    may_be_days = ((result >= _SERIAL_DAYS[0]) & (result < _SERIAL_DAYS[1])).all()
    is_unclear = is_number & (may_be_days | ((result < _SERIAL_DAYS[1]) & (result % 1 != 0)))
    refuse(cells, is_unclear, "may count days, as a spreadsheet's dates do; save it as a date")
    return result


def _counted(text: Series) -> numpy.ndarray:
    short = text[text.str.contains("[eE]")]
    is_cut = [int(Decimal(x.replace(",", ".")).as_tuple().exponent) > 2 for x in short]
    refuse(short, numpy.array(is_cut, bool), "has lost digits; save the column as whole numbers")
    counts = text.str.replace(",", ".").astype(float).to_numpy()
    thousands = numpy.ceil(numpy.log10(numpy.maximum(abs(counts) / (1e11 - 1), 1)) / 3)
    return (counts / 1000**thousands).round(6)  # Milli-, micro- or nanoseconds.


def _dated(cells: Series, order: str | None) -> numpy.ndarray:
    text = cells.str.replace(r"\s+", " ", regex=True)
    parts = text[text.str.match(_DAY_AND_MONTH)].str.extract(_DAY_AND_MONTH)
    first, second = parts[0].astype(int), parts[1].astype(int)
    order = order or ("dmy" if (first > 12).any() else "mdy" if (second > 12).any() else None)
    if order is None:
        doubt = "may have the day or the month first; pass --date-order dmy or mdy"
        refuse(cells[parts.index], first != second, doubt)
    day, month = (first, second) if order == "dmy" else (second, first)
    refuse(cells[parts.index], month > 12, f"the dates have the order {order}")
    years = {x: datetime.strptime(x, "%y").year if len(x) == 2 else x for x in parts[2].unique()}
    fields = zip(parts[2].map(years), month, day, parts[3], strict=True)
    text[parts.index] = [f"{y}-{m:02}-{d:02}{clock}" for y, m, d, clock in fields]
    # The library would take a missing year or day from today's date, or from the first.
    is_whole = text.str.contains(
        r"^\d{8}|\d{4}\W\w+\W\d|\d\W+[A-Za-z]{3,}\W+\d\d|[A-Za-z]{3}\W+\d+\W+\d{4}"
    )
    moments = pandas.to_datetime(text, format="ISO8601", utc=True, errors="coerce")
    others = pandas.to_datetime(text[moments.isna()], format="mixed", utc=True, errors="coerce")
    since = [(x - pandas.Timestamp(0, tz="UTC")).dt.total_seconds() for x in (moments, others)]
    counts = since[0].fillna(since[1]).to_numpy()
    refuse(cells, numpy.isnan(counts) | ~is_whole, "must be seconds since 1970 or a date")
    return counts
