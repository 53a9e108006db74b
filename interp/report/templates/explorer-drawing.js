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
  const tops = new Map();
  let bottom = 8;
  for (const level of levels) {
    tops.set(level, bottom);
    bottom += Math.max(...plans.map((plan) => plan.depths.get(level) ?? 0)) * (CHIP + GAP) + (level ? plans[0].gap : ROW_GAP);
  }
  const slanted = plans.flatMap((plan) => [...plan.columns.values()]).filter((column) => column.slanted);
  const foot = Math.max(20, ...slanted.map((column) => textWidth(column.label) * 0.9 + 14));
  return { tops, bottom, height: bottom + foot, width: Math.max(...plans.map((plan) => plan.width)) };
}

function curve(from, to, padded) {
  const across = to.x - from.x, up = from.y - to.y;
  if (padded && across > 60 && up > 70) { // it arrives from the side, clear of the nodes stacked under its end
    return `M${from.x} ${from.y - 9} C${from.x + across / 4} ${to.y + up / 2} ${from.x + across / 2} ${to.y + 9} ${to.x} ${to.y + 9}`;
  }
  // An edge that would run behind the nodes stacked between its ends bows out, or they would read as a chain.
  const bow = Math.abs(across) < 30 && up > 70 ? Math.min(46 + up / 12, 90) : 0;
  const middle = (from.y + to.y) / 2, [first, second] = bow ? [from.y - 20, to.y + 20] : [middle, middle];
  return `M${from.x} ${from.y - 9} C${from.x - bow} ${first} ${to.x - bow} ${second} ${to.x} ${to.y + 9}`;
}

// `shared` holds the keys that the other pane has too, or is null when there is none.
function draw(network, shown, plan, frame, shared) {
  const columns = [...plan.columns.values()], { height } = frame;
  const svg = shape("svg", { class: "drawing", viewBox: `0 0 ${frame.width} ${height}` });
  Object.assign(svg.style, { width: "100%", maxWidth: `${frame.width}px`, minWidth: `${frame.width * 0.78}px` });
  columns.forEach(({ label, x, width, slanted }, index) => {
    const y = frame.bottom + (slanted ? 0 : 6), turned = slanted ? { transform: `rotate(-62 ${x} ${y})` } : {};
    if (index % 2) svg.prepend(shape("rect", { class: "stripe", x: x - width / 2, y: 0, width, height }));
    svg.append(shape("text", { class: slanted ? "token slanted" : "token", x, y, ...turned }, label));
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
  const paths = new Map(), chips = new Map();
  const faint = Math.min(1, Math.sqrt(150 / shown.edges.length)); // or a crowd of thin lines hides the thick ones
  for (const edge of [...shown.edges].sort((a, b) => a.strength - b.strength)) {
    const [from, to] = [edge.source, edge.target].map((i) => network.nodes[i].tooltip);
    const look = { "stroke-width": 0.8 + 3.2 * edge.strength, opacity: 0.25 * faint + 0.65 * edge.strength };
    const d = curve(places.get(edge.source), places.get(edge.target), network.padding);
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
function standalone(svg) {
  const copy = svg.cloneNode(true), copies = copy.querySelectorAll("*");
  const names = ["fill", "stroke", "stroke-width", "opacity", "font", "text-anchor", "dominant-baseline", "paint-order"];
  svg.querySelectorAll("*").forEach((element, index) => {
    const style = getComputedStyle(element);
    for (const name of names) copies[index].style.setProperty(name, style.getPropertyValue(name));
  });
  const { width, height } = svg.viewBox.baseVal;
  copy.removeAttribute("style");
  copy.prepend(shape("rect", { width, height, fill: "#fff" }));
  return new XMLSerializer().serializeToString(fill(copy, { width, height }, []));
}
