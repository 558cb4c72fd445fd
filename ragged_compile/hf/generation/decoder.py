"""The forward passes of one search: each is one program, or else runs layer by layer."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ragged_compile import report
from ragged_compile._torch.tracing import CompileError, without_function_mode
from ragged_compile._torch.trees import map_tensors
from ragged_compile.cache import Bound
from ragged_compile.ops.layer_marks import NotLinked
from ragged_compile.report.record import GraphBreak

from ..graphs import why_not_traced
from ..recurrent import form_of, grows, is_recurrent
from ..versions import CACHE
from . import prefill
from .attempt import Attempt
from .cache import PagedLayer, PagedState
from .checks import Unsupported
from .layer import run_layer
from .passing import LayerStub, Pass
from .step import MOST_TRACED


class PagedDecoder:
    def __init__(self, attempt: Attempt, stock_cache: Any, is_drafted: bool) -> None:
        self.attempt, self.options, self.is_drafted = attempt, attempt.options, is_drafted
        count = len(attempt.state.stack.stubs)
        self.state = PagedState(stock_cache, count, attempt.model.device, is_drafted)
        self.padding_is_dropped = self.counts_positions = False
        self.bound: Bound | None = None  # of the last pass, if that was one program

    def step(self, inputs: Mapping[str, Any]) -> Any:
        """The tables move on only once every layer has run, so a failure leaves them whole."""
        state, (sequences, tokens) = self.state, prefill.new_tokens(inputs).shape[:2]
        inputs = {name: given for name, given in inputs.items() if name != CACHE}
        # In inference mode, nothing would show that a tensor has been edited.
        with torch.inference_mode(False), torch.no_grad():
            for shared in state.own_tables:
                if shared.table is not None:
                    shared.begin_step(sequences, tokens)
            reaches = [shared.reach for shared in state.tables]
            pages = [[(layer.pages, layer.other) for layer in side] for side in state.sides]
            output = self._run(inputs, reaches, pages, tokens)
        for shared in state.tables:
            shared.end_step()
        return output

    def _run(self, inputs: dict[str, Any], reaches: Any, pages: Any, tokens: int) -> Any:
        attempt, failure, self.bound = self.attempt, None, None
        model, kind = attempt.state, (tokens == 1, attempt.state.classes)
        unlinked = attempt.engine.unlinked
        if all(reaches) and self._may_link(tokens) and not (unlinked and kind in unlinked):
            try:
                if (output := self._run_program(inputs, reaches, pages, tokens)) is not None:
                    return output
            except CompileError as error:
                failure = f"a step runs layer by layer, because {why_not_traced(error)}"
        try:
            with self.state.recurrent.kept_on_failure():
                output = _LayerByLayer(self, reaches, pages, tokens).run_model(inputs)
        except BaseException:
            model.forget()  # its twin may have changed
            raise
        model.stack.twin.pass_on_changes()
        # Only now, since bad input fails both ways.
        if failure is not None:
            unlinked[kind] = failure
            report.note_break(GraphBreak(failure, way_out="", source=None, skips_function=False))
        return output

    def _may_link(self, tokens: int) -> bool:
        model = self.attempt.state
        return (
            self.options.may_use_runner
            and model.is_recorded
            and model.stack.kinds <= MOST_TRACED
            and model.stack.is_plain
            and (not self.state.recurrent or (tokens == 1 and self._has_alike_states()))
        )

    def _has_alike_states(self) -> bool:
        """Only the state of a layer that is traced has guards."""
        forms: dict[int, Any] = {}
        for stub, layer in zip(self.attempt.state.stack.stubs, self.state.sides[0]):
            if grows(layer.stock):
                return False
            if stub.kind is not None and is_recurrent(layer.stock):
                form = form_of(layer.stock)
                if forms.setdefault(stub.kind, form) != form:
                    return False
        return self.state.recurrent.has_past

    def _run_program(self, inputs: dict[str, Any], reaches: Any, pages: Any, tokens: int) -> Any:
        graphs, step = self.attempt.compiled.step, self.attempt.state.step(self.state.layout)
        arguments = self._in_one_form(inputs, tokens), reaches, pages
        recurrent = self.state.recurrent
        if (bound := graphs.bind(step, *arguments)) is None:
            known = self.attempt.state.known.obstacles
            is_lone = not recurrent and len(reaches[0].table) == 1
            if is_lone and known is not None and not known.sequences:
                twice = (*map_tensors(_twice, arguments[:2]), pages)
                bound = graphs.bind(step, *twice)
                if bound and (output := step.run_alone(bound, arguments, twice)) is not None:
                    self.bound = bound
                    return output
            with contextlib.suppress(NotLinked), recurrent.kept_on_failure():
                output = graphs.trace(step, *arguments)
                self.bound = graphs.bind(step, *arguments)
                return output
            bound = graphs.bind(step, *arguments)
        recurrent.is_spoiled = bool(recurrent)
        output = bound and step.run(bound, *arguments)
        recurrent.is_spoiled, self.bound = False, bound
        return output

    def _in_one_form(self, inputs: dict[str, Any], tokens: int) -> dict[str, Any]:
        """With a mask always, which gives each sequence's length, so that one graph serves."""
        found = dict(inputs)
        if tokens == 1 and type(found.get("logits_to_keep")) is int:
            del found["logits_to_keep"]
        if found.get("attention_mask") is None and self.attempt.takes_a_mask and self.state.tables:
            new = prefill.new_tokens(inputs)
            length = self.state.tables[0].seen + tokens
            found["attention_mask"] = new.new_ones(len(new), length, dtype=torch.int64)
        # Dynamo's guards see the order of the keys, and whether a tensor is a view.
        return {
            name: found[name].clone() if isinstance(found[name], Tensor) else found[name]
            for name in sorted(found)
        }


class _LayerByLayer(Pass):
    """The model's own code runs as it is, and calls a compiled layer."""

    def __init__(self, decoder: PagedDecoder, reaches: Any, pages: Any, tokens: int) -> None:
        super().__init__(decoder.state.layout, reaches, pages)
        self.decoder, self.kernels = decoder, decoder.attempt.kernels
        self.is_prefill = tokens > 1 or not decoder.state.recurrent.has_past

    def run_model(self, inputs: Mapping[str, Any]) -> Any:
        with self.kernels:
            return self.run(self.decoder.attempt.state.stack.twin.model, inputs)

    def call_layer(self, stub: LayerStub, call: tuple[Any, Any, Any, Any]) -> Any:
        decoder, compiled = self.decoder, self.decoder.attempt.compiled
        pages, other = self.cache_of(stub.index)
        # A recurrent layer loops over the length of a prompt, so that no one graph could serve.
        if is_recurrent(other) and self.is_prefill:
            layer = decoder.attempt.state.for_prefill(stub.layer)
            result, updates, length_reads = run_layer(layer, *call, pages, other)
        else:
            graphs = compiled.prefill_layer if pages[0] is None else compiled.decode_layer
            with without_function_mode():
                result, updates, length_reads = graphs(stub.layer, *call, pages, other)
        if len(updates[0]) != (self.layout.places[0][stub.index] is not None):
            raise Unsupported(f"a layer updates the cache {len(updates[0])} times in one step")
        decoder.counts_positions |= bool(length_reads)
        if length_reads and decoder.padding_is_dropped:
            raise Unsupported("a layer counts positions itself, so the padding cannot be dropped")
        for side, given, own in zip(decoder.state.sides, updates, pages):
            if own is None and side[stub.index].shared is not None:
                _store_first_tokens(side[stub.index], given)
        return result


def _twice(tensor: Tensor) -> Tensor:
    return torch.cat((tensor, tensor)) if tensor.dim() else tensor


def _store_first_tokens(layer: PagedLayer, updates: Sequence[Sequence[Tensor]]) -> None:
    if len(updates) != 1:
        raise Unsupported("a layer does not store one key and value in each step")
    shared, (keys, values) = layer.shared, updates[0]
    if keys.dim() != 4 or values.dim() != 4:
        raise Unsupported("a layer's keys and values are not [batch, heads, length, width]")
    pages = shared.begin_step(*keys.shape[:2]) if shared.new is None else shared.new
    layer.store(pages, keys, values)
