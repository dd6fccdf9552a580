// What the charts share: Plotly's settings, the keyboard and touch.

import { colour } from "./common.js";

// Plotly reads tags and entities in its labels.
export const plain = (text) =>
  text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

export function draw(id, traces, layout) {
  const axis = {
    gridcolor: colour("rule"),
    zerolinecolor: colour("rule"),
    automargin: true,
    ticks: "outside",
    tickcolor: "transparent",
  };
  return Plotly.react(
    id,
    traces,
    {
      paper_bgcolor: "transparent",
      plot_bgcolor: "transparent",
      font: { color: colour("ink"), family: getComputedStyle(document.body).fontFamily, size: 12 },
      hoverlabel: {
        bgcolor: colour("panel"),
        bordercolor: colour("rule"),
        font: { color: colour("ink") },
        align: "left",
      },
      margin: { l: 0, r: 0, t: 0, b: 0 },
      showlegend: false,
      ...layout,
      xaxis: { ...axis, ...layout.xaxis },
      yaxis: { ...axis, ...layout.yaxis },
    },
    { displayModeBar: false, responsive: true, showTips: false, doubleClick: false },
  );
}

// `actions` has a function for each key. Every other key is left to the browser.
export function takeInput(chart, actions) {
  chart.addEventListener("keydown", (event) => {
    if (!Object.hasOwn(actions, event.key) || event.ctrlKey || event.metaKey || event.altKey)
      return;
    event.preventDefault();
    actions[event.key](event);
  });
  // Plotly would take a swipe for a drag. Without it the page scrolls, and a tap comes as a click.
  for (const type of ["touchstart", "touchend"]) {
    chart.addEventListener(type, (event) => event.stopPropagation(), {
      capture: true,
      passive: true,
    });
  }
}
