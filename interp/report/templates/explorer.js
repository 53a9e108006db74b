// The controls and the panes. All state lives in one call of `explore`.

const PANEL = 362, WIDE = 900;

// A frame, such as JupyterLab's viewer, may block the download without a sign, so there the picture is also shown.
function save(svg, pane) {
  const text = standalone(svg, pane.closest(".explorer").querySelector(".legend"));
  const address = URL.createObjectURL(new Blob([text], { type: "image/svg+xml" }));
  html("a", { href: address, download: "circuit.svg" }).click();
  setTimeout(() => URL.revokeObjectURL(address), 60000);
  if (window.top === window) return;
  const image = html("img", { alt: "The circuit", width: 240, src: `data:image/svg+xml,${encodeURIComponent(text)}` });
  pane.querySelector(".saved")?.remove();
  pane.querySelector(".bar").after(html("p", { class: "saved" }, "If nothing was saved, right-click this image.\n", image));
}

// The details under the explorer follow its prompt. Those of prompts that it has no graph for stay listed.
function follow(root, networks, chosen) {
  for (let next = root.closest("figure").nextElementSibling; next && next.tagName !== "H2"; next = next.nextElementSibling) {
    for (const fold of [next, ...next.querySelectorAll("details")].filter((one) => one.dataset.prompt)) {
      const prompt = Number(fold.dataset.prompt);
      fold.open = prompt === chosen;
      fold.hidden = !fold.open && networks.some((network) => network.prompt === prompt);
    }
  }
}

function menu(names, chosen, label, onChange) {
  const select = html("select", { "aria-label": label }, ...names.map((name) => html("option", {}, name)));
  select.selectedIndex = chosen;
  select.dataset.lmSuppressShortcuts = "true";
  select.addEventListener("change", () => onChange(select.selectedIndex));
  return select;
}

// Firefox scrolls to a shape, but not to a group of them, even one that takes the focus.
const reveal = (chip) => chip?.querySelector("rect")?.scrollIntoView({ block: "nearest", inline: "nearest" });

class Pane {
  constructor(network, heading, onChoose) {
    Object.assign(this, { network, chosen: 0, count: html("span", { class: "count" }) });
    Object.assign(this, { canvas: html("div", { class: "canvas" }), panel: html("div", { class: "panel" }) });
    const button = html("button", { type: "button", class: "save" }, "Save SVG");
    button.addEventListener("click", () => save(this.drawn.svg, this.element));
    const body = html("div", { class: "body" }, this.canvas, this.panel);
    this.element = html("div", { class: "pane" }, heading, html("div", { class: "bar" }, this.count, button), body);
    const pick = (event) => {
      const index = event.target.closest("[data-node]")?.dataset.node, before = this.chosen;
      if (index !== undefined) onChoose(this, Number(index));
      else if (this.canvas.contains(event.target)) onChoose(this, 0);
      else return;
      const chip = this.drawn.chips.get(this.chosen || before); // the panel must not cover it, nor take the focus away
      chip?.focus({ preventScroll: true });
      if (this.chosen) reveal(chip);
    };
    body.dataset.lmSuppressShortcuts = "true";
    body.addEventListener("click", pick);
    this.canvas.addEventListener("keyup", (event) => event.key === "Tab" && reveal(event.target.closest(".node")));
    body.addEventListener("keydown", (event) => {
      if (event.key === "Escape") onChoose(this, 0);
      if (!["Enter", " "].includes(event.key) || !this.canvas.contains(event.target)) return;
      event.preventDefault();
      pick(event);
    });
  }

  show(shown, plan, frame, shared) {
    const { edges, nodes } = this.network;
    this.drawn = draw(this.network, shown, plan, frame, shared);
    this.canvas.replaceChildren(this.drawn.svg);
    labelEdges(this.drawn);
    const drawnNodes = `${shown.nodes.length - 1} of ${nodes.length - 1} nodes`;
    this.count.textContent = `${shown.edges.length} of ${edges.length} edges, ${drawnNodes}`;
    this.choose(this.chosen);
  }

  choose(index) {
    const { svg, paths, chips } = this.drawn, near = new Set([index]);
    for (const [edge, path] of paths) {
      const touches = edge.source === index || edge.target === index;
      path.classList.toggle("near", touches);
      if (touches) near.add(edge.source).add(edge.target);
    }
    for (const [node, chip] of chips) {
      chip.classList.toggle("near", near.has(node));
      chip.classList.toggle("chosen", node === index && index !== 0);
    }
    svg.classList.toggle("focused", index !== 0 && chips.has(index));
    this.panel.classList.toggle("idle", index === 0);
    this.panel.replaceChildren(...describe(this.network, index, paths));
    if (index !== this.chosen) this.panel.scrollTop = 0;
    this.chosen = index;
  }

  // The same part of the model, if it is here: a drawn node first, and then the one nearest in the prompt.
  counterpart({ key, position }) {
    const cost = (i) => (this.drawn.chips.has(i) ? 0 : 1e6) + Math.abs(this.network.nodes[i].position - position);
    const same = [...this.network.nodes.keys()].filter((index) => key && this.network.nodes[index].key === key);
    return same.sort((a, b) => cost(a) - cost(b))[0] ?? 0;
  }
}

function explore(root) {
  const { networks, beside } = JSON.parse(root.dataset.explorer), names = networks.map((network) => network.name);
  const open = beside === null ? [0] : [0, beside];
  let panes, steps, width, threshold;

  const slider = html("input", { type: "range", min: 0, step: 1 }), reading = html("output");
  const minor = html("input", { type: "checkbox" }), minorName = html("span");
  const area = html("div", { class: "panes" }), legend = html("div", { class: "legend" });
  slider.dataset.lmSuppressShortcuts = "true"; // or JupyterLab takes its arrow keys
  const controls = html("div", { class: "controls" }, html("label", {}, "weight at least", slider, reading));
  controls.append(html("label", {}, minor, minorName));
  if (networks.length > 1) {
    const compare = html("input", { type: "checkbox", class: "compare" });
    compare.checked = beside !== null;
    compare.addEventListener("change", () => {
      open.splice(1, 1, ...(compare.checked ? [(open[0] + 1) % networks.length] : []));
      build();
    });
    controls.append(html("label", {}, compare, "side by side"));
  }
  root.replaceChildren(controls, area, legend);

  function choose(pane, index) {
    for (const one of panes) one.choose(one === pane ? index : one.counterpart(pane.network.nodes[index]));
  }

  function build() {
    threshold = Math.max(...open.map((index) => networks[index].threshold));
    follow(root, networks, networks[open[0]].prompt);
    panes = open.map((index, side) => {
      const change = (chosen) => {
        open[side] = chosen;
        build();
        panes[side].element.querySelector("select").focus();
      };
      const heading = networks.length > 1 ? html("div", { class: "name" }, menu(names, index, "graph", change)) : "";
      return new Pane(networks[index], heading, choose);
    });
    area.replaceChildren(...panes.map((pane) => pane.element));
    // Every step of the slider changes the picture.
    const reaches = panes.flatMap((pane) => pane.network.edges.map((edge) => edge.reach));
    steps = [...new Set([0, threshold, ...reaches])].sort((a, b) => a - b);
    slider.max = steps.length - 1;
    slider.value = steps.indexOf(threshold);
    const folded = panes.flatMap((pane) => pane.network.nodes).filter((node) => node.minor).length;
    minorName.textContent = `bias nodes (${folded})`;
    minor.parentElement.style.display = folded ? "" : "none";
    const keys = panes[0].network.legend.map((name, style) => [`line${style}`, name]);
    if (panes.length > 1) keys.push(["own", "a head or MLP that the other circuit lacks"]);
    legend.replaceChildren(...keys.map(([style, name]) => html("span", {}, html("i", { class: style }), name)));
    redraw();
  }

  function redraw() {
    width = root.clientWidth;
    const room = ((width || 1000) - 20 * (panes.length - 1)) / panes.length, wide = room >= WIDE;
    const shown = panes.map((pane) => visible(pane.network, threshold, minor.checked));
    const plans = panes.map((pane, side) => fitted(pane.network, shown[side].nodes, room - (wide ? PANEL : 0)));
    const frame = frameOf(plans);
    reading.textContent = threshold.toFixed(3);
    panes.forEach((pane, side) => {
      const other = panes[1 - side];
      pane.element.className = `pane ${wide ? "wide" : "narrow"}`;
      pane.show(shown[side], plans[side], frame, other ? new Set(other.network.nodes.map((node) => node.key)) : null);
    });
  }

  slider.addEventListener("input", () => {
    threshold = steps[Number(slider.value)];
    redraw();
  });
  minor.addEventListener("change", redraw);
  build();
  // Also when a folded section opens, or a notebook scrolls the cell into view. A scroll bar is not worth a redraw.
  new ResizeObserver(() => Math.abs(root.clientWidth - width) > 24 && requestAnimationFrame(redraw)).observe(root);
}

// A notebook may run this from elsewhere than the cell, or twice.
for (const root of (document.currentScript?.closest(".interp") ?? document).querySelectorAll("[data-explorer]")) {
  if (!root.querySelector(".controls")) explore(root);
}
