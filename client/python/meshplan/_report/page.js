// Draws each part of the page when it is first shown, since Plotly cannot measure a hidden one.
"use strict";

const drawn = new Set();
const dataOf = (element) => JSON.parse(element.querySelector("script").textContent);

function draw(article) {
  if (drawn.has(article)) {
    article.querySelectorAll(".chart").forEach((chart) => Plotly.Plots.resize(chart));
    return;
  }
  drawn.add(article);
  for (const chart of article.querySelectorAll(".chart")) {
    const config = { displayModeBar: false, responsive: true };
    const { data, layout } = dataOf(chart);
    if (navigator.maxTouchPoints > 0) layout.dragmode = false; // A swipe must scroll the page.
    Plotly.newPlot(chart, { data, layout, config });
  }
  for (const section of article.querySelectorAll(".tree")) new Tree(section, dataOf(section));
}

const tabs = document.querySelectorAll("[role=tab]");
const panelOf = (tab) => document.getElementById(tab.getAttribute("aria-controls"));
for (const tab of tabs) {
  tab.addEventListener("click", () => {
    for (const other of tabs) {
      other.setAttribute("aria-selected", other === tab);
      panelOf(other).hidden = other !== tab;
    }
    draw(panelOf(tab));
  });
}
draw(document.querySelector("article"));
