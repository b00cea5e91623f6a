// What the daemon's page and the fleet's share. Every text enters a page as a text node, never as markup.
"use strict";

const RECENT_EVENTS = 8;
const ICON_COLOURS = { good: "#13935a", warning: "#e09112", bad: "#c0262d" };

/** h("p.note", "text", child): an element with classes and children. Absent children are left out. */
function h(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  element.append(...children.flat().filter(Boolean));
  return element;
}

function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  Object.entries(attributes).forEach(([name, value]) => element.setAttribute(name, value));
  element.append(...children);
  return element;
}

const number = (value) => value.toLocaleString("en-US");
const compact = (value) => value.toLocaleString("en-US", { notation: "compact", maximumFractionDigits: 1 });
const perSecond = (value) => compact(value < 10 ? value : Math.round(value));
const rows = (value) => `${number(value)} row${value === 1 ? "" : "s"}`;
const withCode = (text) => text.split("`").map((part, index) => (index % 2 ? h("code", part) : part));

function bytes(value) {
  const power = Math.min(4, Math.floor(Math.log2(value || 1) / 10));
  return `${(value / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function duration(seconds) {
  if (seconds < 120) return `${Math.floor(seconds)} s`;
  if (seconds < 7200) return `${Math.floor(seconds / 60)} min`;
  if (seconds < 172800) return `${Math.floor(seconds / 3600)} hours`;
  return `${Math.floor(seconds / 86400)} days`;
}

const card = (title, aside, ...body) => h("div.card", h("div.heading", h("h3", title), aside), ...body);
const list = (items, empty) => (items.length ? h("ul.rows", items) : h("p.empty", empty));
const item = (tone, title, aside, detail) =>
  h("li", h("div", h(`span.dot.${tone}`, title), h("small", aside)), detail && h("small", detail));

function verdict({ name, verdict, guarantee }) {
  return h(`div.card.verdict.${verdict.tone}`,
    h("div.heading", h("h2", verdict.headline), h("small", `pipeline ${name}`, guarantee && ` · ${guarantee}`)),
    h("p", verdict.detail),
    verdict.next.length && h("ul.next", verdict.next.map((step) => h("li", withCode(step)))));
}

function account(pipeline) {
  const term = (label, value, tone) => h(value && tone ? `div.${tone}` : "div", h("b", number(value)), h("small", label));
  return h("div.card.account",
    term("received", pipeline.received_rows), h("span", "="),
    term("delivered", pipeline.delivered_rows), h("span", "+"),
    term("waiting", pipeline.backlog_rows), h("span", "+"),
    term("filtered", pipeline.filtered_rows), h("span", "+"),
    term("dead letters", pipeline.dead_rows, "warning"), h("span", "+"),
    term("lost", pipeline.lost_rows, "bad"));
}

/** `lines` are [label, tone, one value for each sample]. The last sample is `endAgo` seconds old. */
function chart(title, samples, lines, endAgo = 0) {
  const highest = Math.max(2, ...lines.flatMap(([, , values]) => values));
  const decade = 10 ** Math.floor(Math.log10(highest));
  const top = [1, 1.6, 2, 3, 4, 6, 8, 10].map((step) => step * decade).find((step) => step >= highest);
  const first = samples[0].uptime_ms;
  const span = samples.at(-1).uptime_ms - first || 1;
  const shapes = lines.flatMap(([, tone, values]) => {
    const place = (value, index) => `${(100 * (samples[index].uptime_ms - first)) / span},${100 - (100 * value) / top}`;
    const points = values.map(place).join(" ");
    return [svg("polygon", { class: tone, points: `0,100 ${points} 100,100` }), svg("polyline", { class: tone, points })];
  });
  const picture = { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": title };
  return card(title, h("small", lines.map(([label, tone]) => h(`span.key.${tone}`, label))),
    h("div.plot", h("small", compact(top)), h("small", compact(top / 2)), svg("svg", picture, ...shapes)),
    h("div.axis", h("small", `${duration(endAgo + span / 1000)} ago`), h("small", endAgo < 120 ? "now" : `${duration(endAgo)} ago`)));
}

function deadLetters({ dead_causes, dead_rows }) {
  const causes = dead_causes.map((dead) => item("warning", rows(dead.rows), "", dead.cause));
  return card("Dead letters", null, list(causes, dead_rows ? `${rows(dead_rows)}.` : "None."));
}

function losses({ losses }) {
  const row = (loss) => item("bad", `${["possibly_expired", "cut_tail"].includes(loss.cause) ? "Up to " : ""}${rows(loss.rows)}`,
    loss.cause.replaceAll("_", " "), `${loss.stream}, sequences ${loss.first.sequence} to ${loss.last.sequence}`);
  return losses.length && card("Named losses", null, list(losses.slice(-RECENT_EVENTS).reverse().map(row)));
}

function findings({ findings }) {
  const row = ({ warning, message, fix }) => item(warning ? "warning" : "plain", message, "", fix && (/^[A-Z]{4,} /.test(fix) ? h("code", fix) : withCode(fix)));
  return findings.length && card("Worth knowing", null, list(findings.map(row)));
}

function setTab(title, tone) {
  const dot = `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 2 2"><circle cx="1" cy="1" r="1" fill="${ICON_COLOURS[tone]}"/></svg>`;
  document.title = title;
  document.getElementById("icon").href = `data:image/svg+xml,${encodeURIComponent(dot)}`;
}

async function fetchJson(url) {
  const response = await fetch(url, { signal: AbortSignal.timeout(15000) });
  if (!response.ok) throw new Error(await response.text(), { cause: "server" });
  return response.json();
}

/** Calls `draw` with each answer from `url`. While there is none, the page says so in the words of `failure`. */
function keepDrawing(url, everyMs, failure, draw) {
  const stale = document.getElementById("stale");
  let answered = Date.now();
  async function refresh() {
    try {
      draw(await fetchJson(url));
      answered = Date.now();
      stale.hidden = true;
    } catch (error) {
      const reason = error.cause === "server" ? error.message : "";
      stale.textContent = `${failure} for ${duration((Date.now() - answered) / 1000)}. What follows is out of date. ${reason}`;
      stale.hidden = false;
      setTab("No answer · spool", "bad");
    }
    setTimeout(refresh, document.hidden ? 10 * everyMs : everyMs);
  }
  refresh();
}
