// Makes one tree match another in place, so that focus, scrolling and typed text survive.

const keyOf = (node) => node.dataset?.key ?? node.id ?? "";
const matches = (one, other) => one.nodeName === other.nodeName && keyOf(one) === keyOf(other);

const isSelected = (node) => !getSelection().isCollapsed && getSelection().containsNode(node, true);
const isInUse = (node) => node.contains(document.activeElement) || isSelected(node);
const isHeld = (node) => isInUse(node) || (node.open && node.chosen);

// The rows that the reader has opened, focused or selected in.
export const heldRows = () => [...document.querySelectorAll("details[data-key]")].filter(isHeld);

export function wouldLose(row, page) {
  const parent = row.parentElement.closest("[id], [data-key]");
  const within = parent.id ? `#${parent.id}` : `[data-key="${CSS.escape(keyOf(parent))}"]`;
  const twin = page.querySelector(`${within} [data-key="${CSS.escape(keyOf(row))}"]`);
  if (!twin || keyOf(twin.parentElement) !== keyOf(row.parentElement)) return true;
  const textOf = (one) => one.querySelector(":scope > .text")?.textContent;
  return textOf(twin) !== textOf(row);
}

export function morph(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  // What a script has filled in is not the server's to take away.
  if ("own" in old.dataset) return;
  const readersChoice = (name) => name === "open" && (old.chosen || isInUse(old));
  for (const { name } of [...old.attributes]) {
    if (!fresh.hasAttribute(name) && !readersChoice(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value && !readersChoice(name)) old.setAttribute(name, value);
  }
  const wanted = new Set([...fresh.children].map(keyOf));
  for (const child of [...old.children]) {
    if (keyOf(child) && !wanted.has(keyOf(child))) child.remove();
  }
  let place = old.firstChild;
  for (const child of [...fresh.childNodes]) {
    // What lies before a twin is removed, so the search does not pass a row that is held.
    let twin = place;
    const mayPass = (node) => !(keyOf(node) && isHeld(node));
    while (twin && keyOf(child) && !matches(twin, child) && mayPass(twin)) twin = twin.nextSibling;
    if (twin && matches(twin, child)) {
      place = removeBetween(place, twin).nextSibling;
      morph(twin, child);
    } else {
      old.insertBefore(child, place);
    }
  }
  removeBetween(place, null);
}

function removeBetween(node, end) {
  while (node !== end) {
    const next = node.nextSibling;
    node.remove();
    node = next;
  }
  return end;
}
