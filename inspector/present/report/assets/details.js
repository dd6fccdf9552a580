// All that is known about one tensor, chosen from those that are folded into a row.

import { digits, element, folded, lineText, opText } from "./common.js";

const MAX_LISTED = 200;

const code = (text) => element("code", {}, text);
const nodeWords = (node) => [code(node.node), " in ", code(folded([node.module]))];

export function tensorDetails(lines, members) {
  const holder = element("div");
  const choose = (index) => holder.replaceChildren(...factsOf(lines, members[index]));
  const options = members
    .slice(0, MAX_LISTED)
    .map((row) =>
      element(
        "option",
        {},
        row.name ??
          `${row.maker?.node ?? row.op ?? row.kind ?? row.category} in ${folded([row.module ?? ""])}`,
      ),
    );
  const choice = element("select", { onchange: () => choose(choice.selectedIndex) }, ...options);
  const label = element("label", {}, `One of ${digits(members.length)}: `, choice);
  choose(0);
  return element("div", { className: "details" }, members.length > 1 ? label : "", holder);
}

function factsOf(lines, row) {
  const facts = [
    element("p", {}, code(row.tensor), `: ${digits(row.bytes)} bytes`, ...makingOf(row)),
  ];
  if (lines.has(row.source))
    facts.push(element("pre", { className: "source" }, lines.get(row.source)));
  if (row.keepers) facts.push(...keepingOf(lines, row.keepers));
  if (row.maker)
    facts.push(
      element("p", {}, "The snippet that was measured:"),
      element("pre", { className: "snippet" }, row.maker.code),
    );
  return facts;
}

// A profile's tensor has a `kind` and perhaps a `maker`. A trace's has neither.
function makingOf(row) {
  const line = row.source ? [" at ", code(row.source)] : [];
  if (row.maker) return [", made by ", ...nodeWords(row.maker), ...line];
  if (row.kind) return [` of the ${row.kind} `, code(row.name ?? ""), ", there before the step"];
  const owner = row.module ? [" of ", code(row.module)] : [];
  if (!row.born) return [...owner, ", there from the start"];
  return [...owner, ...(row.op ? [", made by ", code(opText(row.op))] : []), ...line];
}

function keepingOf(lines, keepers) {
  const items = keepers
    .slice(0, MAX_LISTED)
    .map((node) =>
      element(
        "li",
        {},
        ...nodeWords(node),
        " at ",
        code(lineText(node.source)),
        element("div", { className: "code quiet" }, lines.get(node.source) ?? ""),
      ),
    );
  if (keepers.length > items.length)
    items.push(element("li", {}, `${digits(keepers.length - items.length)} more`));
  return [
    element(
      "p",
      {},
      items.length
        ? "Kept for the backward of:"
        : "No backward needs it: it is the loss, or the model itself refers to it.",
    ),
    element("ul", { className: "keepers" }, ...items),
  ];
}
