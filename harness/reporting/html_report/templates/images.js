// Canvas rendering of a trial's image or affinity map, overlaid with its dots and object outlines.
// DOT_STYLES has the order of `trial.dots` and `trial.outlines`: center dot, then peripheral dot.
const DOT_STYLES = [
  { fillColor: "#fff", strokeColor: "#000", outlineDashPattern: [] },
  { fillColor: "#000", strokeColor: "#fff", outlineDashPattern: [9, 7] }
];
const COLORBAR_GRADIENT = `linear-gradient(to right, ${
  reportData.colours.filter((_, index) => index % 15 === 0).map((rgb) => `rgb(${rgb})`)
})`;

// Return a canvas with one pixel per value of `affinityMap.levels`, which are base64-encoded colormap indices.
function renderHeatmap(affinityMap) {
  const [width, height] = affinityMap.size;
  const imageData = new ImageData(width, height);
  [...atob(affinityMap.levels)].forEach((level, pixelIndex) =>
    imageData.data.set([...reportData.colours[level.charCodeAt(0)], 255], 4 * pixelIndex));
  const canvas = createElement("canvas", { width, height });
  canvas.getContext("2d").putImageData(imageData, 0, 0);
  return canvas;
}

async function drawBackground(context, image, affinityMap) {
  if (affinityMap) {
    context.imageSmoothingEnabled = false;
    context.drawImage(renderHeatmap(affinityMap), ...affinityMap.extent);
  } else {
    const imageElement = createElement("img", { src: `data:image/jpeg;base64,${image.jpeg}` });
    await imageElement.decode();
    context.drawImage(imageElement, 0, 0, ...image.size);
  }
}

// The background is `affinityMap` if provided, otherwise the image. Coordinates are in the original image's pixels.
// Drawing is asynchronous: the canvas gets the attribute `data-drawn` on completion.
function renderTrialCanvas(split, trial, affinityMap, description, canvasWidth) {
  const image = split.photos[trial.photo];
  const canvasScale = canvasWidth / image.size[0];
  const overlayScale = Math.max(...image.size) / 640; // overlay lengths are specified for a longer side of 640 pixels
  const canvas = createElement("canvas",
    { width: canvasWidth, height: Math.round(image.size[1] * canvasScale), role: "img", ariaLabel: description });
  const context = canvas.getContext("2d");
  context.scale(canvasScale, canvasScale);
  context.lineJoin = "round";
  const strokePath = (path, color, lineWidth, dashPattern = []) => {
    context.strokeStyle = color;
    context.lineWidth = lineWidth * overlayScale;
    context.setLineDash(dashPattern.map((length) => length * overlayScale));
    context.stroke(path);
  };
  drawBackground(context, image, affinityMap).then(() => {
    for (const dotIndex of [1, 0]) {
      const outlinePath = new Path2D(split.outlines[trial.outlines[dotIndex]]);
      strokePath(outlinePath, "#000a", 5);
      strokePath(outlinePath, "#fff", 2.5, DOT_STYLES[dotIndex].outlineDashPattern);
    }
    trial.dots.forEach(([x, y], dotIndex) => {
      const dotPath = new Path2D();
      dotPath.arc(x + 0.5, y + 0.5, 11 * overlayScale, 0, 2 * Math.PI);
      context.fillStyle = DOT_STYLES[dotIndex].fillColor;
      context.fill(dotPath);
      strokePath(dotPath, DOT_STYLES[dotIndex].strokeColor, 4);
    });
    canvas.dataset.drawn = "yes";
  });
  return canvas;
}

function renderColorbar(affinityMap, anchor) {
  const colorbar = createElement("i", {});
  colorbar.style.background = COLORBAR_GRADIENT;
  return createElement("div", { className: "note" },
    createElement("div", { className: "scale" }, affinityMap.range[0], colorbar, affinityMap.range[1]),
    `affinity to the ${anchor} dot`);
}
