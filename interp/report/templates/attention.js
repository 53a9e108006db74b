// Attention patterns: a thumbnail for each head, the chosen head large, and the prompt shaded for one query.
function showAttention(root) {
  const { tokens, heads, first, weights } = JSON.parse(root.dataset.attention);
  const bytes = atob(weights), size = tokens.length;
  const weight = (head, query, key) => bytes.charCodeAt((head * size + query) * size + key) / 255;
  const shade = (value) => [33, 102, 172].map((channel) => Math.round(255 + (channel - 255) * value));
  let head = first, query = size - 1;

  function add(parent, tag, className = "", text = "") {
    return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
  }

  function paint(canvas, index) {
    canvas.width = canvas.height = size;
    const image = new ImageData(size, size);
    for (let cell = 0; cell < size * size; cell++) {
      image.data.set([...shade(weight(index, Math.floor(cell / size), cell % size)), 255], 4 * cell);
    }
    canvas.getContext("2d").putImageData(image, 0, 0);
  }

  root.replaceChildren();
  const large = add(root, "div", "large"), small = add(root, "div", "small");
  const said = add(large, "p", "said"), text = add(large, "div", "text"), square = add(large, "div", "square");
  const canvas = add(square, "canvas"), marker = add(square, "div", "marker");
  add(large, "p", "hint", "Rows are queries and columns are keys. Point at a token or a row, and click a head.");
  const words = tokens.map((token, position) => {
    const word = add(text, "button", "", token);
    for (const event of ["pointerenter", "focus", "click"]) word.addEventListener(event, () => show(head, position));
    return word;
  });
  canvas.addEventListener("pointermove", (event) => {
    show(head, Math.max(0, Math.min(size - 1, Math.floor((size * event.offsetY) / canvas.clientHeight))));
  });
  const layers = new Map();
  const buttons = heads.map((name, index) => {
    const layer = name.split(".")[0];
    if (!layers.has(layer)) layers.set(layer, add(small, "div", "layer"));
    const button = add(layers.get(layer), "button");
    paint(add(button, "canvas"), index);
    add(button, "span", "", name);
    button.addEventListener("click", () => show(index, query));
    return button;
  });

  function show(index, position) {
    if (index !== head) paint(canvas, index);
    [head, query] = [index, position];
    const row = tokens.map((_, key) => weight(head, query, key)), top = row.indexOf(Math.max(...row));
    const named = (at) => `${tokens[at].trim()}[${at}]`;
    said.textContent = `Head ${heads[head]}: ${named(query)} attends most to ${named(top)}, with ${row[top].toFixed(2)}.`;
    words.forEach((word, key) => {
      word.style.background = `rgb(${shade(row[key])})`;
      word.style.color = row[key] > 0.6 ? "#fff" : "#1c1c1c";
      word.title = row[key].toFixed(2);
      word.setAttribute("aria-pressed", key === query);
    });
    buttons.forEach((button, own) => button.setAttribute("aria-pressed", own === head));
    Object.assign(marker.style, { top: `${(100 * query) / size}%`, height: `${100 / size}%` });
  }

  paint(canvas, head);
  show(head, query);
}

for (const root of (document.currentScript?.closest(".interp") ?? document).querySelectorAll("[data-attention]")) {
  if (!root.querySelector(".large")) showAttention(root);
}
