"""Let the Trainer take ``torch_compile_backend="ragged"``.

It checks the name against a closed enum of accelerate's, and not against torch's registry. Upstream
adds one backend at a time: https://github.com/huggingface/accelerate/issues/1977
"""

from types import ModuleType


def allow_backend_name(dataclasses: ModuleType) -> None:
    backends, name = getattr(dataclasses, "DynamoBackend", None), "RAGGED"
    if backends is None or name in backends.__members__:
        return
    member = str.__new__(backends, name)
    vars(member).update(_name_=name, _value_=name, __objclass__=backends)
    type.__setattr__(backends, name, member)
    backends._member_map_[name] = backends._value2member_map_[name] = member
