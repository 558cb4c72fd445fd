"""remove_padding"""

from ragged_compile.rewrite import Editor


def remove_padding(editor: Editor) -> None:
    return
