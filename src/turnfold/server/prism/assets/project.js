// A project's forms. Nothing typed or dropped is let go of until the server has it.

import { api, report } from "./api.js";
import { on, refresh } from "./page.js";

function submits(selector, work) {
  on("submit", selector, (form, event) => {
    event.preventDefault();
    report(form, () => work(form, form.elements));
  });
}

const amount = (input) => (input.value === "" ? null : input.valueAsNumber);
const names = (items) => items.map((item) => `“${item.name}”`).join(", ");
const typedIn = ({ elements: { name, tokens, content } }) =>
  JSON.stringify([name.value, tokens.value, content.value]);

function trimmed(input) {
  if (!input.value.trim()) throw new Error("Give the item a name that is not blank.");
  return input.value.trim();
}

function checkSize(body, what) {
  const most = Number(document.querySelector("#add").dataset.mostBytes);
  const size = new Blob([JSON.stringify(body)]).size;
  if (size <= most) return;
  const mib = Math.ceil((size / 2 ** 20) * 10) / 10;
  throw new Error(
    `${what} would take ${mib} MiB to send, with line ends and quotes escaped. ` +
      `At most ${most / 2 ** 20} MiB can be sent at once.`,
  );
}

submits("#total", async (form, { total }) => {
  const sent = amount(total);
  await api("PATCH", form.action, { totalTokens: sent });
  await refresh();
  if (amount(total) === sent) form.reset();
});

// Editing. Each item gets a form of its own, which stays until it is saved or cancelled.

const editors = () => [...document.querySelectorAll("#editors form")];
const isDirty = (form) => typedIn(form) !== form.loaded;

async function openEditor(url) {
  const stored = await api("GET", url);
  const form = document.querySelector("#editor").content.firstElementChild.cloneNode(true);
  document.querySelector("#editors").prepend(form);
  const { name, tokens, content } = form.elements;
  [name.value, tokens.value, content.value] = [stored.name, stored.tokens, stored.content ?? ""];
  return Object.assign(form, { url, stored, loaded: typedIn(form) });
}

on("click", "button[data-edit]", (button) =>
  report(button, async () => {
    const url = button.dataset.edit;
    for (const form of editors()) if (!isDirty(form)) form.remove();
    const form = editors().find((form) => form.url === url) ?? (await openEditor(url));
    form.elements.name.focus();
  }),
);

on("click", ".editor [name=cancel]", ({ form }) => {
  if (!isDirty(form) || confirm("Discard your changes to this item?")) form.remove();
});

// A textarea turns every line end into \n. Each line gets back the end that it had.
function withLineEnds(typed, original) {
  const ends = new Map();
  const counts = { "\n": 0, "\r\n": 0, "\r": 0 };
  const pieces = original.split(/(\r\n|\r|\n)/);
  for (let n = pieces.length - 2; n > 0; n -= 2) {
    if (!ends.has(pieces[n - 1])) ends.set(pieces[n - 1], []);
    ends.get(pieces[n - 1]).push(pieces[n]);
    counts[pieces[n]] += 1;
  }
  const usual = Object.keys(counts).reduce((best, end) => (counts[end] > counts[best] ? end : best));
  const lines = typed.split("\n");
  const last = lines.pop();
  return lines.map((line) => line + (ends.get(line)?.pop() ?? usual)).join("") + last;
}

function changesIn(form) {
  const { name, tokens, content } = form.elements;
  const [wasName, wasTokens, wasContent] = JSON.parse(form.loaded);
  const original = form.stored.content;
  const changes = {};
  if (name.value !== wasName) changes.name = trimmed(name);
  if (content.value !== wasContent) changes.content = withLineEnds(content.value, original ?? "");
  if (tokens.value !== wasTokens) changes.tokens = amount(tokens);
  // Content that comes without tokens is counted.
  if (tokens.value === "") changes.content ??= original;
  if (tokens.value === "" && changes.content === undefined) {
    throw new Error("This item has no content to count. Give it some, or a number of tokens.");
  }
  return changes;
}

// Gives the item as saved. An edit made elsewhere is shown, and only a second save replaces it.
async function save(form, changes) {
  try {
    const { item, etag } = await api("PATCH", form.url, changes, form.stored.etag);
    return { ...item, etag };
  } catch (error) {
    if (error.status === 404) error.message = "Someone has removed this item. Your text is still here.";
    if (error.status !== 412) throw error;
  }
  const [was, now] = [form.stored, await api("GET", form.url)];
  form.stored = now;
  // It was only pinned, say, or this very save got through and its answer did not.
  const harmless = (key) => now[key] === was[key] || now[key] === changes[key];
  const recounted = changes.content !== undefined && now.content === changes.content;
  if (harmless("name") && harmless("content") && (harmless("tokens") || recounted)) {
    return save(form, changes);
  }
  const theirs = form.querySelector(".theirs");
  theirs.hidden = false;
  theirs.querySelector("b").textContent = `Now stored: “${now.name}”, ${now.tokens} tokens`;
  theirs.querySelector(".text").textContent = now.content ?? "";
  throw new Error(
    "Not saved: this item was changed elsewhere while you were editing. Your draft is kept. " +
      "Take what you want from the version below, and save again to replace it.",
  );
}

submits(".editor", async (form) => {
  const [typed, changes] = [typedIn(form), changesIn(form)];
  checkSize(changes, "This text");
  Object.assign(form, { stored: await save(form, changes), loaded: typed });
  await refresh();
  if (!isDirty(form)) form.remove();
});

// Adding. An item gets its id here, so that sending it again cannot add it twice.

const newId = () =>
  Array.from(crypto.getRandomValues(new Uint32Array(4)), (n) => n.toString(16).padStart(8, "0")).join("");

async function add(form, wanted) {
  const { type, pinned } = form.elements;
  const options = { type: type.value, pinned: pinned.checked };
  const url = `${form.dataset.api}/items`;
  const known = new Set((await api("GET", form.dataset.api)).items.map((item) => item.id));
  const items = wanted.filter((item) => !known.has(item.id)).map((item) => ({ ...item, ...options }));
  checkSize({ items, evict: true, dryRun: true }, names(items));
  const { evicted } = await api("POST", url, { items }).catch((error) => makeRoom(url, items, error));
  await refresh();
  return `Added ${names(wanted)}.${evicted?.length ? ` Removed to make room: ${names(evicted)}.` : ""}`;
}

// Names what would have to go, and removes just that if the reader agrees.
async function makeRoom(url, items, overflow) {
  if (overflow.status !== 400) throw overflow;
  const trial = await api("POST", url, { items, evict: true, dryRun: true }).catch(() => null);
  const question = trial && `There is no room. Remove ${names(trial.evicted)} for good to make some?`;
  if (!trial || (trial.evicted.length && !confirm(question))) throw overflow;
  return api("POST", url, { items, evict: true }, trial.etag).catch((error) => {
    if (error.status !== 412) throw error;
    return makeRoom(url, items, overflow);
  });
}

submits("#add", async (form, { name, tokens, content, pinned }) => {
  const typed = typedIn(form);
  if (form.tried?.typed !== typed) form.tried = { typed, id: newId() };
  const given = amount(tokens);
  const text = content.value || (given === null ? "" : null);
  const said = await add(form, [{ id: form.tried.id, name: trimmed(name), tokens: given, content: text }]);
  form.tried = null;
  if (typedIn(form) === typed) [name.value, tokens.value, content.value, pinned.checked] = ["", "", "", false];
  return said;
});

// Files wait here from their drop until they are added or discarded.
let waiting = [];

function setWaiting(files) {
  waiting = files;
  const line = document.querySelector("#waiting");
  line.hidden = !files.length;
  line.firstElementChild.textContent = `Waiting: ${names(files)}`;
}

async function textOf(file) {
  const bytes = new Uint8Array(await file.arrayBuffer());
  const encoding = { "255,254": "utf-16le", "254,255": "utf-16be" }[bytes.slice(0, 2)] ?? "utf-8";
  const text = new TextDecoder(encoding, { fatal: true }).decode(bytes);
  if (text.includes("\0")) throw new TypeError("binary");
  return text;
}

async function itemOf(form, entry) {
  const { id, name, file } = entry;
  const refuse = (why) => {
    setWaiting(waiting.filter((other) => other !== entry));
    throw new Error(`“${name}” ${why}, so it is left out. Nothing was added.`);
  };
  const most = Number(form.dataset.mostBytes);
  if (file.size > most) refuse(`is larger than ${most / 2 ** 20} MiB`);
  return { id, name, content: await textOf(file).catch(() => refuse("is not text in UTF-8 or UTF-16")) };
}

function addFiles(files) {
  const form = document.querySelector("#add");
  setWaiting([...waiting, ...Array.from(files, (file) => ({ id: newId(), name: file.name, file }))]);
  report(form.querySelector("#files"), async () => {
    const said = [];
    while (waiting.length) {
      const [batch, items] = [waiting, []];
      for (const entry of batch) items.push(await itemOf(form, entry));
      said.push(await add(form, items));
      setWaiting(waiting.filter((entry) => !batch.includes(entry)));
    }
    return said.join(" ");
  });
}

on("change", "#files input", (input) => {
  addFiles(input.files);
  input.value = "";
});
on("click", "#again", () => addFiles([]));
on("click", "#discard", () => {
  setWaiting([]);
  addFiles([]);
});

for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    const form = document.querySelector("#add");
    if (!form || !event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    form.classList.toggle("hovered", type === "dragover");
    if (type === "drop") addFiles(event.dataTransfer.files);
  });
}

addEventListener("beforeunload", (event) => {
  const typed = document.querySelector("#add")?.elements.content.value;
  if (typed || waiting.length || editors().some(isDirty)) event.preventDefault();
});
