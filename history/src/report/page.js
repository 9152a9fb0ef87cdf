
// Whatever a program printed enters the page as a text node, and never as markup.

/**
 * @typedef {{first: string, second: string, failed: number[], passed: number[]}} Clue
 * @typedef {{run: string, title: string, origin: string, verdict: string, reason: string | null, finished: string}} Entry
 * @typedef {{entry: Entry, rules: Rule[], rule_count: number, clues: {steps: number[], clue: Clue}[], logs: string[][],
 *            suspects: {code: string, failed: number[], passed: number[]}[], trail: Trail, labels: Label[]}} Portrait
 * @typedef {{signature: string, example: number, origins: Record<string, number>}} Group
 * @typedef {{runs: number, failed: number, errors: number, cpu_seconds: number}} Account
 * @typedef {{title: string, groups: Group[], origins: Record<string, Account>, curve: number[][],
 *            failed_attempts: number[], shards: [[string, number], Account][]}} Subject
 * @typedef {Node | string} Child
 */

const FEW_RULES = 3, FEW_FAILURES = 3, FEW_ROWS = 50, MOST_ROWS = 300, LEAD_UP = 60;
/** @type {{subjects: Subject[], runs: Portrait[]}} */
const data = JSON.parse(document.getElementById("data")?.textContent ?? "");
/**
 * That of the run on display, for tests and the console.
 * @type {Timeline | undefined}
 */
let timeline;

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag @param {Partial<HTMLElementTagNameMap[Tag]>} properties @param {Child[]} children
 */
function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

const heading = (/** @type {string} */ text) => make("h2", {}, text);
const aside = (/** @type {string} */ text) => make("p", { className: "aside" }, text);
const button = (/** @type {string} */ text, /** @type {() => void} */ onclick) => make("button", { onclick }, text);
const row = (/** @type {Child[]} */ cells, className = "") => make("tr", { className }, ...cells.map((cell) => make("td", {}, cell)));
const columns = (/** @type {Child[][]} */ ...parts) => make("div", { className: "columns" }, ...parts.map((part) => make("div", {}, ...part)));
const sum = (/** @type {number[]} */ numbers) => numbers.reduce((a, b) => a + b, 0);
const rate = (/** @type {number} */ some, /** @type {number} */ all) => all ? `${some} of ${all} (${Number((100 * some / all).toPrecision(2))}%)` : "";

/** @param {string[]} titles @param {HTMLElement[]} rows */
function table(titles, rows) {
  return make("table", {}, make("tr", {}, ...titles.map((title) => make("th", {}, title))), ...rows);
}

/** @param {Subject} subject */
function drawSubject({ title, groups, origins, shards, curve, failed_attempts }) {
  const accounts = Object.entries(origins), searched = sum(accounts.map(([name, { runs }]) => name === "replay" ? 0 : runs));
  const total = (/** @type {keyof Account} */ key) => sum(accounts.map(([, account]) => account[key]));
  const bugs = groups.map(({ signature, example, origins: { replay = 0, ...finders } }) => row([
    signature,
    rate(sum(Object.values(finders)), searched),
    Object.entries(finders).map(([name, times]) => `${name} (${times})`).join(", "),
    replay ? String(replay) : "",
    data.runs.some(({ entry }) => entry.run === String(example)) ? make("a", { href: `#${example}` }, `run ${example}`) : `nmz report ${example}`,
  ]));
  const strategies = accounts.map(([name, { runs, failed, cpu_seconds }]) => row([name, rate(failed, runs), cpu_seconds.toFixed(2)]));
  const parts = shards.map(([[name, index], { runs, failed, cpu_seconds }]) => row([name, String(index), rate(failed, runs), cpu_seconds.toFixed(2)]));
  return [
    make("h1", {}, title),
    aside(`${total("runs")} runs: ${total("runs") - total("failed") - total("errors")} passed, ${total("failed")} failed, ${total("errors")} could not be judged`),
    ...bugs.length ? [table(["Failure", "Runs of the search", "Found by", "Replayed", "Plainest"], bugs)] : [],
    columns([heading("Strategies"), table(["", "Failed", "CPU seconds"], strategies)], curve.length > 1 && curve[curve.length - 1][1] ? drawCurve(curve, failed_attempts) : []),
    ...parts.length ? [heading("Shards"), table(["Campaign", "Shard", "Failed", "CPU seconds"], parts)] : [],
  ];
}

/** @param {number[][]} curve @param {number[]} failures */
function drawCurve(curve, failures) {
  const canvas = make("canvas", { width: 1200, height: 320 }), pen = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
  const [runs, orders] = curve[curve.length - 1], x = (/** @type {number} */ run) => 10 + 1180 * run / runs;
  Object.assign(canvas.style, { maxWidth: "600px", cursor: "auto" });
  Object.assign(pen, { lineWidth: 4, strokeStyle: COLOURS.net, fillStyle: COLOURS.fault });
  curve.forEach(([run, seen]) => pen.lineTo(x(run), 300 - 280 * seen / (orders || 1)));
  pen.stroke();
  failures.forEach((run) => pen.fillRect(x(run) - 2, 296, 4, 24));
  const legend = `From 0 to ${orders} pairs of kinds of event that followed each other at a node, over the ${runs} runs of the longest campaign. Red marks are failures.`;
  return [heading("Distinct orders over runs"), canvas, aside(legend)];
}

/** @param {Portrait} portrait @param {Step} step */
function describe({ labels, trail }, { kind, nth, actor, length, text }) {
  const { layer, words } = labels[kind], suffix = (nth % 100 < 11 || nth % 100 > 13) && ["", "st", "nd", "rd"][nth % 10];
  if (layer === "log" && words.length > 1) return text ?? "";
  const by = actor && trail.names[actor] !== trail.kinds[kind].class.node ? `by ${trail.names[actor]}` : "";
  const { target } = trail.kinds[kind].class, sentence = words.join(` ${nth}${suffix || "th"} `);
  const isPath = layer === "fs" && text && target;
  const details = [by, length && layer === "fs" ? `${length} bytes` : ""].filter(Boolean).join(", ");
  // A target has `#` for the numbers that tell one file from the next.
  return (isPath ? sentence.replace(` ${target}`, () => ` ${text}`) : sentence) + (details && ` (${details})`) + (text && !isPath ? `: ${terse(text)}` : "");
}

/**
 * What happens in the view, in order. Of a crowd it keeps what is nearest to a disturbance.
 * @param {Portrait} portrait @param {Timeline} view
 */
function listEvents(portrait, view) {
  const { trail, labels } = portrait, first = view.indexAt(view.from), last = view.indexAt(view.to);
  const isInView = (/** @type {number} */ time) => view.from <= time && time <= view.to;
  const shaken = view.disturbed.filter((index) => isInView(trail.steps[index].at) || isInView(went(trail.steps[index])));
  const landmarks = [...view.marked, ...shaken].flatMap((index) => [trail.steps[index].at, went(trail.steps[index])]);
  landmarks.push(...trail.bands.flatMap((band) => [band.from, band.to ?? band.from]), view.to);
  const anchors = landmarks.filter(isInView).slice(0, MOST_ROWS).map((time) => view.indexAt(time));
  const chosen = new Set([...view.marked, ...shaken].slice(0, MOST_ROWS));
  for (let distance = 0; chosen.size < MOST_ROWS && distance < MOST_ROWS; distance++) {
    anchors.flatMap((index) => [index + distance, index - distance - 1]).filter((index) => first <= index && index < last).forEach((index) => chosen.add(index));
  }

  /** @type {[time: number, lane: string, text: string, className: string][]} */
  const lines = [];
  for (const index of chosen) {
    const step = trail.steps[index], lane = trail.kinds[step.kind].class.node, words = describe(portrait, step);
    if (labels[step.kind].layer === "proc" && !step.fate && chosen.size > FEW_ROWS) continue;
    const style = `${step.fate ? "disturbed" : labels[step.kind].layer} ${view.marked.includes(index) ? "clue" : ""}`;
    lines.push([step.at, lane, step.fate ? `${step.fate.toUpperCase()}: ${words}` : words, style]);
    if (step.held) lines.push([went(step), lane, `RELEASED after ${duration(step.held)}: ${words}`, style]);
  }
  for (const { from, to, nodes, text } of trail.bands.slice(0, MOST_ROWS)) {
    lines.push([from, nodes.join(", "), `FAULT: ${text}`, "fault"], [to ?? Infinity, nodes.join(", "), `OVER: ${text}`, "fault"]);
  }
  const rows = lines.filter(([time]) => isInView(time)).sort((a, b) => a[0] - b[0])
    .map(([time, lane, text, style]) => row([((time - trail.zero) / 1e6).toFixed(6), lane, text], style));
  const caveat = last - first > chosen.size ? [aside(`${chosen.size} of the ${last - first} events in view. Zoom in for all.`)] : [];
  return [...caveat, table(["Seconds", "Node", "Event"], rows)];
}

/**
 * From when a rule fired to the end of what it did.
 * @param {Timeline} view @param {Rule} rule
 */
function reach({ trail, disturbed, end }, { at }) {
  const step = trail.steps[disturbed.find((index) => trail.steps[index].at >= at) ?? -1];
  const held = step?.at < at + 1000 ? went(step) : at, band = trail.bands.find(({ from }) => from >= at && from < held + 100_000);
  return [at, Math.max(held, band ? band.to ?? end : 0)];
}

/** @param {Portrait["clues"]} clues */
const areSound = (clues) => clues.length > 0 && clues[0].clue.failed[0] >= FEW_FAILURES;

/** @param {Portrait} portrait @param {(steps: number[]) => void} mark */
function drawClues({ clues }, mark) {
  const rows = clues.map(({ steps, clue: { first, second, failed, passed } }) =>
    row([`${first} before ${second}`, failed.join(" of "), passed.join(" of "), button("Show", () => mark(steps))]));
  if (!rows.length) return [];
  const isSound = areSound(clues), title = `Orders that go with this failure${isSound ? "" : ", perhaps by chance with so few failures"}`;
  return [make("details", { open: isSound }, make("summary", {}, title), table(["", "Failed runs", "Passed runs", ""], rows))];
}

/** @param {Portrait} portrait */
function drawSuspects({ suspects }) {
  const rows = suspects.map(({ code, failed, passed }) => row([code, failed.join(" of "), passed.join(" of ")]));
  return rows.length ? [heading("Code that goes with this failure"), table(["", "Failed runs", "Passed runs"], rows)] : [];
}

/** @param {Portrait} portrait */
function drawRun(portrait) {
  const { entry, rules, rule_count, clues, logs, trail, labels } = portrait;
  const canvas = make("canvas", { tabIndex: 0, ariaLabel: "Timeline. The table below lists its events." });
  const [hover, events] = [make("p", { className: "hover" }), make("div", { className: "events" })];
  const view = timeline = new Timeline(canvas, trail, labels, rules);
  let listing = 0;
  view.onChange = () => {
    clearTimeout(listing);
    listing = setTimeout(() => {
      events.replaceChildren(...listEvents(portrait, view));
      // What goes wrong mostly does so just before a fault, or just after a release.
      const turn = events.querySelector(".fault") ?? [...events.querySelectorAll(".disturbed")].pop();
      if (turn instanceof HTMLElement) events.scrollTop = turn.offsetTop - events.clientHeight / 2;
    }, 100);
  };
  canvas.onmousemove = ({ offsetX, offsetY }) => {
    const step = trail.steps[view.stepAt(offsetX, offsetY) ?? -1];
    hover.textContent = step ? describe(portrait, step) : "";
  };
  const frame = (/** @type {number[]} */ times) => view.frame(Math.min(...times), Math.max(...times));
  const whole = () => view.frame(view.start, view.end, (view.end - view.start) / 30);
  const mark = (/** @type {number[]} */ steps) => {
    view.marked = steps;
    frame(steps.flatMap((index) => [trail.steps[index].at, went(trail.steps[index])]));
  };
  const open = () => {
    const faults = rules.filter((rule) => rule.is_fault), telling = rules.length > FEW_RULES ? faults.slice(-FEW_RULES) : rules;
    const earlier = (/** @type {number} */ time) => trail.steps[Math.max(view.indexAt(time) - LEAD_UP, 0)]?.at ?? time;
    view.marked = areSound(clues) ? clues[0].steps : [];
    // A fault is about what came just before it.
    if (telling.length) frame(telling.flatMap((rule) => [...reach(view, rule), rule.is_fault ? earlier(rule.at) : rule.at]));
    else if (view.marked.length) mark(view.marked);
    else if (entry.verdict === "passed" || trail.steps.length <= MOST_ROWS) whole();
    else frame([trail.steps[trail.steps.length - MOST_ROWS].at, view.end]);
  };
  open();

  const items = rules.map((rule, index) => make("li", { value: index + 1, className: rule.is_fault ? "fault" : "" }, button(rule.text, () => frame(reach(view, rule)))));
  items.sort((a, b) => Number(b.className === "fault") - Number(a.className === "fault"));
  const advice = entry.verdict !== "failed" ? "" : `nmz replay ${entry.run} brings it back.` +
    (rule_count > FEW_RULES ? ` nmz shrink ${entry.run} finds which of these ${rule_count} rules matter.` : "");
  const deeds = items.length ? make("ol", {}, ...items) : make("p", {}, view.disturbed.length ? "See the timeline." : "No rule fired.");
  const gaps = trail.left_out ? ` ${trail.left_out} events were not kept.` : "";
  return [
    make("h1", {}, `Run ${entry.run} ${entry.verdict === "error" ? "could not be judged" : entry.verdict}${entry.reason ? `: ${entry.reason}` : ""}`),
    aside(`${entry.title} · ${entry.origin} · ${entry.finished}`),
    columns([heading("What nmz did"), deeds, aside(advice)], logs.flatMap(([name, text]) => [heading(`${name} ends`), make("pre", {}, text)])),
    ...drawSuspects(portrait),
    ...drawClues(portrait, mark),
    heading("Timeline"),
    make("div", { className: "aside" }, button("What matters", open), button("Whole run", whole), button("+", () => view.zoom(0.5)), button("−", () => view.zoom(2)),
      `Scroll to zoom, and drag to pan. Files are green, packets blue, threads and functions violet, holds orange and faults red. The workload starts at 0.${gaps}`),
    canvas,
    hover,
    events,
  ];
}

/** The overview comes first if there are several runs to choose from. */
function navigate() {
  const place = location.hash.slice(1) || (data.runs.length === 1 ? data.runs[0].entry.run : "overview");
  const portrait = data.runs.find(({ entry }) => entry.run === place);
  const link = (/** @type {string} */ name, /** @type {string} */ text) => make("a", { href: `#${name}`, ariaCurrent: name === place ? "page" : null }, text);
  const links = [link("overview", "Overview"), ...data.runs.map(({ entry }) => link(entry.run, `Run ${entry.run}`))];
  document.querySelector("nav")?.replaceChildren(make("b", {}, "nmz report"), ...links);
  document.querySelector("main")?.replaceChildren(...portrait ? drawRun(portrait) : data.subjects.flatMap(drawSubject));
  document.querySelectorAll("pre").forEach((log) => log.scrollTo(0, log.scrollHeight));
}

addEventListener("hashchange", navigate);
navigate();
