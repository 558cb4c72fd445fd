"""regroup_chains"""

from ragged_compile.rewrite import Editor


def regroup_chains(editor: Editor) -> None:
    return
