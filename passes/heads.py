"""group_heads"""

from ragged_compile.rewrite import Editor


def group_heads(editor: Editor) -> None:
    return
