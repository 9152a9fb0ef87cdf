"use strict";

/**
 * Times are in microseconds. See `Trail` for the fields.
 * @typedef {{at: number, held?: number, fate?: string, kind: number, nth: number, actor?: number, receiver?: number,
 *            length?: number, text?: string}} Step
 * @typedef {{from: number, to: number | null, nodes: string[], text: string}} Band
 * @typedef {{zero: number, kinds: {class: {node: string, target: string}}[], names: string[], steps: Step[], left_out: number,
 *            bands: Band[]}} Trail
 * @typedef {{layer: string, words: string[], short: string}} Label
 * @typedef {{text: string, at: number, is_fault: boolean}} Rule
 */

const GUTTER = 120, AXIS = 44, LANE = 64, BAR = 16, MOST_STACKED = 4, MOST_ACTORS = 8, MOST_ARROWS = 300, MOST_NUMBERED = 60;
/** @type {Record<string, string>} */
const COLOURS = { fs: "#1f7a4d", net: "#2563c9", proc: "#7c4dbe", app: "#7c4dbe", log: "#5b6678", hold: "#d97a00", fault: "#c62f25" };

/** @param {number} micros */
function duration(micros) {
  const size = Math.abs(micros), [unit, name] = size >= 1e6 ? [1e6, "s"] : size >= 1e3 ? [1e3, "ms"] : [1, "µs"];
  return `${Number((micros / unit).toPrecision(3))} ${name}`;
}

/**
 * Long ids would crowd out what a message says.
 * @param {string} text
 */
const terse = (text) => text.replace(/\b\d{8,}(\d{4})\b/g, "…$1");

/** @param {Step} step */
const went = (step) => step.at + (step.held ?? 0);

/** A lane for each node, on a canvas that zooms and pans. */
class Timeline {
  /** @param {HTMLCanvasElement} canvas @param {Trail} trail @param {Label[]} labels @param {Rule[]} rules */
  constructor(canvas, trail, labels, rules) {
    this.canvas = canvas;
    this.pen = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
    this.trail = trail;
    this.labels = labels;
    this.rules = rules;
    this.lanes = this.chooseLanes();
    const places = new Map(this.lanes.map((name, lane) => [name, lane]));
    const laneOf = (/** @type {Step} */ step, actor = 0) =>
      places.get(trail.names[actor]) ?? places.get(trail.kinds[step.kind].class.node) ?? 0;
    this.origins = trail.steps.map((step) => laneOf(step, step.actor));
    this.goals = trail.steps.map((step) => laneOf(step, step.receiver ?? step.actor));
    this.disturbed = [...trail.steps.keys()].filter((index) => trail.steps[index].fate);
    /**
     * The row of each disturbed step within its lane.
     * @type {Map<number, number>}
     */
    this.rows = new Map();
    /** Where each lane begins, and the last one ends. */
    this.tops = this.stack();
    this.start = Math.min(trail.steps[0]?.at ?? trail.zero, trail.zero);
    const ends = [...trail.steps.map(went), ...trail.bands.map((band) => band.to ?? band.from)];
    this.end = ends.reduce((a, b) => Math.max(a, b), this.start + 1000);
    this.from = this.start;
    this.to = this.end;
    /**
     * The steps that are ringed.
     * @type {number[]}
     */
    this.marked = [];
    this.onChange = () => {};
    this.isDue = false;
    canvas.style.height = `${this.tops[this.lanes.length]}px`;
    this.listen();
  }

  /** A bare command is one node, so its most telling threads and processes get lanes as well. */
  chooseLanes() {
    const { kinds, bands, steps, names } = this.trail;
    const nodes = [...new Set([...kinds.map((kind) => kind.class.node), ...bands.flatMap((band) => band.nodes)])];
    if (nodes.length !== 1) return nodes.sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
    const weights = names.map(() => 0);
    for (const step of steps) {
      const weight = (step.fate ? steps.length : 1) * (this.labels[step.kind].layer === "proc" && !step.fate ? 0.01 : 1);
      weights[step.actor ?? 0] += weight;
      weights[step.receiver ?? 0] += weight;
    }
    const actors = [...names.keys()].filter((actor) => actor > 0 && weights[actor] > 0 && names[actor] !== nodes[0]);
    const chosen = actors.sort((a, b) => weights[b] - weights[a]).slice(0, MOST_ACTORS).sort((a, b) => a - b);
    return [...nodes, ...chosen.map((actor) => names[actor])];
  }

  /** Holds that overlap go below each other, and make their lane taller. */
  stack() {
    const ends = this.lanes.map(() => [0]), tops = [AXIS];
    for (const index of this.disturbed) {
      const step = this.trail.steps[index], taken = ends[this.origins[index]], free = taken.findIndex((end) => end <= step.at);
      const row = free >= 0 ? free : Math.min(taken.length, MOST_STACKED - 1);
      taken[row] = Math.max(taken[row] ?? 0, went(step));
      this.rows.set(index, row);
    }
    ends.forEach((rows, lane) => tops.push(tops[lane] + LANE + BAR * (rows.length - 1)));
    return tops;
  }

  listen() {
    const { canvas } = this;
    canvas.onwheel = (event) => {
      event.preventDefault();
      this.pan(event.deltaX);
      this.zoom(Math.exp(Math.sign(event.deltaY) * Math.min(Math.abs(event.deltaY), 150) / 400), this.timeAt(event.offsetX));
    };
    canvas.onpointerdown = (event) => canvas.setPointerCapture(event.pointerId);
    canvas.onpointermove = (event) => event.buttons && this.pan(-event.movementX);
    canvas.onkeydown = ({ key }) => {
      if (key === "ArrowLeft" || key === "ArrowRight") this.pan(key === "ArrowLeft" ? -100 : 100);
      if (key === "+" || key === "-") this.zoom(key === "+" ? 0.5 : 2);
    };
    new ResizeObserver(() => this.show(this.from, this.to)).observe(canvas);
  }

  get scale() {
    return (this.canvas.clientWidth - GUTTER) / (this.to - this.from);
  }

  /** @param {number} x */
  timeAt(x) {
    return this.from + (x - GUTTER) / this.scale;
  }

  /** @param {number} pixels */
  pan(pixels) {
    this.show(this.from + pixels / this.scale, this.to + pixels / this.scale);
  }

  /** @param {number} factor */
  zoom(factor, pivot = (this.from + this.to) / 2) {
    const span = this.to - this.from, allowed = Math.min(Math.max(span * factor, 20), 2 * (this.end - this.start)) / span;
    this.show(pivot - (pivot - this.from) * allowed, pivot + (this.to - pivot) * allowed);
  }

  /**
   * Shows these times with a margin.
   * @param {number} from @param {number} to
   */
  frame(from, to, margin = Math.max((to - from) / 6, 2000)) {
    this.show(from - margin, to + margin);
  }

  /** @param {number} from @param {number} to */
  show(from, to) {
    [this.from, this.to] = [from, to];
    if (!this.isDue) requestAnimationFrame(() => this.draw());
    this.isDue = true;
    this.onChange();
  }

  /**
   * The first step that came at this time or later.
   * @param {number} time
   */
  indexAt(time) {
    let low = 0, high = this.trail.steps.length;
    while (low < high) {
      const middle = (low + high) >> 1;
      if (this.trail.steps[middle].at < time) low = middle + 1;
      else high = middle;
    }
    return low;
  }

  /**
   * The step under the pointer.
   * @param {number} x @param {number} y
   */
  stepAt(x, y) {
    const lane = this.tops.findIndex((top) => top > y) - 1, time = this.timeAt(x), { steps } = this.trail;
    for (let index = this.indexAt(this.timeAt(x - 3)); steps[index]?.at <= this.timeAt(x + 3); index++) {
      if (this.origins[index] === lane) return index;
    }
    return this.disturbed.find((index) => this.origins[index] === lane && steps[index].at <= time && time <= went(steps[index]));
  }

  draw() {
    const { canvas, pen, from, scale } = this, width = canvas.clientWidth;
    this.isDue = false;
    [canvas.width, canvas.height] = [width * devicePixelRatio, canvas.clientHeight * devicePixelRatio];
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = "12px system-ui, sans-serif";
    const x = (/** @type {number} */ time) => Math.max(-1e5, Math.min(1e5, GUTTER + (time - from) * scale));
    this.lanes.forEach((name, lane) => {
      this.box(lane % 2 ? "#fff" : "#f5f7fa", 0, this.tops[lane], width, this.height(lane));
      this.write(name.slice(0, 17), "#1d2430", 8, this.y(lane) + 4);
    });
    pen.rect(GUTTER, 0, width, canvas.clientHeight);
    pen.clip();
    this.drawAxis(x);
    this.drawBands(x);
    this.drawSteps(x);
    this.drawDisturbances(x);
    this.drawMarks(x);
  }

  /** @param {number} lane */
  y(lane) {
    return this.tops[lane] + 34;
  }

  /** @param {number} lane */
  height(lane) {
    return this.tops[lane + 1] - this.tops[lane];
  }

  /**
   * The gist of a packet is in its text, unless it has a message.
   * @param {Step} step
   */
  caption({ kind, text, length }) {
    const { layer, short } = this.labels[kind];
    return layer === "log" ? (text ?? "").slice(0, 70) : (layer === "net" && length && short.startsWith("send ") && terse(text ?? "") || short).slice(0, 40);
  }

  /** @param {string} colour @param {[number, number, number, number]} edges */
  box(colour, ...edges) {
    this.pen.fillStyle = colour;
    this.pen.fillRect(...edges);
  }

  /**
   * Returns where it ends.
   * @param {string} text @param {string} colour @param {number} x @param {number} y
   */
  write(text, colour, x, y) {
    this.pen.fillStyle = colour;
    this.pen.fillText(text, x, y);
    return x + this.pen.measureText(text).width;
  }

  /** @param {string} colour @param {[number, number]} start @param {[number, number]} end */
  arrow(colour, start, [x, y]) {
    const { pen } = this, angle = Math.atan2(y - start[1], x - start[0]);
    pen.strokeStyle = colour;
    pen.beginPath();
    pen.moveTo(...start);
    for (const side of [-0.4, 0.4]) {
      pen.lineTo(x, y);
      pen.lineTo(x - 8 * Math.cos(angle + side), y - 8 * Math.sin(angle + side));
    }
    pen.stroke();
  }

  /** @param {(time: number) => number} x */
  drawAxis(x) {
    const least = 110 / this.scale, power = 10 ** Math.floor(Math.log10(least)), { zero } = this.trail;
    const gap = power * ([1, 2, 5].find((factor) => factor * power >= least) ?? 10);
    const digits = Math.max(0, Math.ceil(6 - Math.log10(gap)));
    for (let time = Math.ceil((this.from - zero) / gap) * gap; time < this.to - zero; time += gap) {
      this.box("#e1e5ec", x(time + zero), 4, 1, this.canvas.clientHeight);
      this.write(`${(time / 1e6).toFixed(digits)} s`, COLOURS.log, x(time + zero) + 4, 15);
    }
  }

  /** @param {(time: number) => number} x */
  drawBands(x) {
    const free = this.lanes.map(() => 0);
    for (const { from, to, nodes, text } of this.trail.bands) {
      const left = Math.max(x(from), GUTTER), right = x(to ?? Infinity);
      const isBare = nodes.length === 0 || this.trail.kinds.every((kind) => kind.class.node === nodes[0]);
      this.lanes.forEach((name, lane) => {
        if (right < GUTTER || from > this.to || !(isBare || nodes.includes(name))) return;
        this.box("#c62f2522", left, this.tops[lane], Math.max(right - left, 2), this.height(lane));
        if (left > free[lane]) free[lane] = this.write(text, COLOURS.fault, left + 4, this.y(lane) - 22);
      });
    }
  }

  /**
   * Each pixel is drawn once, so the cost hardly grows with the steps.
   * @param {(time: number) => number} x
   */
  drawSteps(x) {
    const { steps } = this.trail, first = this.indexAt(this.from), last = this.indexAt(this.to), arrows = [];
    // For each lane, the row of log lines and the row of other events.
    const drawn = new Float64Array(2 * this.lanes.length), free = drawn.slice();
    for (let index = first; index < last; index++) {
      const step = steps[index], lane = this.origins[index], { layer } = this.labels[step.kind];
      const left = Math.round(x(step.at)), isLog = layer === "log", row = 2 * lane + Number(isLog);
      if (!step.fate && this.goals[index] !== lane && arrows.length <= MOST_ARROWS) arrows.push(index);
      if (drawn[row] === left) continue;
      drawn[row] = left;
      const floor = this.tops[lane + 1];
      this.box(COLOURS[layer], left, isLog ? floor - 17 : this.y(lane) - 5, 1.5, isLog ? 14 : 10);
      if (left <= free[row] || step.fate || (layer === "proc" && last - first > 50)) continue;
      free[row] = this.write(this.caption(step), COLOURS[layer], left + 4, isLog ? floor - 5 : this.y(lane) - 10) + 6;
    }
    for (const index of arrows.length > MOST_ARROWS ? [] : arrows) {
      const left = x(steps[index].at);
      this.arrow("#2563c966", [left, this.y(this.origins[index])], [left, this.y(this.goals[index])]);
    }
  }

  /** @param {(time: number) => number} x */
  drawDisturbances(x) {
    const { steps } = this.trail, covered = new Float64Array(MOST_STACKED * this.lanes.length), free = covered.slice();
    const shown = this.disturbed.filter((index) => went(steps[index]) >= this.from && steps[index].at <= this.to);
    const isCrowded = shown.length > MOST_ARROWS;
    this.pen.lineWidth = 1.5;
    for (const index of shown) {
      const step = steps[index], lane = this.origins[index], row = this.rows.get(index) ?? 0, slot = MOST_STACKED * lane + row;
      const left = x(step.at), right = Math.max(x(went(step)), left + 4), y = this.y(lane) + BAR * row;
      if (isCrowded && right < covered[slot] + 1) continue;
      covered[slot] = right;
      this.box(step.held ? "#f5a62377" : COLOURS.fault, left, y - 7, right - left, BAR - 1);
      if (!isCrowded && this.goals[index] !== lane && step.fate !== "dropped") {
        this.arrow(step.held ? COLOURS.hold : COLOURS.fault, [right, y], [right, this.y(this.goals[index])]);
      }
      const text = `${this.caption(step)}: ${step.fate}${step.held ? ` ${duration(step.held)}` : ""}`, start = Math.max(left, GUTTER) + 7;
      if (start > free[slot]) free[slot] = this.write(text, "#1d2430", start, y + 5) + 6;
    }
  }

  /**
   * Rules' numbers, and rings around the marked steps.
   * @param {(time: number) => number} x
   */
  drawMarks(x) {
    const { pen } = this;
    this.rules.slice(0, MOST_NUMBERED).forEach(({ at }, index) => {
      this.box("#1d243055", x(at), 24, 1, this.canvas.clientHeight);
      this.box("#1d2430", x(at) - 9, 22, 19, 17);
      this.write(String(index + 1), "#fff", x(at) - (index < 9 ? 3 : 7), 35);
    });
    pen.strokeStyle = COLOURS.fault;
    for (const index of this.marked) {
      pen.beginPath();
      pen.arc(x(went(this.trail.steps[index])), this.y(this.goals[index]), 9, 0, 2 * Math.PI);
      pen.stroke();
    }
  }
}
