"""The versioned JSON form of a report."""

from __future__ import annotations

import dataclasses
import functools
import json
import types
import typing
from typing import Any

from ragged_compile.report.record import ReportRecord

FORMAT = "ragged-compile-report"
VERSION = 1


def dumps(report: ReportRecord) -> str:
    return json.dumps(
        {"format": FORMAT, "version": VERSION, **vars(report)}, default=vars, indent=1
    )


def loads(text: str | bytes) -> ReportRecord:
    try:
        data = json.loads(text)
    except ValueError as error:
        raise ValueError(f"the report is not valid JSON: {error}") from None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise ValueError(f'this JSON is not a report: expected "format": "{FORMAT}"')
    if data.get("version") != VERSION:
        raise ValueError(
            f"the report has version {data.get('version')!r}, but this release of ragged_compile "
            f"reads version {VERSION}"
        )
    return _build(ReportRecord, data, "report")


_field_types = functools.cache(typing.get_type_hints)


def _build(kind: Any, data: Any, path: str) -> Any:
    """Check ``data`` against a field's annotation and convert it. Unknown keys are ignored."""
    if isinstance(kind, types.UnionType):
        return None if data is None else _build(typing.get_args(kind)[0], data, path)
    is_record, is_list = dataclasses.is_dataclass(kind), typing.get_origin(kind) is tuple
    expected: Any = dict if is_record else list if is_list else kind
    if type(data) is not expected:
        found = "missing" if data is None else type(data).__name__
        raise ValueError(f"{path} must be of type {expected.__name__}, but it is {found}")
    if is_record:
        fields = _field_types(kind).items()
        return kind(**{name: _build(own, data.get(name), f"{path}.{name}") for name, own in fields})
    if is_list:
        own = typing.get_args(kind)[0]
        return tuple(_build(own, item, f"{path}[{index}]") for index, item in enumerate(data))
    return data
