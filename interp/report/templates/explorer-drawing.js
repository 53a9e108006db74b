// Tokens across and levels up. Text only ever enters as a text node.

const SVG = "http://www.w3.org/2000/svg";
const CHARACTER = 6.7, CHIP = 18, GAP = 4, ROW_GAP = 15, MARGIN = 64, SLANTED = 15, LONGEST = 22;

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}
const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const shape = (tag, attributes = {}, ...children) => fill(document.createElementNS(SVG, tag), attributes, children);

function shortened(text) {
  const characters = [...text];
  return characters.length <= LONGEST ? text : characters.slice(0, LONGEST - 1).join("") + "\u2026";
}
const textWidth = (text) => [...text].reduce((sum, c) => sum + (c >= "\u2e80" ? 1.7 : 1), 0) * CHARACTER;
const chipWidth = (node) => textWidth(shortened(node.label)) + 10;

// The edges that reach the first node at this threshold, and their nodes.
function visible(network, threshold, minor) {
  const edges = network.edges.filter((e) => e.reach >= threshold && (minor || !network.nodes[e.source].minor));
  return { edges, nodes: [...new Set([0, ...edges.map((edge) => edge.source)])].sort((a, b) => a - b) };
}

function arrange(network, nodes, perLine, slanted) {
  const cells = new Map(), spans = new Map(), depths = new Map(), padding = slanted ? 0 : network.padding;
  for (const index of nodes) {
    const { level, position } = network.nodes[index], key = `${level} ${position}`;
    if (!cells.has(key)) cells.set(key, { level, position, lines: [[]] });
    const { lines } = cells.get(key);
    if (lines.at(-1).length === perLine) lines.push([]);
    lines.at(-1).push(index);
  }
  const span = (line) => line.reduce((sum, index) => sum + chipWidth(network.nodes[index]) + GAP, 0);
  for (const { level, position, lines } of cells.values()) {
    spans.set(position, Math.max(spans.get(position) ?? 0, ...lines.map(span)));
    depths.set(level, Math.max(depths.get(level) ?? 0, lines.length));
  }
  const columns = new Map();
  let right = MARGIN;
  network.tokens.forEach((token, position) => {
    const named = network.tokens.length <= 24 || spans.has(position);
    if (!named && position > 0 && !spans.has(position - 1)) return;
    const label = named ? shortened(token.trim() || '" "') : "\u2026", needed = textWidth(label) + 6;
    const width = Math.max(slanted ? SLANTED : needed, spans.has(position) ? spans.get(position) + padding : 0);
    columns.set(position, { label, x: right + width / 2, width, slanted: needed > width + 3 });
    right += width;
  });
  return { cells, columns, depths, span, width: right + 8, gap: ROW_GAP + network.padding };
}

// The widest arrangement that fits the room, or else the narrowest there is.
function fitted(network, nodes, room) {
  const ways = [[6, false], [4, false], [3, false], [3, true], [2, true], [1, true]];
  let plan;
  for (const [perLine, slanted] of ways) {
    plan = arrange(network, nodes, perLine, slanted);
    if (plan.width <= room * 1.08) break;
  }
  return plan;
}

// The top of each level. Plans that stand side by side share them and a size, so that layers line up.
function frameOf(plans) {
  const levels = [...new Set(plans.flatMap((plan) => [...plan.depths.keys()]))].sort((a, b) => b - a);
  const slanted = plans.flatMap((plan) => [...plan.columns.values()]).filter((column) => column.slanted);
  const foot = Math.max(20, ...slanted.map((column) => textWidth(column.label) * 0.9 + 14)), tops = new Map();
  let bottom = foot + 6; // the tokens are named above and below
  for (const level of levels) {
    tops.set(level, bottom);
    bottom += Math.max(...plans.map((plan) => plan.depths.get(level) ?? 0)) * (CHIP + GAP) + (level ? plans[0].gap : ROW_GAP);
  }
  return { tops, foot, bottom, height: bottom + foot, width: Math.max(...plans.map((plan) => plan.width)) };
}

// How many other nodes a cubic curve runs behind, where they would read as a chain.
function crossings([xs, ys], others) {
  const at = ([a, b, c, d], t) => a * (1 - t) ** 3 + 3 * t * (1 - t) * (b * (1 - t) + c * t) + d * t ** 3;
  const points = Array.from({ length: 47 }, (_, step) => [at(xs, (step + 1) / 48), at(ys, (step + 1) / 48)]);
  return others.filter((o) => points.some(([x, y]) => Math.abs(x - o.x) < o.width / 2 + 2 && Math.abs(y - o.y) < 10)).length;
}

// The plainest of a few curves that crosses the fewest nodes.
function curve(from, to, padded, places, width) {
  const across = to.x - from.x, up = from.y - to.y, [start, end] = [from.y - 9, to.y + 9], middle = (start + end) / 2;
  const ways = [[from.x, to.x, middle, middle]];
  if (padded && across > 60 && up > 70) ways.unshift([from.x + across / 4, from.x + across / 2, to.y + up / 2, end]);
  ways.push([from.x, from.x, middle, end], [to.x, to.x, start, middle]);
  for (const bow of up > 40 ? [-50, 50, -85, 85, -125, 125, -170, 170] : []) {
    const [first, second] = [from.x, to.x].map((x) => Math.min(Math.max(x + bow, 20), width + 20));
    ways.push([first, second, start - 4, end + 4]);
  }
  const others = places.filter((o) => o !== from && o !== to && o.y < from.y + 1 && o.y > to.y - 1);
  let best, fewest = Infinity;
  for (const [x1, x2, y1, y2] of ways) {
    const count = crossings([[from.x, x1, x2, to.x], [start, y1, y2, end]], others);
    if (count < fewest) [best, fewest] = [`M${from.x} ${start} C${x1} ${y1} ${x2} ${y2} ${to.x} ${end}`, count];
    if (!fewest) break;
  }
  return best;
}

// `shared` holds the keys that the other pane has too, or is null when there is none.
function draw(network, shown, plan, frame, shared) {
  const columns = [...plan.columns.values()], { height } = frame;
  const svg = shape("svg", { class: "drawing", viewBox: `0 0 ${frame.width} ${height}` });
  Object.assign(svg.style, { width: "100%", maxWidth: `${frame.width}px`, minWidth: `${frame.width * 0.78}px` });
  columns.forEach(({ label, x, width, slanted }, index) => {
    if (index % 2) svg.prepend(shape("rect", { class: "stripe", x: x - width / 2, y: 0, width, height }));
    for (const [y, end] of [[frame.foot - (slanted ? 4 : 9), "above"], [frame.bottom + (slanted ? 0 : 6), "below"]]) {
      const turned = slanted ? { transform: `rotate(-62 ${x} ${y})` } : {};
      svg.append(shape("text", { class: `token ${end}${slanted ? " slanted" : ""}`, x, y, ...turned }, label));
    }
  });
  for (const [level, top] of frame.tops) {
    svg.append(shape("text", { class: "level", x: MARGIN - 8, y: top + CHIP / 2 }, network.levels[level] ?? ""));
  }

  const places = new Map();
  for (const { level, position, lines } of plan.cells.values()) {
    lines.forEach((line, depth) => {
      let left = plan.columns.get(position).x - (plan.span(line) - GAP) / 2;
      for (const index of line) {
        const width = chipWidth(network.nodes[index]);
        places.set(index, { x: left + width / 2, y: frame.tops.get(level) + depth * (CHIP + GAP) + CHIP / 2, width });
        left += width + GAP;
      }
    });
  }
  const paths = new Map(), chips = new Map(), obstacles = shown.edges.length > 300 ? [] : [...places.values()];
  const faint = Math.min(1, Math.sqrt(150 / shown.edges.length)); // or a crowd of thin lines hides the thick ones
  for (const edge of [...shown.edges].sort((a, b) => a.strength - b.strength)) {
    const [from, to] = [edge.source, edge.target].map((i) => network.nodes[i].tooltip);
    const look = { "stroke-width": 0.8 + 3.2 * edge.strength, opacity: 0.25 * faint + 0.65 * edge.strength };
    const d = curve(places.get(edge.source), places.get(edge.target), network.padding, obstacles, frame.width);
    const title = shape("title", {}, `${from} to ${to}: ${edge.weight}`);
    paths.set(edge, svg.appendChild(shape("path", { class: `line${edge.style}`, d, ...look }, title)));
  }
  for (const [index, { x, y, width }] of places) {
    const node = network.nodes[index], own = shared && node.key && !shared.has(node.key);
    const chip = shape(
      "g",
      { class: `node ${own ? "own" : node.style}`, "data-node": index, tabindex: 0, role: "button" },
      shape("title", {}, node.tooltip),
      shape("rect", { x: x - width / 2, y: y - 9, width, height: CHIP, rx: 4 }),
      shape("text", { x, y }, shortened(node.label)),
    );
    chips.set(index, svg.appendChild(chip));
  }
  return { svg, paths, chips, places };
}

// Each on its edge, as near the middle as it fits. One that would cover something is left out.
function labelEdges({ svg, paths, places }) {
  const taken = [...places.values()];
  for (const [edge, path] of [...paths].reverse().filter(([edge]) => edge.label)) {
    const width = textWidth(edge.label), length = path.getTotalLength();
    const free = ({ x, y }) => taken.every((o) => Math.abs(x - o.x) > (width + o.width) / 2 || Math.abs(y - o.y) > 14);
    const point = [0.5, 0.4, 0.6, 0.3, 0.7, 0.2, 0.8].map((t) => path.getPointAtLength(t * length)).find(free);
    if (!point) continue;
    taken.push({ x: point.x, y: point.y, width });
    svg.append(shape("text", { class: "label", x: point.x, y: point.y }, edge.label));
  }
}

// The picture as it stands, with its styles written into it.
function standalone(svg, legend) {
  const copy = svg.cloneNode(true), copies = copy.querySelectorAll("*");
  const names = ["fill", "stroke", "stroke-width", "opacity", "font", "text-anchor", "dominant-baseline", "paint-order"];
  svg.querySelectorAll("*").forEach((element, index) => {
    const style = getComputedStyle(element);
    for (const name of names) copies[index].style.setProperty(name, style.getPropertyValue(name));
  });
  const top = svg.viewBox.baseVal.height, key = copy.appendChild(shape("g"));
  let right = 12;
  for (const entry of legend.children) {
    const colour = getComputedStyle(entry.firstChild).backgroundColor, font = "font: 11px ui-monospace, monospace";
    key.append(shape("rect", { x: right, y: top + 10, width: 20, height: 5, fill: colour }));
    key.append(shape("text", { x: right + 26, y: top + 16, style: font }, entry.textContent));
    right += 46 + textWidth(entry.textContent);
  }
  const width = Math.max(svg.viewBox.baseVal.width, right), height = top + 26;
  copy.removeAttribute("style");
  copy.setAttribute("viewBox", `0 0 ${width} ${height}`);
  copy.prepend(shape("rect", { width, height, fill: "#fff" }));
  return new XMLSerializer().serializeToString(fill(copy, { width, height }, []));
}
