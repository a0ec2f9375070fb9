// Picking a call by pointer or by key, and the reading under the pointer.

import { go, isTyping, on } from "./page.js";

const tokens = new Intl.NumberFormat("en");

function select(number, options) {
  const url = new URL(location);
  url.searchParams.set("call", number);
  go(url, options);
}

function readingAt(plot, event) {
  const box = plot.getBoundingClientRect();
  const readings = JSON.parse(plot.dataset.readings);
  const column = Math.floor(((event.clientX - box.left) / box.width) * plot.dataset.width);
  return readings[Math.max(0, Math.min(column, readings.length - 1))];
}

on("click", ".plot", (plot, event) => select(readingAt(plot, event)[0]));

on("pointermove", ".plot", (plot, event) => {
  const [number, size, full, folded, ...parts] = readingAt(plot, event);
  const tip = document.querySelector("#tip");
  tip.querySelector("strong").textContent = `Call ${number}${folded ? ", a fold" : ""}`;
  const values = [size, ...parts.reverse(), full];
  tip.querySelectorAll("b").forEach((cell, n) => (cell.textContent = tokens.format(values[n])));
  tip.hidden = event.pointerType === "touch";
  const right = event.clientX + 16;
  const fits = right + tip.offsetWidth < document.documentElement.clientWidth;
  tip.style.left = `${fits ? right : Math.max(0, event.clientX - 16 - tip.offsetWidth)}px`;
  tip.style.top = `${event.clientY + 16}px`;
});
on("pointerout", ".plot", () => (document.querySelector("#tip").hidden = true));

document.addEventListener("keydown", (event) => {
  const chart = document.querySelector("#chart");
  if (!chart || isTyping(event) || event.metaKey || event.ctrlKey || event.altKey) return;
  const last = Number(chart.ariaValueMax);
  // The address is ahead of the page while a key is held down.
  const now = Number(new URL(location).searchParams.get("call") ?? chart.ariaValueNow);
  const folds = JSON.parse(chart.dataset.folds);
  const wanted = {
    ArrowLeft: event.shiftKey ? folds.findLast((fold) => fold < now) : now - 1,
    ArrowRight: event.shiftKey ? folds.find((fold) => fold > now) : now + 1,
    ...(event.target === chart && { Home: 1, End: last }),
  }[event.key];
  if (wanted >= 1 && wanted <= last) {
    event.preventDefault();
    select(wanted, { replace: true });
  }
});
