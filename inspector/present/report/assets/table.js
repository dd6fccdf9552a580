// A table that sorts, and that puts only its first rows on the page, so that any length is quick.
// A column has a `title`, a `cell`, and perhaps a `className` and a `key` to sort by.

import { counted, digits, element, lineText, opText, share, size, swatch } from "./common.js";
import { view } from "./view.js";

// On a narrow screen, a cell shows its column's name.
export function labelledCell(label, content, className = "") {
  const cell = element("td", { className }, content);
  if (label) cell.dataset.label = label;
  return cell;
}

// `restText` says what the rows that are not shown come to.
export function makeTable(holder, columns, { rowsAtFirst, detailsOf, restText, firstSign = -1 }) {
  const sortKey = `sort-${holder.id}`;
  let [given, rows, shown, order] = [[], [], 0, null];

  const heads = columns.map((column) =>
    element(
      "th",
      { className: column.className ?? "" },
      column.title && element("button", { onclick: () => sortBy(column) }, column.title),
    ),
  );
  const body = element("tbody");
  const more = element("button", { className: "more", onclick: showMore });
  const table = element(
    "table",
    { className: "sortable" },
    element("thead", {}, element("tr", {}, ...heads)),
    body,
  );
  holder.replaceChildren(element("div", { className: "scroll" }, table), more);

  function sortBy(column) {
    const isDescending = column === order.column ? order.sign > 0 : column.className === "number";
    view.set({ [sortKey]: `${isDescending ? "-" : ""}${column.title}` });
  }

  function show(newRows) {
    given = newRows;
    const keyOf = order.column.key ?? order.column.cell;
    const { compare } = new Intl.Collator("en", { numeric: true });
    const keyed = given.map((row) => [keyOf(row), row]);
    keyed.sort(([a], [b]) => order.sign * (typeof a === "number" ? a - b : compare(a, b)));
    rows = keyed.map(([, row]) => row);
    const direction = order.sign > 0 ? "ascending" : "descending";
    heads.forEach((head, at) => {
      head.ariaSort = columns[at] === order.column ? direction : null;
      head.hidden = !isShown(columns[at]);
    });
    body.replaceChildren();
    shown = 0;
    showMore();
  }

  function showMore() {
    const next = rows.slice(shown, shown ? shown + 100 : rowsAtFirst);
    body.append(...next.map(lineOf));
    shown += next.length;
    more.hidden = shown === rows.length;
    const rest = restText ? `, ${restText(rows.slice(shown))}` : "";
    more.textContent = `Show more (${digits(rows.length - shown)} left${rest})`;
  }

  function lineOf(row) {
    const cells = columns
      .filter(isShown)
      .map((column) => labelledCell(column.title, column.cell(row), column.className));
    const line = element("tr", {}, ...cells);
    if (!detailsOf) return line;
    const toggle = () => {
      const opens = line.ariaExpanded === "false";
      line.ariaExpanded = String(opens);
      if (opens)
        line.after(
          element("tr", {}, element("td", { colSpan: cells.length }, detailsOf(row.members))),
        );
      else line.nextSibling.remove();
    };
    line.addEventListener("click", toggle);
    line.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" && event.key !== " ") return;
      event.preventDefault();
      toggle();
    });
    return Object.assign(line, { ariaExpanded: "false", tabIndex: 0 });
  }

  view.watch([sortKey], () => {
    const [, minus, title] = /^(-?)(.*)/.exec(view.get(sortKey) ?? "");
    const column = title && columns.find((each) => each.title === title);
    order = column ? { column, sign: minus ? -1 : 1 } : { column: columns[0], sign: firstSign };
    show(given);
  });
  return show;
}

const isShown = (column) => column.isShown?.() ?? true;

// For the rows of `foldTensors`.
export const COLUMNS = {
  bytes: {
    title: "size",
    className: "number",
    cell: (row) => size(row.bytes),
    key: (row) => row.bytes,
  },
  count: {
    title: "count",
    className: "number",
    cell: (row) => counted(row.members.length, ""),
    key: (row) => row.members.length,
  },
  category: { title: "category", cell: (row) => swatch(row.category), key: (row) => row.category },
  op: { title: "made by", cell: (row) => opText(row.op ?? row.kind) },
  tensor: { title: "tensor", className: "code", cell: (row) => row.tensor },
  module: { title: "module", className: "code wraps", cell: (row) => row.module },
  line: { title: "line", className: "code", cell: (row) => lineText(row.source) },
};

export const shareColumn = (whole) => ({
  ...COLUMNS.bytes,
  title: "share",
  cell: (row) => share(row.bytes, whole(row)),
});
