// Draws each chart when it nears the screen: there may be a hundred.
"use strict";
{
  const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();
  const boxes = [...document.querySelectorAll("input.run")];
  const drawn = new Set();
  const touch = matchMedia("(pointer: coarse)");

  const draw = (chart) => {
    const { data, layout } = JSON.parse(chart.nextElementSibling.textContent);
    const hidden = boxes.filter((box) => !box.checked).map((box) => box.value);
    const axis = { gridcolor: colour("--line"), zeroline: false, automargin: true, ticklabelstandoff: 4 };
    Plotly.react(
      chart,
      data.map((trace) => ({
        ...trace,
        visible: !hidden.includes(trace.meta),
        error_y: trace.error_y && { ...trace.error_y, color: colour("--text") },
      })),
      {
        margin: { l: 44, r: 12, t: 8, b: 40 },
        font: { family: getComputedStyle(chart).fontFamily, size: 11, color: colour("--quiet") },
        paper_bgcolor: colour("--card"),
        plot_bgcolor: colour("--card"),
        dragmode: touch.matches ? false : "zoom", // a finger that drags is scrolling the page
        hovermode: "x unified",
        hoverlabel: { namelength: -1 },
        showlegend: false,
        legend: { orientation: "h", y: 1, yanchor: "bottom", traceorder: "normal" },
        ...layout,
        xaxis: { ...axis, showgrid: false, title: { text: "step" }, ...layout.xaxis },
        yaxis: { ...axis, exponentformat: "e", minexponent: 4, ...layout.yaxis },
      },
      { displayModeBar: false, responsive: true, showTips: false },
    );
    drawn.add(chart);
  };

  const watcher = new IntersectionObserver(
    (entries) => entries.forEach((one) => one.isIntersecting && !drawn.has(one.target) && draw(one.target)),
    { rootMargin: "300px" },
  );
  document.querySelectorAll(".chart").forEach((chart) => watcher.observe(chart));
  for (const source of [...boxes, touch, matchMedia("(prefers-color-scheme: dark)")]) {
    source.addEventListener("change", () => drawn.forEach(draw));
  }
}
