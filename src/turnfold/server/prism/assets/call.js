// Reading one call: originals on demand, opening everything, and copying the request.

import { api, report } from "./api.js";
import { fetchPage, on } from "./page.js";

function revealMarks() {
  for (const mark of document.querySelectorAll("[open] .text > mark:first-of-type")) {
    if (mark.revealed !== mark.textContent) mark.parentElement.scrollTop = mark.offsetTop - 28;
    mark.revealed = mark.textContent;
  }
}

async function loadOriginal(row) {
  const holder = row.querySelector("[data-own]");
  if (!row.open || holder.loaded) return;
  try {
    const page = await fetchPage(row.dataset.original);
    holder.loaded = Boolean(page.querySelector("#original"));
    holder.replaceChildren(page.querySelector("#original > *, #problem"));
    revealMarks();
  } catch {
    holder.textContent = "The server did not answer. Close this and open it to try again.";
  }
}

on("toggle", "details[data-original]", loadOriginal);
// The reader may have opened a row before this script came.
document.querySelectorAll("details[data-original]").forEach(loadOriginal);

on("click", "#expand", () => {
  const rows = [...document.querySelectorAll("#prompt details")];
  const open = rows.some((row) => !row.open);
  for (const row of rows) Object.assign(row, { open, chosen: true });
});

on("click", "button[data-copy]", (button) =>
  report(document.querySelector("#copied"), async () => {
    const { request } = await api("GET", button.dataset.copy);
    await copy(JSON.stringify(request, null, 2));
    return `Copied the request for ${button.textContent}.`;
  }),
);

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    // There is no clipboard API on plain HTTP beyond localhost.
    const supply = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", supply);
    const done = document.execCommand("copy");
    document.removeEventListener("copy", supply);
    if (!done) throw new Error("The browser did not allow copying. Try again.");
  }
}

document.addEventListener("shown", revealMarks);
revealMarks();
