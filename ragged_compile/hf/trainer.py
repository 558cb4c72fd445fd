"""Let ``TrainingArguments(torch_compile_backend="ragged")`` through.

The Trainer hands the name to accelerate, which checks it against a closed enum of its own and not
against torch's registry.
"""

from __future__ import annotations

from typing import Any

_NAME = "RAGGED"


def register_backend_name() -> None:
    try:
        from accelerate.utils import DynamoBackend
    except ImportError:
        return
    backends: Any = DynamoBackend
    if _NAME in backends.__members__:
        return
    member = str.__new__(backends, _NAME)
    vars(member).update(_name_=_NAME, _value_=_NAME, __objclass__=backends)
    type.__setattr__(backends, _NAME, member)
    backends._member_map_[_NAME] = backends._value2member_map_[_NAME] = member
