// Changes go through the HTTP API, and its refusals are shown where they were caused.

import { on, refresh, withoutPolls } from "./page.js";

// An id in a tool call's arguments may have more digits than a JavaScript number holds.
const exactly = (key, value, read) =>
  read && Number.isInteger(value) && !Number.isSafeInteger(value)
    ? JSON.rawJSON(read.source)
    : value;

export async function api(method, url, body) {
  const sent = body && { body: JSON.stringify(body), headers: { "Content-Type": "application/json" } };
  const reply = await fetch(url, { method, ...sent }).catch(() => {
    throw new Error("The server did not answer. Try again.");
  });
  const answer = await reply.text().then((text) => JSON.parse(text, exactly)).catch(() => ({}));
  if (reply.status === 401) throw new Error("You are signed out. Sign in in a new tab, and try again.");
  if (!reply.ok) throw new Error(answer.detail ?? `The server answered ${reply.status}.`);
  return answer;
}

export async function report(note, work) {
  if (note.busy) return;
  note.busy = true;
  note.textContent = "";
  try {
    note.textContent = (await withoutPolls(work)) ?? "";
    note.classList.remove("bad");
  } catch (error) {
    note.textContent = error.message;
    note.classList.add("bad");
    note.scrollIntoView({ block: "nearest" });
  } finally {
    note.busy = false;
  }
}

export const noteOf = (element) => element.closest("[data-reports]").querySelector(".note");

on("click", "button[data-method]", (button) => {
  const { method, url, body, sure } = button.dataset;
  if (sure && !confirm(sure)) return;
  report(noteOf(button), async () => {
    await api(method, url, body && JSON.parse(body));
    await refresh();
  });
});
