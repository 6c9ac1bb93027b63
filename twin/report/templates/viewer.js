"use strict";
const data = JSON.parse(document.getElementById("viewer-data").textContent);
const [width, height] = data.size;
const [slice, sequence, overlay] = ["slice", "sequence", "overlay"].map((id) => document.getElementById(id));
const panes = [...document.querySelectorAll(".pane")];
const spriteCache = new Map();

const MISSING_OVERLAY_MESSAGES = {
  change: "No earlier visit can be compared with this one.",
  forecast: "No forecast was made from this visit.",
  gate: "There is no gate: it needs PGSMT as the observer, and MRI at this visit and an earlier one.",
};

// Sprites are decoded on first use, so a long timeline opens at once.
function getSprite(url) {
  if (!spriteCache.has(url)) {
    const image = new Image();
    image.onload = drawAll;
    image.src = url;
    spriteCache.set(url, image);
  }
  return spriteCache.get(url);
}

function drawPane(pane) {
  const canvas = pane.querySelector("canvas");
  const visitSelect = pane.querySelector(".visit");
  const visit = data.visits[visitSelect.value];
  const overlayData = visit.overlays[overlay.value];
  const context = canvas.getContext("2d");
  let isLoaded = true;

  function drawSprite(url, opacity, smooth) {
    const sprite = getSprite(url);
    isLoaded &&= sprite.complete;
    Object.assign(context, { globalAlpha: opacity, imageSmoothingEnabled: smooth });
    context.drawImage(sprite, 0, slice.value * height, width, height, 0, 0, width, height);
  }

  context.setTransform(canvas.width / width, 0, 0, canvas.height / height, 0, 0);
  context.clearRect(0, 0, width, height);
  const scanUrl = visit.sequences[sequence.value];
  if (scanUrl) drawSprite(scanUrl, 1, true);
  if (overlayData) drawSprite(overlayData.sprite, scanUrl ? 0.5 : 1, false);
  if (overlay.value === "labels") drawDiameters(context, visit);

  const missingLabel = Object.keys(visit.sequences).length ? `No ${sequence.value}` : "No MRI";
  const status = `${scanUrl ? sequence.value : missingLabel}, slice ${data.slices[slice.value]}`;
  pane.querySelector(".status").textContent = status;
  pane.querySelector("figcaption").replaceChildren(...buildCaption(overlayData));
  canvas.setAttribute("aria-label", `${visitSelect.selectedOptions[0].text}: ${status}`);
  canvas.setAttribute("aria-busy", !isLoaded);
}

function drawDiameters(context, visit) {
  context.beginPath();
  for (const lesion of visit.diameters.filter((entry) => entry.slice === data.slices[slice.value])) {
    for (const [start, end] of lesion.lines) {
      context.moveTo(...start);
      context.lineTo(...end);
    }
  }
  // A black outline keeps the white line visible on enhancing tumour.
  for (const [strokeStyle, lineWidth] of [["black", 1.3], ["white", 0.6]]) {
    Object.assign(context, { globalAlpha: 1, strokeStyle, lineWidth }).stroke();
  }
}

function buildCaption(overlayData) {
  if (!overlayData) return [MISSING_OVERLAY_MESSAGES[overlay.value] ?? ""];
  const legendKeys = overlayData.legend.map(([colour, label]) => {
    const key = Object.assign(document.createElement("span"), { className: "key" });
    key.append(document.createElement("i"), label);
    key.firstChild.style.background = colour;
    return key;
  });
  return [`${overlayData.caption}: `, ...legendKeys];
}

function drawAll() {
  slice.ariaValueText = data.slices[slice.value];
  panes.forEach(drawPane);
}

function stepSelection(select, offset, wrap) {
  const next = select.selectedIndex + offset;
  if (wrap || select.options[next]) select.selectedIndex = next % select.length;
}

for (const pane of panes) {
  const canvas = pane.querySelector("canvas");
  const keyActions = {
    arrowup: () => slice.stepUp(),
    arrowdown: () => slice.stepDown(),
    arrowleft: () => stepSelection(pane.querySelector(".visit"), -1),
    arrowright: () => stepSelection(pane.querySelector(".visit"), 1),
    s: () => stepSelection(sequence, 1, true),
    o: () => stepSelection(overlay, 1, true),
  };
  const runAction = (event, action) => {
    event.preventDefault();
    action();
    drawAll();
  };
  canvas.addEventListener("keydown", (event) => {
    const action = keyActions[event.key.toLowerCase()];
    if (action && !(event.ctrlKey || event.metaKey || event.altKey)) runAction(event, action);
  });
  // Only a focused canvas handles the wheel; otherwise the page could not scroll past it.
  canvas.addEventListener("wheel", (event) => {
    const wheelDelta = document.activeElement === canvas && event.deltaY;
    if (wheelDelta) runAction(event, wheelDelta < 0 ? keyActions.arrowup : keyActions.arrowdown);
  });
}

for (const button of document.querySelectorAll("button[data-slice]")) {
  button.addEventListener("click", () => {
    const distances = data.slices.map((index) => Math.abs(index - button.dataset.slice));
    const pane = panes.at(-1);
    slice.value = distances.indexOf(Math.min(...distances));
    overlay.value = "labels";
    pane.querySelector(".visit").value = button.dataset.visit;
    pane.querySelector("canvas").focus();
    drawAll();
  });
}

document.getElementById("viewer").addEventListener("input", drawAll);
drawAll();
