import dataclasses
import html
import json
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
import torch
from report_models import Encoder, batch

from ragged_compile import explain
from ragged_compile.report import Report
from ragged_compile.report.analysis.repeats import Repeat, find_repeats
from ragged_compile.rewrite.remarks import Remark

pytest.importorskip("pygraphviz", reason="needs the html extra")

MARKUP = '</title></text><img src=x onerror="document.title=1"> &lt; \\N'
BROWSER = shutil.which("chromium") or shutil.which("chromium-browser")

# Opens the page in a frame, clicks as a person would, and writes down what it sees.
VISITOR = """<iframe src="page.html" width="1400" height="900"></iframe><pre></pre><script>
onload = () => {
  const page = frames[0].document;
  const all = (selector) => [...page.querySelectorAll(selector)];
  const click = (target) => target.dispatchEvent(new MouseEvent("click", {bubbles: true}));
  const inView = (node) => {
    const box = node.getBoundingClientRect(), pane = node.closest(".pane").getBoundingClientRect();
    return box.top >= pane.top && box.bottom <= pane.bottom
      && box.left >= pane.left && box.right <= pane.right;
  };
  const remark = all(".remark").find((card) => card.textContent.includes("gelu"));
  click(remark);
  const seen = {
    shown: all(".pane").map((pane) => inView(pane.querySelector(".chosen"))),
    overflowing: all(".node text").filter((text) =>
      text.getBBox().width > text.parentNode.querySelector("rect").getBBox().width).length,
    images: all("img").length,
    heading: page.querySelector("h1").textContent,
  };
  const node = all(".node.chosen").pop();
  remark.classList.remove("chosen");
  click(node);
  seen.linkedBack = remark.classList.contains("chosen");
  document.querySelector("pre").textContent = JSON.stringify(seen);
};
</script>"""


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def having(self, *styles):
        return [found for _, found in self.tags if {*styles} <= {*found.get("class", "").split()}]


@pytest.fixture(scope="module")
def report():
    """Eight layers, with markup in the title, an input's name, a source line and a remark."""
    with torch.no_grad():
        text = explain(Encoder(8), *batch(7, 2, 3), dynamic=True).to_json()
    for name in ('"ids"', '"x = self.embed(ids)"'):
        assert name in text
        text = text.replace(name, json.dumps(MARKUP))
    report = dataclasses.replace(Report.from_json(text), title=MARKUP)
    report.graphs[0].remarks.append(Remark("heads", False, MARKUP, MARKUP, None, "embedding"))
    return report


def test_layers_are_drawn_once_with_the_rewritten_parts_marked(report):
    page = Page(report.to_html())
    stages = report.graphs[0].details.stages
    assert len(page.having("node", "folded")) == 2
    assert len(page.having("node")) < (len(stages[0].calls) + len(stages[-1].calls)) / 2
    assert {node["id"].split("-")[1] for node in page.having("node", "removed")} == {"before"}
    assert {node["id"].split("-")[1] for node in page.having("node", "added")} == {"after"}
    assert page.having("node", "refused")


def test_every_remark_links_to_a_node_that_links_back(report):
    page = Page(report.to_html())
    nodes = {f"#{node['id']}": node["data-remarks"].split() for node in page.having("node")}
    links = [found["href"] for tag, found in page.tags if tag == "a"]
    assert len(links) == len(page.having("remark"))
    for link, remark in zip(links, page.having("remark")):
        assert remark["id"] in nodes[link]


def test_the_page_is_stable_loads_nothing_and_keeps_names_as_text(report):
    text = report.to_html()
    page = Page(text)
    assert text == report.to_html() and text.isascii()
    assert not re.search(r"https?:|@import|url\([^#]", text)
    assert not [tag for tag, found in page.tags if "src" in found or tag in ("img", "link")]
    assert page.text.count(MARKUP) >= 6


def test_a_graph_that_the_passes_never_saw_still_gets_its_remark():
    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, grad: grad.mul_(2))

    report = explain(lambda x: Twice.apply(x), torch.ones(3, requires_grad=True))
    assert "custom autograd function" in Page(report.to_html()).text


@pytest.mark.skipif(BROWSER is None, reason="needs Chromium")
def test_the_page_works_in_a_browser(report, tmp_path):
    (tmp_path / "page.html").write_text(report.to_html())
    (tmp_path / "visitor.html").write_text(VISITOR)
    flags = "--headless --no-sandbox --disable-gpu --disable-background-networking --dump-dom"
    command = [
        BROWSER,
        *flags.split(),
        "--allow-file-access-from-files",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={tmp_path / 'profile'}",
        (tmp_path / "visitor.html").as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=180, check=True).stdout
    assert json.loads(html.unescape(re.search("<pre>(.*?)</pre>", dom)[1])) == {
        "shown": [True, True],
        "overflowing": 0,
        "images": 0,
        "heading": MARKUP,
        "linkedBack": True,
    }


def test_repeats_are_found_by_their_longest_reach():
    layer = [*"qqq", *"abcdefghi"]
    assert find_repeats([*"xy", *layer * 5, *"z"]) == [Repeat(2, 12, 5)]
    assert find_repeats([*layer * 4, *"-", *"mnop" * 9]) == [Repeat(0, 12, 4), Repeat(49, 4, 9)]
    assert find_repeats(layer * 2) == find_repeats(range(3000)) == find_repeats([]) == []
