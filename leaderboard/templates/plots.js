for (const element of document.querySelectorAll(".plot")) {
  const { data, layout } = JSON.parse(element.firstElementChild.textContent);
  const style = getComputedStyle(element);
  layout.font = { color: style.color, family: style.fontFamily };
  layout.hoverlabel = { bgcolor: style.getPropertyValue("--card") };
  if (element.clientWidth < 640) layout.legend = { orientation: "h", y: -0.25 };
  Plotly.newPlot(element, data, layout, { responsive: true, displayModeBar: false });
}
