"""The ``ragged-compile`` command."""
