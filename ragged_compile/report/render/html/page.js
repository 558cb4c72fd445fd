"use strict";

function centre(pane, node) {
  const outer = pane.getBoundingClientRect();
  const inner = node.getBoundingClientRect();
  pane.scrollLeft += inner.left + inner.width / 2 - outer.left - outer.width / 2;
  pane.scrollTop += inner.top + inner.height / 2 - outer.top - outer.height / 2;
}

// Mark these remarks and their ops, and bring one op into view in each pane but `clicked`.
function choose(section, remarks, clicked) {
  for (const old of document.querySelectorAll(".chosen")) old.classList.remove("chosen");
  for (const id of remarks) {
    document.getElementById(id).classList.add("chosen");
    for (const node of section.querySelectorAll(`[data-remarks~="${id}"]`)) {
      node.classList.add("chosen");
    }
  }
  for (const pane of section.querySelectorAll(".pane")) {
    const node = pane.querySelector(".chosen");
    if (node && pane !== clicked) centre(pane, node);
  }
}

document.addEventListener("click", (event) => {
  const section = event.target.closest("section");
  const remark = event.target.closest(".remark");
  const node = event.target.closest(".node");
  if (remark) {
    event.preventDefault();
    choose(section, [remark.id], null);
  } else if (node && node.dataset.remarks) {
    choose(section, node.dataset.remarks.split(" "), node.closest(".pane"));
    section.querySelector(".remark.chosen").scrollIntoView({ block: "nearest" });
  }
});

for (const figure of document.querySelectorAll("figure")) {
  const pane = figure.querySelector(".pane");
  const label = document.createElement("label");
  const box = Object.assign(document.createElement("input"), { type: "checkbox" });
  label.append(box, " fit width");
  figure.querySelector("figcaption").append(label);
  box.addEventListener("change", () => pane.classList.toggle("fitted", box.checked));
  // Fit from the start where the text stays legible.
  if (pane.scrollWidth < 1.5 * pane.clientWidth) box.click();
  const nodes = [...pane.querySelectorAll(".node")];
  const top = (node) => node.getBoundingClientRect().top;
  centre(pane, nodes.reduce((first, node) => (top(node) < top(first) ? node : first)));
}
