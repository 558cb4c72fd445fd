"""``CategoricalTensor``: integer codes into a vocabulary of strings."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from ragged_compile._torch.subclasses import allow_unbound_sizes, has_data, never_traced
from ragged_compile.tensors import arrow, checks
from ragged_compile.tensors.text import string_pool
from ragged_compile.tensors.text.base import CodedTensor
from ragged_compile.tensors.text.string_pool import MISSING
from ragged_compile.tensors.text.strings import StringTensor, as_strings
from ragged_compile.tensors.varlen.layout import list_true


class CategoricalTensor(CodedTensor):
    """Strings stored as ``codes`` into a 1-D ``vocabulary``. The code -1 is a missing value."""

    codes: Tensor
    vocabulary: StringTensor

    _inner = ("codes", "vocabulary")
    _remedy = "Work on its codes, or convert it with to_strings() or tolist()."

    @staticmethod
    @never_traced
    def __new__(cls: Any, codes: Any, vocabulary: Any) -> CategoricalTensor:
        device = getattr(codes, "device", None) or getattr(vocabulary, "device", None)
        vocabulary = _as_vocabulary(vocabulary, device)
        codes = checks.as_indices("codes", codes, vocabulary.device)
        checked = string_pool.checked_codes(codes, vocabulary.shape[0])
        return CategoricalTensor._assemble(codes if has_data(codes) else checked, vocabulary)

    @staticmethod
    @torch.compiler.disable
    def from_list(strings: Any, vocabulary: Any = None, *, device: Any = None) -> CategoricalTensor:
        """Encode nested lists of strings and None.

        The vocabulary defaults to the distinct strings in order of first appearance. A string
        outside a given one is an error.
        """
        device = device or getattr(vocabulary, "device", None)
        text = as_strings(strings, device)
        if vocabulary is None:
            distinct = dict.fromkeys(text.flatten().tolist())
            vocabulary = [string for string in distinct if string is not None]
        vocabulary = _as_vocabulary(vocabulary, text.device)
        codes = vocabulary.lookup(text)
        checks.refuse_first(
            (codes == MISSING) & ~text.is_missing(),
            lambda at: f"{text[at].item()!r} is not in the vocabulary",
        )
        return CategoricalTensor._assemble(codes, vocabulary)

    @staticmethod
    @torch.compiler.disable
    def from_arrow(array: Any) -> CategoricalTensor:
        """Convert an Arrow dictionary array of strings. Chunks get the union of their own."""
        parts: list[Any] = []
        dictionary = None
        for chunk in arrow.as_column(array, "dictionary", ("dictionary",)).chunks:
            if dictionary is None or not chunk.dictionary.equals(dictionary):
                dictionary = chunk.dictionary
                vocabulary = StringTensor.from_arrow(dictionary)
            codes = arrow.from_numbers(chunk.indices).to(torch.int64)
            codes = codes.masked_fill(arrow.from_numbers(chunk.indices.is_null()), MISSING)
            part = CategoricalTensor(codes, vocabulary)
            if dictionary.null_count:
                part.codes.masked_fill_(part.is_missing(), MISSING)
            parts.append(part)
        return parts[0] if len(parts) == 1 else cast(CategoricalTensor, torch.cat(parts))

    @never_traced
    def to_arrow(self) -> Any:
        """Return an Arrow dictionary array."""
        self._require_data("to_arrow()")
        arrow.require_flat(self)
        indices = arrow.to_numbers(self.codes, missing=self.codes == MISSING)
        return arrow.pyarrow().DictionaryArray.from_arrays(indices, self.vocabulary.to_arrow())

    @never_traced
    def to_strings(self) -> StringTensor:
        """Look every code up in the vocabulary. No text is copied."""
        return self.vocabulary._with_codes(string_pool.recode(self.codes, self.vocabulary._codes))

    @never_traced
    def lookup(self, strings: Any) -> Tensor:
        """Return the code of each string, or -1 for one outside the vocabulary."""
        return self.vocabulary.lookup(strings)

    @never_traced
    def align(self, vocabulary: Any) -> CategoricalTensor:
        """Recode into a vocabulary, or another categorical's. Strings outside it become missing."""
        if isinstance(vocabulary, CategoricalTensor):
            vocabulary = vocabulary.vocabulary
        vocabulary = _as_vocabulary(vocabulary, self.device)
        return self._assemble(self._codes_in(vocabulary), vocabulary)

    def _codes_in(self, vocabulary: StringTensor) -> Tensor:
        return string_pool.recode(self.codes, vocabulary.lookup(self.vocabulary))

    def _equals(self, other: Any) -> Tensor:
        # Both sides take the first code for a string, since a vocabulary may repeat one.
        mine = self._codes_in(self.vocabulary)
        is_coded = isinstance(other, CategoricalTensor)
        theirs = other._codes_in(self.vocabulary) if is_coded else self.lookup(other)
        return (mine == theirs) & (mine != MISSING)

    @classmethod
    def _share_codes(cls, tensors: Sequence[Any]) -> tuple[list[Tensor], CategoricalTensor]:
        first = tensors[0]
        vocabularies = {id(tensor.vocabulary): tensor.vocabulary for tensor in tensors}
        if len(vocabularies) == 1:
            return [tensor.codes for tensor in tensors], first
        words: Any = torch.cat(list(vocabularies.values()))
        firsts = words.lookup(words)
        is_first = firsts == torch.arange(words.shape[0], device=words.device)
        union = words.index_select(0, list_true(is_first))._trimmed()
        allow_unbound_sizes(firsts)
        new_codes = string_pool.recode(firsts, is_first.cumsum(0) - 1)
        sizes = [vocabulary.shape[0] for vocabulary in vocabularies.values()]
        tables = dict(zip(vocabularies, new_codes.split_with_sizes(sizes)))
        codes = [string_pool.recode(t.codes, tables[id(t.vocabulary)]) for t in tensors]
        return codes, cls._assemble(codes[0], union)

    def _details(self) -> str:
        return f"{super()._details()}, vocabulary={self.vocabulary._contents()}"

    def _to_stored(self) -> dict[str, Any]:
        return {"codes": self.codes, "vocabulary": self.vocabulary}

    @classmethod
    def _from_stored(cls, **fields: Any) -> CategoricalTensor:
        return cls(fields["codes"], fields["vocabulary"])._with_codes(fields["codes"].long())


def _as_vocabulary(strings: Any, device: Any) -> Any:
    vocabulary = as_strings(strings, device)
    if vocabulary.dim() != 1:
        raise ValueError(f"a vocabulary must be 1-D, but its shape is {list(vocabulary.shape)}")
    return vocabulary if device is None else vocabulary.to(device)
