"use strict";

const NARROW = 640;

function draw(element) {
  const { data, layout } = JSON.parse(element.querySelector("script").textContent);
  const style = getComputedStyle(element);
  layout.font = { color: style.color, family: style.fontFamily };
  layout.hoverlabel = { bgcolor: style.getPropertyValue("--card"), namelength: -1 };
  if (element.clientWidth < NARROW && layout.showlegend) {
    // The legend goes below, and must not take its room from the plot.
    const lines = Math.min(12, Math.ceil(data.length / Math.max(1, Math.floor(element.clientWidth / 170))));
    element.style.height = `${310 + 21 * lines}px`;
    layout.legend = { orientation: "h", yref: "container", y: 0, yanchor: "bottom", maxheight: 0.5 };
  }
  Plotly.react(element, data, layout, { responsive: true, displayModeBar: false });
}

// What is closed or hidden has no width to draw in.
function drawVisible(root, again = false) {
  for (const element of root.querySelectorAll(".plot")) {
    const visible = !element.closest("details:not([open]), [hidden]");
    if (visible && (again || !element.data)) draw(element);
  }
}

function sortKey(cell) {
  if (cell.classList.contains("text")) return cell.textContent.toLowerCase();
  const number = parseFloat(cell.dataset.value ?? cell.textContent.replaceAll(",", ""));
  return Number.isNaN(number) ? null : number;
}

function sortBy(header) {
  const before = header.getAttribute("aria-sort");
  const startsAscending = header.classList.contains("text") || header.cellIndex === 0;
  const ascending = before ? before === "descending" : startsAscending;
  const body = header.closest("table").tBodies[0];
  const keyed = [...body.rows].map((row) => [sortKey(row.cells[header.cellIndex]), row]);
  // Gaps go last in either direction.
  keyed.sort(([a], [b]) => (a === null) - (b === null) || ((a > b) - (a < b)) * (ascending ? 1 : -1));
  body.append(...keyed.map(([, row]) => row));
  for (const other of header.parentElement.cells) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", ascending ? "ascending" : "descending");
}

function setUpFilters(form) {
  const cards = [...document.querySelectorAll("[data-backbone]")];
  const rows = [...document.querySelectorAll("[data-replay]")];
  const { backbone, replay } = form.elements;
  for (const name of new Set(cards.map((card) => card.dataset.backbone))) backbone.add(new Option(name, name));
  form.hidden = !cards.length;
  replay.parentElement.hidden = !rows.length;
  form.addEventListener("change", () => {
    for (const card of cards) card.hidden = ![card.dataset.backbone, ""].includes(backbone.value);
    for (const row of rows) row.hidden = ![row.dataset.replay, ""].includes(replay.value);
    for (const group of document.querySelectorAll(".group")) {
      group.hidden = [...group.querySelectorAll("[data-backbone]")].every((card) => card.hidden);
    }
    drawVisible(document, true);
  });
}

for (const button of document.querySelectorAll("th button")) {
  button.addEventListener("click", () => sortBy(button.parentElement));
}
for (const details of document.querySelectorAll("details")) {
  details.addEventListener("toggle", () => drawVisible(details));
}
document.querySelectorAll(".filters").forEach(setUpFilters);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => drawVisible(document, true));
drawVisible(document);
