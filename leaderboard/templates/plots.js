function draw(element) {
  const { data, layout } = JSON.parse(element.firstElementChild.textContent);
  const style = getComputedStyle(element);
  layout.font = { color: style.color, family: style.fontFamily };
  layout.hoverlabel = { bgcolor: style.getPropertyValue("--card") };
  if (element.clientWidth < 640) layout.legend = { orientation: "h", y: -0.25 };
  Plotly.newPlot(element, data, layout, { responsive: true, displayModeBar: false });
}

for (const element of document.querySelectorAll(".plot")) {
  // A closed <details> has no width to draw in.
  const details = element.closest("details");
  if (details) details.addEventListener("toggle", () => draw(element), { once: true });
  else draw(element);
}
