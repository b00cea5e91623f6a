// Draws /status.json, with what parts.js defines.
"use strict";

const REFRESH_MS = 2000;
const LISTED_SUBJECTS = 8;
const STATES = {
  flowing: ["flowing", "good"], starting: ["starting", "plain"], disabled: ["switched off", "plain"],
  cut_off: ["cut off", "warning"], full: ["full", "bad"], paused: ["paused", "bad"],
};
const EVENTS = {
  start: ["Started", "plain"], outage: ["outage", "warning"], full: ["Full", "bad"], pause: ["Paused", "bad"],
  dead_letters: ["Dead letters", "warning"], loss: ["Rows lost", "bad"], remark: ["Note", "plain"],
};

/** Rows a second at each sample, over enough of the earlier ones to even out the batches. */
function rates(samples, total) {
  return samples.map((sample, index) => {
    const earlier = samples[Math.max(0, index - 4)];
    const seconds = (sample.uptime_ms - earlier.uptime_ms) / 1000;
    return seconds ? Math.max(0, sample[total] - earlier[total]) / seconds : 0;
  });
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
      pipeline.unsettled_rows && h("small", `${number(pipeline.unsettled_rows)} also kept in the spool, in case ClickHouse loses them`)));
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

keepDrawing("status.json", REFRESH_MS, "The daemon has not answered", draw);
