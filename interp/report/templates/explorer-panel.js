// What is known of one node: its attention row, and each edge into it and out of it.

function attentionRow(network, node) {
  const cells = node.row.map((weight, position) => {
    const cell = html("span", {}, network.tokens[position].trim() || '" "', html("small", {}, weight.toFixed(2)));
    cell.classList.toggle("marked", position === node.mark);
    cell.style.background = `color-mix(in srgb, #2166ac ${4 + 96 * weight}%, #fff)`;
    cell.style.color = weight > 0.85 ? "#fff" : "#000";
    return cell;
  });
  return html("div", { class: "attention" }, ...cells);
}

const fact = ([name, text]) => html("div", { class: "fact" }, name ? html("b", {}, name) : "", text);

function entry(network, edge, end, drawn, full) {
  const facts = full ? [...(edge.summary ? [["", edge.summary]] : []), ...edge.details] : [];
  return html(
    "div",
    { class: drawn.has(edge) ? "entry" : "entry undrawn" },
    html("span", { class: "weight" }, edge.weight),
    html("button", { type: "button", "data-node": edge[end] }, network.nodes[edge[end]].tooltip),
    ...facts.map(fact),
  );
}

function describe(network, index, drawn) {
  const node = network.nodes[index], bySize = (a, b) => b.size - a.size;
  const parts = [html("h4", {}, node.tooltip)];
  if (index === 0) parts.push(html("p", {}, network.hint));
  else parts.unshift(html("button", { type: "button", class: "close", "data-node": 0 }, "Close"));
  if (node.remark) parts.push(html("p", {}, node.remark));
  if (node.row.length) parts.push(attentionRow(network, node));
  parts.push(...node.details.map(fact));
  const incoming = network.edges.filter((edge) => edge.target === index).sort(bySize);
  network.legend.forEach((name, style) => {
    const edges = incoming.filter((edge) => edge.style === style), note = node.notes[style];
    if (edges.length || note) parts.push(html("h5", {}, html("i", { class: `line${style}` }), name));
    if (note) parts.push(html("p", {}, note));
    parts.push(...edges.map((edge) => entry(network, edge, "source", drawn, true)));
  });
  const outgoing = network.edges.filter((edge) => edge.source === index).sort(bySize);
  if (outgoing.length) parts.push(html("h5", {}, "read by"));
  return [...parts, ...outgoing.map((edge) => entry(network, edge, "target", drawn, false))];
}
