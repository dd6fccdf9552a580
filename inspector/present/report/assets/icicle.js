// Memory by module, down to tensors. Only the cells that are large enough to see go to Plotly.

import { draw, plain, takeInput } from "./chart.js";
import { byId, colour, element, share, size, totalOf } from "./common.js";
import { cellFinder, cellTitle, visibleChildren } from "./tree.js";
import { isTicked, view } from "./view.js";

const SMALLEST_SHARE = 0.012;
const COLUMN_WIDTH = 170;
const NO_PLACE = { module: null, tensor: null, all: null, part: null };

const zoomTo = (cell) => view.set({ ...NO_PLACE, ...cell.place });

// Each has its `cell`, its `depth`, and its `parent`'s number.
function cellsToDraw(focus, columns) {
  const drawn = [];
  (function add(cell, parent, depth) {
    const number = drawn.push({ cell, parent, depth }) - 1;
    const isOpen = depth === 0 || (cell.kind !== "others" && !cell.members);
    if (isOpen && depth + 1 < columns) {
      for (const child of visibleChildren(cell, SMALLEST_SHARE * focus.bytes))
        add(child, number, depth + 1);
    }
  })(focus, null, 0);
  return drawn;
}

function cellLabel(cell, height, letters) {
  const clip = (text, most = letters) =>
    plain(text.length > most ? `${text.slice(0, most - 1)}…` : text);
  const [title, lines] = [cellTitle(cell), Math.floor((height - 8) / 16)];
  const both = `${title} · ${size(cell.bytes)}`;
  if (lines < 2) return clip(both.length > letters ? title : both);
  return [
    `<b>${clip(title, Math.floor(0.82 * letters))}</b>`,
    size(cell.bytes),
    title.includes(cell.about) ? "" : clip(cell.about),
  ]
    .slice(0, lines)
    .join("<br>");
}

export function makeIcicle(rows, types, model, detailsOf) {
  const chart = byId("icicle");
  const whole = totalOf(rows);
  const cellAt = cellFinder(rows, types, model);
  const amount = (cell) => `${size(cell.bytes)}, ${share(cell.bytes, whole)}`;
  let [focus, drawn, cursor] = [null, [], 0];

  function update() {
    const place = {
      module: view.get("module"),
      tensor: view.index("tensor", rows.length),
      all: view.get("all") === "yes",
      part: view.get("part"),
    };
    focus = cellAt(place, isTicked(byId("fold")));
    const buttons = [];
    for (let cell = focus; cell; cell = cell.parent) {
      buttons.unshift(
        element(
          "button",
          { disabled: cell === focus, onclick: () => zoomFromTrail(cell) },
          cellTitle(cell),
        ),
      );
    }
    byId("trail").replaceChildren(...buttons);
    byId("picked").replaceChildren(focus.members ? detailsOf(focus.members) : "");
    cursor = 0;
    redraw();
  }

  // The button is replaced, and the keyboard's focus would be lost with it.
  function zoomFromTrail(cell) {
    zoomTo(cell);
    chart.focus({ preventScroll: true });
  }

  function redraw() {
    drawn = cellsToDraw(focus, Math.max(3, Math.floor(chart.clientWidth / COLUMN_WIDTH)));
    if (cursor >= drawn.length) cursor = 0;
    const columns = Math.max(...drawn.map(({ depth }) => depth)) + 1;
    const letters = Math.floor((chart.clientWidth / columns - 10) / 7);
    const fills = Object.fromEntries(
      ["module", "tensor", "others"].map((kind) => [kind, colour(`${kind}-cell`)]),
    );
    const trace = {
      type: "icicle",
      ids: drawn.map((_, at) => String(at)),
      parents: drawn.map(({ parent }) => String(parent ?? "")),
      values: drawn.map(({ cell }) => cell.bytes),
      labels: drawn.map(({ cell }) =>
        cellLabel(cell, (cell.bytes / focus.bytes) * chart.clientHeight, letters),
      ),
      hovertext: drawn.map(({ cell }) =>
        [
          `<b>${plain(cellTitle(cell))}</b> ${plain(cell.about)}`,
          amount(cell),
          plain(cell.path),
        ].join("<br>"),
      ),
      hoverinfo: "text",
      textinfo: "label",
      branchvalues: "total",
      sort: false,
      textfont: { color: colour("ink"), size: 11.5 },
      pathbar: { visible: false },
      leaf: { opacity: 1 },
      marker: {
        colors: drawn.map(({ cell }, at) =>
          cursor && at === cursor ? colour("chosen-cell") : fills[cell.kind],
        ),
        line: { color: colour("page"), width: 1.5 },
      },
    };
    draw(chart, [trace], { uniformtext: { minsize: 11, mode: "hide" } });
    const { cell } = drawn[cursor];
    byId("cursor").textContent = `${cellTitle(cell)}: ${amount(cell)}`;
  }

  const zoomOut = () => zoomTo(focus.parent ?? focus);
  const open = (at) => (at ? zoomTo(drawn[at].cell) : zoomOut());
  const inColumn = ({ depth }) => depth === drawn[cursor].depth;
  function moveTo(at) {
    if (at === null || at < 0) return;
    cursor = at;
    redraw();
  }

  view.watch(["fold", ...Object.keys(NO_PLACE)], update);
  chart.on("plotly_icicleclick", ({ points: [point] }) => {
    open(Number(point.id));
    return false; // in place of Plotly's own zoom
  });
  takeInput(chart, {
    ArrowRight: () => moveTo(drawn.findIndex(({ parent }) => parent === cursor)),
    ArrowLeft: () => moveTo(drawn[cursor].parent),
    ArrowDown: () => moveTo(drawn.findIndex((each, at) => at > cursor && inColumn(each))),
    ArrowUp: () => moveTo(drawn.findLastIndex((each, at) => at < cursor && inColumn(each))),
    Enter: () => cursor && open(cursor),
    Escape: zoomOut,
  });
  return redraw;
}
