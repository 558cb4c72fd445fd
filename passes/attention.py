"""fuse_attention"""

from ragged_compile.rewrite import Editor


def fuse_attention(editor: Editor) -> None:
    return
