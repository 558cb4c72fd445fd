"""The compiled ``forward``, and the libraries' calls, which tell it what outputs they use.

Pickles of accelerated models name this module and its classes.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import nn

from ragged_compile._torch import layers, recompiles
from ragged_compile._torch.modules import forward_hooks_of
from ragged_compile.api import compile_with
from ragged_compile.frontend.quantised import untraceable_layer
from ragged_compile.options import Options

from . import features, independence, libraries, outputs_used
from .outputs_used import Selection
from .overrides import Override


class _Use(NamedTuple):
    """The module that a library's call is about to run, and which outputs of it the call uses."""

    module: nn.Module
    selection: Selection


_use: ContextVar[_Use | None] = ContextVar("use", default=None)
# The modules of the model whose ``generate`` is running. It compiles their layers by itself.
generating: ContextVar[frozenset[nn.Module]] = ContextVar("generating", default=frozenset())


class CompiledForward(Override):
    # Whether a lone text runs beside another, and how many graphs there were when that was decided.
    _pairs, _graphs_seen = True, -1
    has_run = False
    notice: str | None = None  # why the first call left no graph

    def __init__(self, module: nn.Module, options: Options, fullgraph: bool) -> None:
        super().__init__(module, "forward")
        self.options, self.fullgraph = options, fullgraph
        self.compiled: dict[Selection, Callable[..., Any]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "compiled": {}, "_graphs_seen": -1, "has_run": False, "notice": None}

    def __call__(self, *args: Any, **inputs: Any) -> Any:
        if not self.is_active or layers.is_being_traced() or self.owner in generating.get():
            return self.call_stock(*args, **inputs)
        selection = self._selection()
        if selection not in outputs_used.DROP_FEATURES:
            return self._run(selection, *args, **inputs)
        # A plain dict, whatever kind of mapping the tokenizer returned.
        given, rest = dict(args[0]), args[1:]
        features.drop_unused(self.owner, given, inputs)
        if not inputs and features.is_lone_sequence(given) and self._may_pair(selection, given):
            paired = self._run(selection, features.with_neighbour(given), *rest)
            # That call may have compiled, because the model has changed.
            if self._may_pair(selection, given):
                return {name: found[:1] for name, found in paired.items()}
        result = self._run(selection, given, *rest, **inputs)
        self._may_pair(selection, given)
        return result

    def _run(self, selection: Selection, /, *args: Any, **inputs: Any) -> Any:
        if selection not in self.compiled:
            self.compiled.setdefault(selection, self._compile(selection))
        result = layers.call_with_room(self.compiled[selection], self.stock(), *args, **inputs)
        if not self.has_run:
            self.has_run = True
            if not layers.graphs_held(self.compiled[selection]):
                self.notice = _why_uncompiled(self.owner)
        return result

    def _may_pair(self, selection: Selection, given: outputs_used.Features) -> bool:
        """Looking through the model takes too long for each call, but a change brings a new graph.

        Undoing an edit does not recompile, so pairing then stays off.
        """
        graphs = recompiles.graphs_compiled()
        if self._pairs and self._graphs_seen != graphs:
            is_free = "padding" not in self.options.skip_passes and self.replaced is None
            self._pairs = is_free and features.takes_a_neighbour(self.owner)
            self._pairs = self._pairs and independence.are_texts_apart(self.owner, selection, given)
            self._graphs_seen = graphs
        return self._pairs

    def _selection(self) -> Selection:
        use = _use.get()
        selection = use.selection if use is not None and use.module is self.owner else None
        # A hook is a second user of the output, and may keep the input.
        if selection and (selection is outputs_used.everything or not forward_hooks_of(self.owner)):
            return selection
        if self.options.padding == "ignore" and libraries.takes_features(self.owner):
            return outputs_used.unpadded_features
        return outputs_used.unknown

    def _compile(self, selection: Selection) -> Callable[..., Any]:
        options = self.options
        if selection is not outputs_used.unknown:
            options = dataclasses.replace(options, padding="exact")
        function = layers.with_own_graphs(selection)
        return compile_with(function, options, fullgraph=self.fullgraph, isolated=True)


def _why_uncompiled(model: nn.Module) -> str:
    if layer := untraceable_layer([model]):
        return f"forward runs the stock way, because torch cannot trace its quantised {layer}"
    return "forward runs the stock way, at least in part, because torch cannot trace it whole"


class Entry(Override):
    """A library's own call. This one may use any output, at any position."""

    def selection(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Selection | None:
        """None if the outputs go to the caller as they are."""
        return outputs_used.everything

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        selection = self.selection(args, keywords)
        token = _use.set(selection and _Use(libraries.module_of(self.owner), selection))
        try:
            return self.stock()(*args, **keywords)
        finally:
            _use.reset(token)


class Encode(Entry):
    default_output = "sentence_embedding"

    def selection(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Selection | None:
        if len(args) > 1:
            keywords = {**dict(zip(self.__signature__.parameters, args)), **keywords}
        wanted = keywords.get("output_value", self.default_output)
        if wanted == "sentence_embedding":
            return outputs_used.sentence_embedding
        return outputs_used.token_embeddings if wanted == "token_embeddings" else None


class EncodeTokens(Encode):
    default_output = "token_embeddings"


class Predict(Entry):
    def selection(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Selection:
        return outputs_used.scores


class TokenStep(Entry):
    """The model step of a pipeline that uses the logits of real tokens only."""

    def selection(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Selection:
        return outputs_used.token_logits


class SequenceStep(Entry):
    """The model step of a pipeline that uses nothing but each sequence's logits."""

    def selection(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Selection:
        return outputs_used.logits


# By the library's class. The feature-extraction pipeline hands padded positions to its caller.
_ENTRIES: dict[str, tuple[str, type[Entry]] | None] = {
    "SentenceTransformer": ("encode", Encode),
    "SparseEncoder": ("encode", Encode),
    "MultiVectorEncoder": ("encode", EncodeTokens),
    "CrossEncoder": ("predict", Predict),
    "TokenClassificationPipeline": ("forward", TokenStep),
    "FillMaskPipeline": ("forward", TokenStep),
    "TextClassificationPipeline": ("forward", SequenceStep),
    "ZeroShotClassificationPipeline": ("forward", SequenceStep),
    "FeatureExtractionPipeline": None,
}
# The methods, apart from the call itself, that handle the model's output.
_OUTPUT_HANDLERS = ("_inference", "_forward", "postprocess")


def entry_for(target: Any) -> Entry | None:
    """None for a subclass with code of its own, which may use any output."""
    base = libraries.library_class(target)
    other = ("forward", Entry) if libraries.is_pipeline(target) else None
    found = _ENTRIES.get(base.__name__, other) if base else None
    if found is None:
        return None
    call, kind = found
    for name in (call, *_OUTPUT_HANDLERS):
        is_inherited = getattr(type(target), name, None) is getattr(base, name, None)
        if name in vars(target) or not is_inherited:
            return None
    # The workers of a pool of processes call only this step of ``encode`` and ``predict``.
    return kind(target, "_inference" if hasattr(base, "_inference") else call)
