// Draws /status.json. Every text enters the page as a text node, never as markup.
"use strict";

const REFRESH_MS = 2000;
const RECENT_EVENTS = 8;
const LISTED_SUBJECTS = 8;
const STATES = {
  flowing: ["flowing", "good"], starting: ["starting", "plain"], disabled: ["switched off", "plain"],
  cut_off: ["cut off", "warning"], full: ["full", "bad"], paused: ["paused", "bad"],
};
const EVENTS = {
  start: ["Started", "plain"], outage: ["outage", "warning"], full: ["Full", "bad"], pause: ["Paused", "bad"],
  dead_letters: ["Dead letters", "warning"], loss: ["Rows lost", "bad"], remark: ["Note", "plain"],
};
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

/** Rows a second at each sample, over enough of the earlier ones to even out the batches. */
function rates(samples, total) {
  return samples.map((sample, index) => {
    const earlier = samples[Math.max(0, index - 4)];
    const seconds = (sample.uptime_ms - earlier.uptime_ms) / 1000;
    return seconds ? Math.max(0, sample[total] - earlier[total]) / seconds : 0;
  });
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

function flow(pipeline, received, delivered) {
  const stage = (title, count, unit, ...more) =>
    h("div.card.stage", h("h3", title), h("b", count, " ", h("small", unit)), ...more);
  const link = (side, rate) => {
    const [word, tone] = STATES[side?.state] ?? ["stopped", "plain"];
    const note = side?.state === "flowing" ? `${perSecond(rate.at(-1) ?? 0)} rows/s` : side && `for ${duration(side.seconds)}`;
    return h(`div.link.${tone}`, h("span", word), h("i"), h("small", note));
  };
  const filled = h("div");
  const limit = pipeline.backlog_limit_bytes;
  filled.style.width = `${limit && pipeline.backlog_rows ? (100 * pipeline.backlog_disk_bytes) / limit : 0}%`;
  const share = pipeline.disk_limit_bytes ? ` of ${bytes(pipeline.disk_limit_bytes)}` : "";
  const pending = pipeline.jetstream ? number(pipeline.jetstream.pending_messages) : "–";
  return h("div.flow",
    stage("JetStream", pending, "not yet taken", h("small", pipeline.stream)),
    link(pipeline.intake, received),
    stage("Spool", number(pipeline.backlog_rows), "waiting", h("div.meter", filled),
      h("small", `${bytes(pipeline.disk_bytes)}${share} on disk`)),
    link(pipeline.flusher, delivered),
    stage("ClickHouse", number(pipeline.delivered_rows), "delivered", h("small", pipeline.table),
      pipeline.unsettled_rows && h("small", `${number(pipeline.unsettled_rows)} also kept in the spool, until settled`)));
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

/** `lines` are [label, tone, one value for each sample]. */
function chart(title, samples, lines) {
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
    h("div.axis", h("small", `${duration(span / 1000)} ago`), h("small", "now")));
}

function events({ history }, now) {
  const recent = history.events.slice(-RECENT_EVENTS).reverse().map((event) => {
    let [title, tone] = EVENTS[event.kind] ?? [event.kind, "plain"];
    if (event.kind === "outage") title = `${event.side === "intake" ? "NATS" : "ClickHouse"} ${title}`;
    if (event.times > 1) title += ` (${number(event.times)} times)`;
    if (event.side) title += `, ${duration(event.seconds)}${event.ongoing ? " so far" : ""}`;
    return item(tone, title, `${duration(Math.max(0, now - event.at_ms) / 1000)} ago`, event.text);
  });
  return card("Recent events", null, list(recent, "None."));
}

function subjects(pipeline) {
  const silent = pipeline.subjects.filter((subject) => subject.silent);
  const heard = pipeline.subjects.filter((subject) => !subject.silent);
  const shown = [...silent, ...heard.slice(0, Math.max(0, LISTED_SUBJECTS - silent.length))];
  const row = ({ subject, silent, quiet_seconds }) => silent
    ? item("warning", subject, h("strong.warning", `silent for ${duration(quiet_seconds)}`))
    : item(quiet_seconds < 60 ? "good" : "plain", subject, quiet_seconds < 5 ? "just now" : `${duration(quiet_seconds)} ago`);
  const total = `${pipeline.subjects_truncated ? "the first " : ""}${pipeline.subjects.length}`;
  return card("Machines", pipeline.subjects.length && h("small", `${silent.length} of ${total} silent`),
    list(shown.map(row), "No subject has been heard since the daemon started."));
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

function section(pipeline, now) {
  const samples = pipeline.samples ?? [];
  const [received, delivered] = [rates(samples, "received_rows"), rates(samples, "delivered_rows")];
  return h("section", verdict(pipeline), flow(pipeline, received, delivered), account(pipeline),
    samples.length && h("div.pair",
      chart("Backlog", samples, [["rows waiting", "wait", samples.map((sample) => sample.backlog_rows)]]),
      chart("Rows a second", samples, [["received", "in", received], ["delivered", "out", delivered]])),
    losses(pipeline),
    pipeline.intake && h("div.pair", events(pipeline, now), h("div.stack", subjects(pipeline), deadLetters(pipeline))),
    findings(pipeline));
}

function setTab(title, tone) {
  const dot = `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 2 2"><circle cx="1" cy="1" r="1" fill="${ICON_COLOURS[tone]}"/></svg>`;
  document.title = title;
  document.getElementById("icon").href = `data:image/svg+xml,${encodeURIComponent(dot)}`;
}

function draw(status) {
  const rank = (pipeline) => ["bad", "warning", "good"].indexOf(pipeline.verdict.tone);
  const pipelines = [...status.pipelines].sort((a, b) => rank(a) - rank(b));
  document.getElementById("host").textContent = status.host;
  document.getElementById("daemon").textContent = `version ${status.version} · up ${duration(status.uptime_seconds)}`;
  if (pipelines.length) setTab(`${pipelines[0].verdict.headline} ${status.host} · spool`, pipelines[0].verdict.tone);
  // Redrawing would take away a command that someone is copying.
  if (getSelection().isCollapsed) {
    document.getElementById("pipelines").replaceChildren(...pipelines.map((pipeline) => section(pipeline, status.at_ms)));
  }
}

let answered = Date.now();

async function refresh() {
  const stale = document.getElementById("stale");
  try {
    const response = await fetch("status.json", { signal: AbortSignal.timeout(15000) });
    draw(await response.json());
    answered = Date.now();
    stale.hidden = true;
  } catch {
    stale.textContent = `The daemon has not answered for ${duration((Date.now() - answered) / 1000)}. What follows is out of date.`;
    stale.hidden = false;
    setTab("No answer · spool", "bad");
  }
  setTimeout(refresh, document.hidden ? 10 * REFRESH_MS : REFRESH_MS);
}

refresh();
