// Makes one tree match another in place, so that focus, scrolling and typed text survive.

const keyOf = (node) => node.dataset?.key ?? node.id ?? "";
const matches = (one, other) => one.nodeName === other.nodeName && keyOf(one) === keyOf(other);

export function morph(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  // What a script has filled in is not the server's to take away.
  if ("own" in old.dataset) return;
  const readersChoice = (name) => name === "open" && old.chosen;
  for (const { name } of [...old.attributes]) {
    if (!fresh.hasAttribute(name) && !readersChoice(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value && !readersChoice(name)) old.setAttribute(name, value);
  }
  let place = old.firstChild;
  for (const child of [...fresh.childNodes]) {
    let twin = place;
    while (twin && keyOf(child) && !matches(twin, child)) twin = twin.nextSibling;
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
