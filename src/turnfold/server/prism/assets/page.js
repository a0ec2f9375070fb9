// Moving between views and keeping them fresh are one thing: fetch the page, and merge it in.

import { heldRows, morph, wouldLose } from "./morph.js";

const POLL_MS = 1000;
const main = () => document.querySelector("main");
let moving = null;
let moves = 0;
let changes = 0;

class SignedOut extends Error {}

export async function fetchPage(url, options = {}, headers = {}) {
  // The server leaves a row that is in use where it is, and does not gather it with others.
  const held = heldRows().filter((row) => row.parentElement.id === "prompt");
  headers["X-Held"] = held.slice(0, 200).map((row) => row.dataset.key).join(" ");
  const reply = await fetch(url, { cache: "no-store", headers, ...options });
  if (reply.status === 304) return null;
  if (reply.status === 401) throw new SignedOut();
  // A store that is down for a moment must not take the page, and what was typed, with it.
  if (reply.status >= 500) throw new Error(`The server answered ${reply.status}.`);
  const page = new DOMParser().parseFromString(await reply.text(), "text/html");
  if (!page.querySelector("main")) throw new Error(`The server answered ${reply.status}.`);
  localise(page);
  return page;
}

function show(page) {
  document.title = page.title;
  morph(main(), page.querySelector("main"));
  document.dispatchEvent(new Event("shown"));
}

// Following the store stops where it would take away what the reader is using.
async function follow(page) {
  const holder = heldRows().find((row) => wouldLose(row, page))?.closest("[data-hold]");
  if (holder) await go(holder.dataset.hold, { replace: true });
  else show(page);
}

export async function go(url, { replace = false } = {}) {
  if (new URL(url, location).href !== location.href) {
    history[replace ? "replaceState" : "pushState"](null, "", url);
  }
  moving?.abort();
  const mine = (moving = new AbortController());
  moves += 1;
  document.body.classList.add("waiting");
  try {
    show(await fetchPage(location.href, { signal: mine.signal }));
  } catch (error) {
    if (!mine.signal.aborted) standing(error);
  } finally {
    if (moving === mine) moving = null;
    document.body.classList.toggle("waiting", Boolean(moving));
  }
}

export const refresh = () => go(location.href);

// A change shows its own result. A poll that came first would offer buttons that are still busy.
export async function withoutPolls(work) {
  moves += 1;
  changes += 1;
  try {
    return await work();
  } finally {
    changes -= 1;
  }
}

async function poll() {
  const { version } = main().dataset;
  if (version && !moving && !changes && !document.hidden) {
    const before = moves;
    try {
      const page = await fetchPage(location.href, {}, { "If-None-Match": version });
      if (page && moves === before) await follow(page);
      standing();
    } catch (error) {
      standing(error);
    }
  }
  localise(document);
  setTimeout(poll, POLL_MS);
}

function standing(error) {
  const badge = document.querySelector("#live");
  const trouble = error instanceof SignedOut ? "Signed out: reload" : "Offline, retrying";
  const text = error ? trouble : "Live";
  if (!badge || badge.textContent === text) return;
  badge.textContent = text;
  badge.classList.toggle("off", Boolean(error));
}

const UNITS = [["d", 86400], ["h", 3600], ["min", 60]];
const CLOCK = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
const FULL = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });

function localise(page) {
  for (const time of page.querySelectorAll("time.ago, time:not([title])")) {
    const when = new Date(time.dateTime);
    const seconds = (Date.now() - when) / 1000;
    const [unit, size] = UNITS.find(([, size]) => seconds >= size) ?? [];
    const ago = unit ? `${Math.floor(seconds / size)} ${unit} ago` : "just now";
    const text = time.matches(".ago") ? ago : CLOCK.format(when);
    time.title = FULL.format(when);
    if (time.textContent !== text) time.textContent = text;
  }
}

export function on(type, selector, handle) {
  const listener = (event) => {
    const target = event.target.closest?.(selector);
    if (target) handle(target, event);
  };
  document.addEventListener(type, listener, { capture: true });
}

function ask(form, options) {
  const url = new URL(form.action);
  url.search = new URLSearchParams([...new FormData(form)].filter(([, value]) => value));
  go(url, options);
}

on("click", "a[data-stay]", (link, event) => {
  if (event.metaKey || event.ctrlKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  go(link.href);
});

let typing;
on("input", "form[role=search]", (form) => {
  clearTimeout(typing);
  typing = setTimeout(() => ask(form, { replace: true }), 250);
});
on("submit", "form[role=search]", (form, event) => {
  event.preventDefault();
  clearTimeout(typing);
  ask(form);
});
on("click", "summary", (summary) => (summary.parentElement.chosen = true));

export const isTyping = (event) => event.target.matches?.("input, textarea, select");

document.addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  if (event.key === "/" && search && !isTyping(event)) {
    event.preventDefault();
    search.select();
    search.focus();
  } else if (event.key === "Escape" && event.target === search) {
    event.preventDefault();
    search.blur();
  }
});
addEventListener("popstate", async () => {
  await refresh();
  document.querySelector("form[role=search]")?.reset();
});

localise(document);
setTimeout(poll, POLL_MS);
document.querySelector("main:not(:has(#blocks)) [aria-current=step]")?.scrollIntoView({ block: "nearest" });
