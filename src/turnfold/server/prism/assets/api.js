// Changes go through the HTTP API, and its refusals are shown where they were caused.

import { on, refresh, withoutPolls } from "./page.js";

// The API's own words for these name ids and fields, which are for programs.
const WORDS = {
  401: "You are signed out. Sign in in a new tab, and try again.",
  404: "That is no longer there: someone has removed it.",
  422: "The server cannot use that as it stands. Check the name and the numbers.",
};

// Gives the answer, with its `etag`. A refusal has the `status`, or none if no answer came.
export async function api(method, url, body, etag) {
  const headers = { "Content-Type": "application/json", ...(etag && { "If-Match": etag }) };
  let reply, text;
  try {
    reply = await fetch(url, { method, headers, cache: "no-store", body: body && JSON.stringify(body) });
    text = await reply.text();
  } catch {
    throw new Error("The server did not answer. Try again.");
  }
  const answer = reply.headers.get("Content-Type") === "application/json" ? JSON.parse(text) : {};
  if (reply.ok) return { ...answer, etag: reply.headers.get("ETag") };
  const message = WORDS[reply.status] ?? answer.detail ?? `The server answered ${reply.status}.`;
  throw Object.assign(new Error(message), { status: reply.status });
}

const figures = () => document.querySelector("#budget .figures")?.textContent;

// Does the work of a button or a form, one at a time, and says beside it how that went.
export async function report(source, work) {
  if (source.busy) return;
  source.busy = true;
  const note = source.closest("[data-reports]").querySelector(".note");
  Object.assign(note, { textContent: "", figures: null });
  try {
    note.textContent = (await withoutPolls(work)) ?? "";
    note.classList.remove("bad");
  } catch (error) {
    if (error.status === 400 || error.status === 404) await refresh();
    Object.assign(note, { textContent: error.message, figures: error.status === 400 && figures() });
    note.classList.add("bad");
    note.scrollIntoView({ block: "nearest" });
  } finally {
    source.busy = false;
  }
}

document.addEventListener("shown", () => {
  for (const note of document.querySelectorAll(".note")) {
    if (!note.figures || note.figures === figures()) continue;
    note.textContent = "That did not fit, but the budget has changed since. Try again.";
    note.figures = null;
  }
});

on("click", "button[data-method]", (button, event) => {
  // By the second click of a double click, another button may have come under the pointer.
  if (event.detail > 1) return;
  const { method, url, body, sure } = button.dataset;
  if (sure && !confirm(sure)) return;
  report(button, async () => {
    await api(method, url, body && JSON.parse(body));
    await refresh();
  });
});
