"""What the declarations say of each op: its routes by target and dtype, and its reference page."""

import inspect
from collections.abc import Iterable

import torch

from opsreg import targets
from opsreg.coverage.formats import markdown
from opsreg.registry.call import describe, dtype_name, tensors_among
from opsreg.registry.entry import Entry
from opsreg.registry.routing import route
from opsreg.registry.samples import Maker, draw

HEADERS = ("targets", "dtypes", "forward", "with backward")
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_TARGETS = ("cpu", "sm70", "sm75", "sm80", "sm86", "sm89", "sm90", "sm100", "sm120")


def matrix(entry: Entry) -> list[tuple[str, ...]]:
    """The best eager route of any sample. Targets and dtypes that agree share a row."""
    if entry.samples is None:
        return [("unknown without samples", "", "", "")]
    samples = {dtype: draw(entry, Maker(dtype)) for dtype in _DTYPES}
    runs: list[tuple[list[str], dict[tuple[str, str], list[str]]]] = []
    for name in _TARGETS:
        groups: dict[tuple[str, str], list[str]] = {}
        for dtype, drawn in samples.items():
            routes = _best(entry, drawn, name, False), _best(entry, drawn, name, True)
            groups.setdefault(routes, []).append(dtype_name(dtype))
        if runs and runs[-1][1] == groups:
            runs[-1][0].append(name)
        else:
            runs.append(([name], groups))
    return [
        (_span(names), "any" if len(groups) == 1 else ", ".join(dtypes), *routes)
        for names, groups in runs
        for routes, dtypes in groups.items()
    ]


def page(entries: Iterable[Entry]) -> str:
    parts = [
        "# The ops",
        "Made from the declarations by `opsreg ops --format markdown`. Each table has the best\n"
        "eager route of any of the op's samples. `explain` and the report give a real call's.",
    ]
    for entry in entries:
        parts += f"## `{entry.name}`", f"```python\n{_signature(entry)}\n```"
        parts += inspect.getdoc(entry.reference) or "", markdown.table(HEADERS, matrix(entry))
    return "\n\n".join(filter(None, parts)) + "\n"


def _best(entry: Entry, samples: list[dict[str, object]], target: str, backward: bool) -> str:
    routes = []
    for sample in samples:
        floats = {n: x for n, x in tensors_among(sample).items() if x.is_floating_point()}
        if backward and (entry.mutates or not floats):
            continue
        leaves = {name: x.detach().requires_grad_(backward) for name, x in floats.items()}
        with torch.enable_grad():
            routes.append(
                route(entry, describe(sample | leaves, targets.named(target), "eager")).route
            )
    return min(routes, key=entry.routes.index, default="-")


def _span(names: list[str]) -> str:
    gpus = [name for name in names if name != "cpu"]
    ends = "-".join(dict.fromkeys(gpus[:1] + gpus[-1:]))
    return ", ".join(filter(None, ["cpu" * ("cpu" in names), ends]))


def _signature(entry: Entry) -> str:
    lines, starred = list[str](), False
    for parameter in entry.signature.parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not starred:
            lines, starred = [*lines, "*"], True
        lines.append(str(parameter))
    returns = inspect.formatannotation(entry.signature.return_annotation)
    body = "".join(f"    {line},\n" for line in lines)
    return f"def {entry.name.partition('::')[2]}(\n{body}) -> {returns}: ...".replace(
        "torch.Tensor", "Tensor"
    )
