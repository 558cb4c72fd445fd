import json

import pytest

MODEL = """
def double(x): return x * 2
def sizes(): return double, [(torch.ones(n, 3),) for n in (4, 5, 6, 1)]
def many(): return double, [(torch.ones(n),) for n in range(2, 13)]
def idle(): return lambda n: n, [(1,)]

def broken():
    def model(x):
        y = x * 2
        print("between")
        return y + 1
    return model, [(torch.ones(3),)]
"""


@pytest.fixture
def recompiles(cli, write_model):
    write_model(MODEL)
    return lambda line: cli(f"recompiles --codegen aten model.py:{line}")


def test_each_new_graph_names_the_input_the_change_and_the_cure(recompiles):
    status, out, _ = recompiles("sizes --dynamic auto")
    lines = out.splitlines()
    assert status == 0 and lines[-1] == "3 graphs for 4 examples."
    assert lines[2:4] == [
        "example 2: graph 2, a recompile: double (model.py:3)",
        "  x: size of dimension 0 went from 4 to 5",
    ]
    assert lines[4].startswith("  what to do: ") and lines[5].startswith("example 4: graph 3")


@pytest.mark.parametrize(("allowed", "status"), [(1, 1), (2, 0)])
def test_max_graphs_sets_the_status(recompiles, allowed, status):
    outcome = recompiles(f"sizes --max-graphs {allowed} --format json")
    result = json.loads(outcome.out)
    assert (outcome.status, result["graphs"], result["passed"]) == (status, 2, not status)
    assert [entry["call"] for entry in result["compilations"]] == [1, 4]


@pytest.mark.parametrize(
    ("line", "ending"),
    [
        ("many --dynamic false", "a fall back to eager."),
        ("many --dynamic false --fullgraph", "a fall back to eager."),
        ("idle", "nothing was compiled."),
    ],
)
def test_running_in_eager_fails_any_limit(recompiles, line, ending):
    status, out, _ = recompiles(f"{line} --max-graphs 99")
    assert status == 1 and out.rstrip().endswith(ending)


def test_a_graph_break_is_named_with_its_line(recompiles):
    out = recompiles("broken").out
    assert "graph 2, because of a graph break" in out
    assert "(model.py:11); way out:" in out
