// Draws /fleet.json, with what parts.js defines. The address's fragment names the box that is open.
"use strict";

const REFRESH_MS = 5000;
const DAY_REFRESH_MS = 60000;
const DAY_MS = 86400000;
const STEP_MS = 600000;
const SILENT_INTERVALS = 3;

const search = document.getElementById("search");
const labelChoice = document.getElementById("label");
let fleet = null;
/** The last day of the box that is open. */
let day = { name: null };

const boxes = (count) => `${number(count)} box${count === 1 ? "" : "es"}`;
const labelsOf = (member) => Object.entries(member.labels).map(([name, value]) => `${name}: ${value}`);
const openName = () => new URLSearchParams(location.hash.slice(1)).get("box");

function link(spec, member, ...children) {
  const element = h(spec, ...children);
  element.href = `#${new URLSearchParams({ box: member.box })}`;
  element.title = member.box;
  return element;
}

function summary(shown) {
  const troubled = shown.filter((member) => member.problems.length);
  const kinds = new Map();
  for (const { verdict } of troubled) {
    kinds.set(verdict.headline, { tone: verdict.tone, count: 1 + (kinds.get(verdict.headline)?.count ?? 0) });
  }
  let [tone, headline] = ["good", `${boxes(shown.length)}, all safe.`];
  if (troubled.length) {
    tone = troubled.some((member) => member.verdict.tone === "bad") ? "bad" : "warning";
    headline = `${number(troubled.length)} of ${boxes(shown.length)} need${troubled.length === 1 ? "s" : ""} a look.`;
  } else if (!shown.length) {
    [tone, headline] = ["plain", fleet.boxes.length ? "No box matches." : "No box has reported."];
  }
  const tally = [...kinds].map(([kind, { tone, count }]) => h(`span.dot.${tone}`, `${kind.replace(/\.$/, "")} `, h("b", number(count))));
  return h(`div.card.verdict.${tone}`, h("h2", headline), tally.length && h("div.tally", tally));
}

function troubledRow(member) {
  const { tone, headline, detail, next } = member.verdict;
  return h("li", link(`a.${tone}`, member,
    h("span", h("b", member.box), h("small", labelsOf(member).join(", "))),
    h("strong", headline),
    h("p", withCode(detail), next.length && h("small", "→ ", withCode(next[0])))));
}

function overview() {
  const wanted = search.value.trim().toLowerCase();
  const shown = fleet.boxes
    .filter((member) => member.box.toLowerCase().includes(wanted))
    .filter((member) => !labelChoice.value || labelsOf(member).includes(labelChoice.value));
  const troubled = shown.filter((member) => member.problems.length);
  const fine = shown.filter((member) => !member.problems.length);
  return [
    summary(shown),
    troubled.length && h("div.card.troubled", h("div.heading", h("h3", "Worst first")), h("ul", troubled.map(troubledRow))),
    fine.length && card("Safe", h("small", boxes(fine.length)),
      h("div.fine", fine.map((member) => link(`a.dot.${member.verdict.tone}`, member, member.box)))),
  ];
}

/** One cell for each ten minutes, in the colour of the worst that was reported. */
function strip(member, steps) {
  const byStart = new Map(steps.map((step) => [step.start_ms, step]));
  const newest = fleet.at_ms - (fleet.at_ms % STEP_MS);
  const cells = [];
  let last = null;
  for (let start = newest - DAY_MS + STEP_MS; start <= newest; start += STEP_MS) {
    // A box that reports seldom is not silent in between.
    const stillHolds = last && start - last.at_ms < SILENT_INTERVALS * member.every_ms;
    last = byStart.get(start) ?? (stillHolds ? last : null);
    const cell = h(`i.${last?.tone ?? "none"}`);
    const time = new Date(start).toLocaleTimeString([], { timeStyle: "short" });
    cell.title = `${time}: ${last ? `${last.headline} (${last.state.replace("_", " ")})` : "no report"}`;
    cells.push(cell);
  }
  const keys = [["good", "safe"], ["warning", "worth a look"], ["bad", "trouble"], ["none", "no report"]];
  return card("The last day", h("small", keys.map(([tone, words]) => h(`span.key.${tone}`, words))),
    h("div.strip", cells), h("div.axis", h("small", "24 hours ago"), h("small", "now")));
}

function charts(steps) {
  const samples = steps.map((step) => ({ uptime_ms: step.at_ms }));
  const rate = (total) => steps.map((step, index) => {
    const [earlier, later] = index ? [steps[index - 1], step] : steps;
    return Math.max(0, later[total] - earlier[total]) / ((later.at_ms - earlier.at_ms) / 1000);
  });
  const endAgo = (fleet.at_ms - steps.at(-1).at_ms) / 1000;
  return h("div.pair",
    chart("Backlog", samples, [["rows waiting", "wait", steps.map((step) => step.backlog_rows)]], endAgo),
    chart("Rows a second", samples, [["received", "in", rate("received_rows")], ["delivered", "out", rate("delivered_rows")]], endAgo));
}

function pipelineSection(member, pipeline) {
  const steps = (day.steps ?? []).filter((step) => step.pipeline === pipeline.name);
  return h("section",
    member.pipelines.length > 1 && verdict(pipeline),
    account(pipeline),
    day.steps ? strip(member, steps) : card("The last day", null, h("p.empty", day.error ?? "Loading.")),
    steps.length > 1 && charts(steps),
    losses(pipeline), pipeline.dead_rows && deadLetters(pipeline), findings(pipeline));
}

function boxView(member) {
  const { tone, headline, detail, next } = member.verdict;
  const about = [
    `seen ${duration(Math.max(0, fleet.at_ms - Date.parse(member.last_seen)) / 1000)} ago`,
    member.host && `host ${member.host}`,
    member.version && `version ${member.version}`,
    member.config && `config ${member.config.hash}`,
    ...labelsOf(member),
  ];
  return [
    h(`div.card.verdict.${tone}`,
      h("div.heading", h("h2", headline), h("b", member.box)),
      h("p", withCode(detail)),
      next.length && h("ul.next", next.map((step) => h("li", withCode(step)))),
      h("div.about", about.filter(Boolean).map((fact) => h("small", fact)))),
    ...member.pipelines.map((pipeline) => pipelineSection(member, pipeline)),
  ];
}

async function loadDay(name) {
  if (day.name === name && Date.now() - day.askedAt < DAY_REFRESH_MS) return;
  const asked = (day = { ...(day.name === name && day), name, askedAt: Date.now() });
  try {
    asked.steps = (await fetchJson(`day.json?${new URLSearchParams({ box: name })}`)).steps;
  } catch (error) {
    asked.error = `It cannot be read: ${error.message}`;
  }
  draw();
}

function draw() {
  if (!fleet) return;
  const name = openName();
  document.getElementById("filters").hidden = name !== null;
  let parts;
  if (name === null) {
    parts = overview();
  } else {
    loadDay(name);
    const back = h("a.back", "← All boxes");
    back.href = "#";
    const namesakes = fleet.boxes.filter((member) => member.box === name);
    parts = [back, ...namesakes.flatMap(boxView), !namesakes.length && h("p.empty", `No box is called ${name}.`)];
  }
  document.getElementById("view").replaceChildren(...parts.filter(Boolean));
}

function offerLabels() {
  const offered = new Set([...labelChoice.options].map((option) => option.value));
  const fresh = [...new Set(fleet.boxes.flatMap(labelsOf))].filter((label) => !offered.has(label));
  labelChoice.append(...fresh.sort().map((label) => new Option(label, label)));
}

search.addEventListener("input", draw);
labelChoice.addEventListener("change", draw);
addEventListener("hashchange", () => {
  draw();
  scrollTo(0, 0);
});

keepDrawing("fleet.json", REFRESH_MS, "The reports could not be read", (answer) => {
  fleet = answer;
  const troubled = fleet.boxes.filter((member) => member.problems.length);
  setTab(`${troubled.length ? `${troubled.length} to look at` : boxes(fleet.boxes.length)} · spool fleet`, fleet.boxes[0]?.verdict.tone ?? "warning");
  offerLabels();
  // Redrawing would take away a command that someone is copying.
  if (getSelection().isCollapsed || document.activeElement === search) draw();
});
