// A project's forms. One is cleared only after the server has taken what was in it.

import { api, noteOf, report } from "./api.js";
import { go, on, refresh } from "./page.js";

function submits(selector, work) {
  on("submit", selector, (form, event) => {
    event.preventDefault();
    report(noteOf(form), () => work(form, form.elements));
  });
}

const amount = (input) => (input.value === "" ? null : input.valueAsNumber);
const changed = (field) => field.value !== field.defaultValue;
const names = (items) => items.map((item) => item.name).join(", ");

submits("#total", async (form, { total }) => {
  await api("PATCH", form.action, { totalTokens: amount(total) });
  await refresh();
  form.reset();
});

submits("#edit", async (form, { name, tokens, content }) => {
  await api("PATCH", form.action, {
    name: changed(name) ? name.value : null,
    tokens: changed(tokens) ? amount(tokens) : null,
    content: changed(content) ? content.value : null,
  });
  await go(form.dataset.done);
});

on("click", "button[data-edit]", async (button) => {
  await go(button.dataset.edit);
  document.querySelector("#edit input")?.focus();
});

async function add(form, items) {
  const { type, pinned, evict } = form.elements;
  const done = await api("POST", form.action, {
    items: items.map((item) => ({ ...item, type: type.value, pinned: pinned.checked })),
    evict: evict.checked,
  });
  refresh();
  const evicted = done.evicted?.length ? ` Removed to make room: ${names(done.evicted)}.` : "";
  return `Added ${names(done.items)}.${evicted}`;
}

submits("#add", async (form, { name, tokens, content }) => {
  const given = amount(tokens);
  const text = content.value || (given === null ? "" : null);
  const said = await add(form, [{ name: name.value, tokens: given, content: text }]);
  form.reset();
  return said;
});

async function textOf(file) {
  const bytes = new Uint8Array(await file.arrayBuffer());
  const encoding = { "255,254": "utf-16le", "254,255": "utf-16be" }[bytes.slice(0, 2)] ?? "utf-8";
  const text = new TextDecoder(encoding, { fatal: true }).decode(bytes);
  if (text.includes("\0")) throw new TypeError("binary");
  return text;
}

function addFiles(form) {
  const { files: input, again } = form.elements;
  if (!input.files.length) return;
  report(noteOf(form), async () => {
    const files = [...input.files];
    const most = Number(form.dataset.mostBytes);
    if (files.reduce((sum, file) => sum + file.size, 0) > most) {
      throw new Error(`That is over the limit of ${most / 2 ** 20} MiB. Add less at once.`);
    }
    const items = [];
    for (const file of files) {
      const content = await textOf(file).catch(() => {
        throw new Error(`${file.name} is not text in UTF-8 or UTF-16. Nothing was added.`);
      });
      items.push({ name: file.name, content });
    }
    const said = await add(form, items);
    input.value = "";
    return said;
  }).then(() => (again.hidden = !input.files.length));
}

on("change", "#add [type=file]", (input) => addFiles(input.form));
on("click", "#again", (button) => addFiles(button.form));

for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    const form = document.querySelector("#add");
    if (!form || !event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    form.classList.toggle("hovered", type === "dragover");
    if (type === "drop") {
      form.elements.files.files = event.dataTransfer.files;
      addFiles(form);
    }
  });
}
