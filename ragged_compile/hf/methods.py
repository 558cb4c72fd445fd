"""The compiled ``forward``, and the libraries' calls, which tell it what outputs they use.

Pickles of accelerated models name this module and its classes.
"""

from __future__ import annotations

import dataclasses
import functools
import sys
import weakref
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import nn

from ragged_compile import report
from ragged_compile._torch.frames import Frame
from ragged_compile._torch.modules import forward_hooks_of
from ragged_compile.api import compile_with
from ragged_compile.cache import Bound
from ragged_compile.frontend.quantised import untraceable_layer
from ragged_compile.options import Options
from ragged_compile.runner.program import MOST_SEQUENCES

from . import features, independence, libraries, outputs_used, trainers
from .graphs import Graphs
from .merging import NotBatched, invariant
from .outputs_used import Selection
from .overrides import Override, routes
from .quirks import register_classes
from .settled import WALKS, Known, Settled


class _Use(NamedTuple):
    """The module that a library's call is about to run, and which outputs of it the call uses."""

    module: nn.Module
    selection: Selection
    is_merged: bool = False  # whether its batch is made of several calls


_use: ContextVar[_Use | None] = ContextVar("use", default=None)


class Compiling(Override):
    """One with graphs. A pickle or a deep copy carries those that can be stored."""

    saved: tuple[str, ...] = (*Override.saved, "options", "programs")

    def __init__(self, owner: Any, name: str, options: Options) -> None:
        super().__init__(owner, name)
        self.options = options
        self.programs: dict[str, dict[str, Any]] = {}  # `Shelf.captured`, by the function's name
        self.shelves: dict[str, Any] = {}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        super().__setstate__(state)
        self.shelves = {}

    def shelve(self, name: str, graphs: Graphs) -> Any:
        register_classes(self.owner)
        graphs.captured = self.programs.setdefault(name, {})
        return self.shelves.setdefault(name, graphs)


class _Selected(Graphs):
    # Batch 1 or more, times length 1 or more, times each autograd mode and set of arguments.
    most = 32

    def __init__(self, selection: Selection, options: Options, fullgraph: bool) -> None:
        padding = options.padding if selection is outputs_used.unknown else "exact"
        super().__init__(selection, dataclasses.replace(options, padding=padding))
        self.selection, self.fullgraph = selection, fullgraph
        # For each graph, the widest merged batch that has been compared with a text alone.
        self.widest: weakref.WeakKeyDictionary[Bound, int] = weakref.WeakKeyDictionary()

    def compile(self) -> Callable[..., Any]:
        settings = {"fullgraph": self.fullgraph, "isolated": True}
        return compile_with(self.function, self.options, **settings, shelf=self)

    def examine(self, frame: Frame) -> None:
        forward, given = frame.locals["forward"], frame.locals.get("features")
        is_due = given is not None and frame.notes["is_pure"] and features.is_batch(given)
        frame.notes["is_independent"] = is_due and independence.are_texts_apart(
            getattr(forward, "__self__", None), self.selection, given, frame.locals["settings"]
        )


class CompiledForward(Compiling):
    saved = (*Compiling.saved, "fullgraph")
    has_run = False
    notice: str | None = None  # why the first call left no graph
    _may_try_a_dummy = True  # until a call shows that the model does not trace whole
    _repeated: Any = None  # the `RepeatedLayers`, from the first call in training mode

    def __init__(self, module: nn.Module, options: Options, fullgraph: bool) -> None:
        super().__init__(module, "forward", options)
        self.fullgraph = fullgraph

    def run(self, /, *args: Any, **inputs: Any) -> Any:
        selection = self._selection()
        graphs = self.shelves.get(name := selection.__name__) or self.shelve(
            name, _Selected(selection, self.options, self.fullgraph)
        )
        if selection in outputs_used.DROP_FEATURES:
            # A plain dict, whatever kind of mapping the tokenizer returned.
            given = dict(*args)
            features.drop_unused(self.owner, given, inputs)
            if (use := _use.get()) is not None and use.is_merged and use.module is self.owner:
                return self._run_merged(graphs, given, inputs)
            is_lone = not (inputs or self.owner.training) and features.is_lone_sequence(given)
            result = self._run_lone(graphs, given) if is_lone else self._run(graphs, given, inputs)
        else:
            result = self._run(graphs, args, inputs)
        if not self.has_run:
            has_graph = any(shelf.count for shelf in list(self.shelves.values()))
            self.has_run, self.notice = True, None if has_graph else _why_uncompiled(self.owner)
        return result

    def _run(self, graphs: _Selected, *given: Any) -> Any:
        whole, options = functools.partial(graphs, self.stock(), *given), graphs.options
        # A report describes every layer.
        may_shorten = self.owner.training and options.may_use_runner and not report.is_recorded()
        if not may_shorten or self.replaced is not None or "transformers" not in sys.modules:
            return whole()
        from .repeated_layers import RepeatedLayers, ShortGraphs  # imports transformers

        short = self.shelves.get(name := f"{graphs.selection.__name__}, short") or self.shelve(
            name, ShortGraphs(graphs.selection, options)
        )
        repeated = self._repeated or vars(self).setdefault("_repeated", RepeatedLayers())
        return repeated.run(self.owner, short, given, whole)

    def _run_lone(self, graphs: Graphs, given: outputs_used.Features) -> Any:
        """Beside a dummy sequence, where that is proven unseen and cheap, to save a graph."""
        none: dict[str, Any] = {}
        lone, paired = ((self.stock(), x, none) for x in (given, features.with_dummy(given)))
        bound = graphs.bind(*paired)
        is_new = bound is None and self._may_try_a_dummy and graphs.bind(*lone) is None
        if is_new and self.replaced is None and features.runs_only_library_code(self.owner):
            graphs.trace(*paired)
            bound = graphs.bind(*paired)
            self._may_try_a_dummy = bound is not None
        if bound is None or not (bound.notes["is_independent"] and bound.notes["is_packed"]):
            return graphs(*lone)
        return {name: found[:1] for name, found in bound.run(*paired).items()}

    def _run_merged(self, graphs: _Selected, given: outputs_used.Features, settings: Any) -> Any:
        """Raises unless each sequence gets the bits that it gets alone."""
        if settings or not features.is_batch(given):
            raise NotBatched("the model is given more than tokens")
        at, shortest = features.shortest_sequence(given)
        batch, alone = ((self.stock(), x, settings) for x in (given, features.with_dummy(shortest)))
        bound = graphs.bind(*batch)
        if graphs.bounds and (bound is None or graphs.bind(*alone) is not bound):
            raise LookupError("the batch needs another graph than its shortest text")
        bound = invariant(bound)
        if not (bound.notes["is_independent"] and bound.notes["is_packed"]):
            raise NotBatched("its texts are not proven independent, or keep their padding")
        found, width = bound.run(*batch), given["attention_mask"].shape[1]
        # A model may use its batch's width, but only a greater one could show anything new.
        if width > max(graphs.widest.get(bound, 0), shortest["attention_mask"].shape[1]):
            if not all(torch.equal(x[0], found[name][at]) for name, x in bound.run(*alone).items()):
                raise NotBatched("a text's result depends on its padding")
            graphs.widest[bound] = width
        return found

    def _selection(self) -> Selection:
        use = _use.get()
        selection = use.selection if use is not None and use.module is self.owner else None
        if selection is None and self.owner.training:
            selection = trainers.selection_of_caller()
        # A hook is a second user of the output, and may keep the input.
        if selection and (selection is outputs_used.everything or not forward_hooks_of(self.owner)):
            return selection
        if self.options.padding == "ignore" and libraries.takes_features(self.owner):
            return outputs_used.unpadded_features
        return outputs_used.unknown


def _why_uncompiled(model: nn.Module) -> str:
    if layer := untraceable_layer([model]):
        return f"forward runs the stock way, because torch cannot trace its quantised {layer}"
    return "forward runs the stock way, at least in part, because torch cannot trace it whole"


class Entry(Override):
    """A library's own call. This one may use any output, at any position."""

    def selection(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Selection | None:
        """None if the outputs go to the caller as they are."""
        return outputs_used.everything

    @functools.cached_property
    def _settled(self) -> Settled:
        return Settled()

    def install(self) -> None:
        super().install()
        for name in WALKS if self.name == "_inference" else ():
            if hasattr(type(self.owner), name) and name not in vars(self.owner):
                Override(self.owner, name).install()

    def run(self, /, *args: Any, **keywords: Any) -> Any:
        is_encoder = self.name == "_inference"
        known = self._settled.known(self.owner) if is_encoder else None
        if known is not None and (kind := self._kind_of(known, args, keywords)) is not None:
            alone = functools.partial(self._run, known, args, keywords)
            settings = keywords | {"batch_size": MOST_SEQUENCES}
            return known.batches.run(
                args[0], kind, alone, lambda texts: self._run(known, (texts,), settings, True)
            )
        result = self._run(known, args, keywords)
        if is_encoder and known is None and keywords.get("device") is None:
            self._settled.note(self.owner)
        return result

    def _kind_of(self, known: Known, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        # A call from inside another would wait for that one.
        kind = None if _use.get() else known.batches.kind_of(self.owner, args, keywords)
        forward = vars(self.owner).get("forward")
        merges = isinstance(forward, CompiledForward) and forward.options.merge
        return kind if merges and not forward_hooks_of(self.owner) else None

    def _run(self, known: Known | None, args: Any, keywords: Any, is_merged: bool = False) -> Any:
        selection, module = self.selection(args, keywords), libraries.module_of(self.owner)
        token = _use.set(selection and _Use(module, selection, is_merged))
        routed = routes.set({**routes.get(), **(known.routes(self.owner) if known else {})})
        try:
            return self.stock()(*args, **keywords)
        finally:
            routes.reset(routed)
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
