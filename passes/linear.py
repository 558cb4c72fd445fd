"""speed_up_linears"""

from ragged_compile.rewrite import Editor


def speed_up_linears(editor: Editor) -> None:
    return
