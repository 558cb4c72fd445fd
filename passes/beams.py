"""read_through_gathers"""

from ragged_compile.rewrite import Editor


def read_through_gathers(editor: Editor) -> None:
    return
