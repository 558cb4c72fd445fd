import io
import json

import pytest
import torch
from hf_generation import small_model
from hf_models import tiny

from ragged_compile.cli.accuracy import fault_in, measure_accuracy
from ragged_compile.cli.bench import _with_zeros_of
from ragged_compile.cli.console import Console

MODEL = """
def product(a, b): return {"product": a @ b}
def agreeing(): return product, [(torch.randn(n, 4), torch.randn(4, 3)) for n in (5, 6)]

def two_faced(a, b): return a @ b if torch.compiler.is_compiling() else a @ b + 1
def differing(): return two_faced, agreeing()[1]

class Head(torch.nn.Linear):
    def forward(self, x): return {"logits": super().forward(x), "vector": x * 2}
def classifier(): return Head(64, 5), [(torch.randn(n, 64),) for n in (50, 60)]

def noisy(): return torch.nn.Dropout(), [(torch.ones(99),)]
def mute(): return lambda x: None, [(torch.ones(2),)]
"""


def test_the_three_contenders_are_timed_and_compared(cli, write_model):
    write_model(MODEL)
    status, out, err = cli("bench model.py:agreeing --rounds 1 --format json")
    results = json.loads(out)["results"]
    assert status == 0
    assert [(r["name"], r["graphs"], r["difference"]) for r in results] == [
        ("eager", 0, None),
        ("inductor", 1, None),
        ("ragged", 1, None),
    ]
    assert all(result["seconds"] > 0 for result in results)
    assert "compiling ragged, example 2 of 2" in err


def test_outputs_that_differ_fail_the_command(cli, write_model):
    write_model(MODEL)
    status, out, _ = cli("bench model.py:differing --rounds 1")
    assert status == 1 and "vs inductor" in out
    assert "ragged DIFFERS from eager: example 1, output" in out


def test_generate_is_raced_against_stock(cli, tmp_path):
    small_model("llama").save_pretrained(tmp_path / "chat")
    status, out, _ = cli("bench --hf chat --call generate --batch-size 2 --rounds 1 --format json")
    eager, ragged = json.loads(out)["results"]
    assert status == 0 and eager["graphs"] == 0 and ragged["graphs"] > 0
    (logits,) = ragged["accuracy"]
    assert logits["vectors"] == 2 * 2 * 32 and logits["kl"] < 1e-6


def test_generate_is_refused_where_there_is_none(error_of, tmp_path):
    tiny("BertModel").save_pretrained(tmp_path / "encoder")
    assert "does not generate" in error_of("bench --hf encoder --call generate")
    assert "goes with --hf" in error_of("bench model.py:build --call generate")


@pytest.mark.parametrize(("name", "message"), [("noisy", "model.eval()"), ("mute", "no tensor")])
def test_a_model_that_cannot_be_compared_is_refused(error_of, write_model, name, message):
    write_model(MODEL)
    assert message in error_of(f"bench model.py:{name}")


@pytest.mark.slow
@pytest.mark.parametrize("line", ["pooled --freeze", "unpooled --padding ignore"])
def test_a_packed_encoder_agrees(cli, line):
    status, out, _ = cli(f"bench report_models:{line} --rounds 1")
    assert status == 0 and "The outputs agree" in out


@pytest.mark.parametrize(
    ("found", "agrees"), [([1.0, 0.0], True), ([3.0, 0.0], False), ([0.0, 0.0], False)]
)
def test_only_zeros_are_excused_as_padding(found, agrees):
    found = torch.tensor(found)
    assert torch.equal(found, _with_zeros_of(found, torch.tensor([1.0, 2.0]))) == agrees


def test_progress_on_a_terminal_counts_seconds_and_clears_itself():
    console = Console()
    console.stderr = io.StringIO()
    console.stderr.isatty = lambda: True
    with console.progress("compiling"):
        pass
    assert console.stderr.getvalue().startswith("compiling ... ")
    assert console.stderr.getvalue().endswith(" s\r\x1b[K")


def test_a_low_precision_shows_what_it_costs(cli, write_model):
    write_model(MODEL)
    status, out, _ = cli("bench model.py:classifier --rounds 1 --freeze --precision int8")
    logits, vector = out.splitlines()[-2:]
    assert status == 0 and "What int8 costs" in out
    assert "cosine 0.999" in logits or "cosine 1.0000" in logits
    assert "the same top choice" in logits and "KL" in logits and "(110 vectors)" in logits
    assert "cosine 1.0000" in vector and "KL" not in vector


def test_a_low_precision_needs_freeze(error_of, write_model):
    write_model(MODEL)
    assert "needs freeze=True" in error_of("bench model.py:classifier --precision int8")


def test_an_output_that_rounding_does_not_explain_is_a_fault():
    expected = {"example 1, output": torch.randn(4, 9)}
    flipped = {path: -value for path, value in expected.items()}
    assert fault_in(measure_accuracy(expected, expected, False)) is None
    assert "further off" in fault_in(measure_accuracy(flipped, expected, False))
