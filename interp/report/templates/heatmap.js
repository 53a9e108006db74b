// A heat map's cell gives its value and interval to a mouse, a finger and the arrow keys.
function readCells(table) {
  const readout = table.closest("figure").querySelector(".readout"), [header] = table.rows;
  const [down, across] = header.cells[0].textContent.split("\\").map((name) => name.trim());
  let current = table.querySelector("td");
  if (!current) return;
  current.tabIndex = 0;
  table.dataset.lmSuppressShortcuts = "true"; // or JupyterLab takes the arrow keys
  readout.textContent = "Point at a cell, or use the arrow keys, for its value.";

  function read(cell) {
    const row = cell.parentElement.cells[0].textContent, column = header.cells[cell.cellIndex].textContent;
    const place = across === undefined ? `${row}, ${column}` : `${down} ${row}, ${across} ${column}`;
    readout.textContent = `${place}: ${table.dataset.labelled ? `${cell.textContent}, ` : ""}${cell.title}`;
  }
  function go(cell) {
    if (cell?.tagName !== "TD") return;
    current.removeAttribute("tabindex");
    (current = cell).tabIndex = 0;
    cell.focus();
  }
  for (const kind of ["pointerover", "focusin"]) {
    table.addEventListener(kind, ({ target }) => target.tagName === "TD" && read(target));
  }
  table.addEventListener("click", ({ target }) => go(target));
  table.addEventListener("keydown", (event) => {
    const step = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
    if (!step) return;
    event.preventDefault();
    go(table.rows[current.parentElement.rowIndex + step[0]]?.cells[current.cellIndex + step[1]]);
  });
}

for (const table of (document.currentScript?.closest(".interp") ?? document).querySelectorAll("table.heat")) {
  if (!table.querySelector("[tabindex]")) readCells(table);
}
