"""An import path of ``read_lines`` that programs copied from the examples rely on."""

from .._text import read_lines

__all__ = ["read_lines"]
