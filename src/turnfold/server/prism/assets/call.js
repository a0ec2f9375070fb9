// Reading one call: originals on demand, opening everything, and copying the request.

import { api, report } from "./api.js";
import { morph } from "./morph.js";
import { fetchPage, on } from "./page.js";

function revealMarks() {
  for (const mark of document.querySelectorAll("[open] .text > mark:first-of-type")) {
    if (mark.revealed !== mark.textContent) mark.parentElement.scrollTop = mark.offsetTop - 28;
    mark.revealed = mark.textContent;
  }
}

// A row's address changes when another call has sent other parts of its message.
async function loadOriginal(row) {
  const holder = row.querySelector("[data-own]");
  const url = row.dataset.original;
  if (!row.open || holder.loaded === url) return;
  holder.loaded = url;
  try {
    const original = (await fetchPage(url)).querySelector("#original > *, #problem");
    if (holder.loaded !== url) return;
    if (holder.firstChild.nodeName === original.nodeName) morph(holder.firstChild, original);
    else holder.replaceChildren(original);
    revealMarks();
  } catch {
    holder.loaded = null;
    holder.textContent = "The server did not answer. Close this and open it to try again.";
  }
}

const loadOriginals = () => document.querySelectorAll("details[data-original]").forEach(loadOriginal);

on("toggle", "details[data-original]", loadOriginal);
// The reader may have opened a row before this script came.
loadOriginals();
document.addEventListener("shown", loadOriginals);

on("click", "#expand", () => {
  const rows = [...document.querySelectorAll("#prompt details")];
  const open = rows.some((row) => !row.open);
  for (const row of rows) Object.assign(row, { open, chosen: true });
});

on("click", "button[data-copy]", (button) =>
  report(button, async () => {
    const { text, leftOut, anew } = await api("GET", button.dataset.copy);
    await copy(text);
    return [
      `Copied the request for ${button.textContent}.`,
      leftOut.length ? `That format leaves out ${leftOut.join(", ")}.` : "",
      anew ? "Another version of turnfold built it, and may have spelled it differently." : "",
    ].join(" ");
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
