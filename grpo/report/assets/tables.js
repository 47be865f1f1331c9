// Gives each cell the name of its column, which the style sheet shows where a narrow screen stacks a row's cells.
"use strict";
for (const table of document.querySelectorAll("table")) {
  const names = [...table.tHead.rows[0].cells].map((cell) => cell.textContent);
  if (names.length > 2) {
    table.querySelectorAll("td").forEach((cell) => (cell.dataset.column = names[cell.cellIndex]));
  }
}
