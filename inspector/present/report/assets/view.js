// What the reader has chosen. It lives in the address, so that Back and a shared link restore it.

let choices = new URLSearchParams(location.hash.slice(1));
const watchers = [];

function changeTo(newChoices) {
  const before = choices;
  choices = newChoices;
  for (const { keys, listener } of watchers) {
    if (keys.some((key) => before.get(key) !== choices.get(key))) listener();
  }
}

addEventListener("hashchange", () => changeTo(new URLSearchParams(location.hash.slice(1))));

export const view = {
  get: (key) => choices.get(key),

  // An address can be edited, or be from another report.
  index(key, length) {
    const text = choices.get(key) ?? "";
    return /^\d+$/.test(text) && Number(text) < length ? Number(text) : null;
  },

  // A default is given as null, and stays out of the address.
  set(changes) {
    const changed = new URLSearchParams(choices);
    for (const [key, value] of Object.entries(changes)) {
      if (value === null) changed.delete(key);
      else changed.set(key, value);
    }
    changeTo(changed);
    try {
      history.replaceState(null, "", `#${changed}`);
    } catch {
      // A sandboxed frame has no address of its own. The page works without.
    }
  },

  // Calls the listener now, and whenever one of the keys changes.
  watch(keys, listener) {
    watchers.push({ keys, listener });
    listener();
  },
};

export const isTicked = (box) =>
  box.defaultChecked !== (view.get(box.id) === (box.defaultChecked ? "no" : "yes"));

export function bindCheckbox(box) {
  box.addEventListener("change", () => {
    const word = box.checked ? "yes" : "no";
    view.set({ [box.id]: box.checked === box.defaultChecked ? null : word });
  });
  view.watch([box.id], () => {
    box.checked = isTicked(box);
  });
}
