// Trial cards. A card has one panel with the image and the participants' reaction time, and one panel per model.
const formatSignedNumber = (value) => `${value < 0 ? "−" : "+"}${Math.abs(value).toFixed(2)}`;
const formatReactionTime = (times, trialIndex) =>
  `${times.text[trialIndex]} ${times.unit} (${formatSignedNumber(times.z[trialIndex])}\u00a0SD)`;
const renderDetail = (text, isSortKey) => createElement("p", {}, isSortKey ? createElement("mark", {}, text) : text);

// Supplied predictions have no readout, so `readout` is ignored for them.
const getPredictedTimes = (model, readout) =>
  (model?.supplied ? Object.values(model.times)[0] : model?.times[readout]);

// Return the absolute difference between the predicted and the participants' RT z-scores, or null if one is missing.
function computeZScoreDifference({ split, readout }, model, trialIndex) {
  const predictedTimes = getPredictedTimes(model, readout);
  const participantZScore = split.people?.z[trialIndex] ?? null;
  return predictedTimes && participantZScore !== null
    ? Math.abs(predictedTimes.z[trialIndex] - participantZScore)
    : null;
}

// Return the absolute difference between the predicted P(same) and the trial's label.
const computeProbabilityError = ({ split }, model, trialIndex) =>
  Math.abs(model.same[trialIndex] - split.trials[trialIndex].same);

function renderParticipantDetails({ split: { people: participantTimes }, sortOrder }, trialIndex) {
  if (!participantTimes) return [];
  if (participantTimes.z[trialIndex] === null) return [renderDetail("People: no reaction time")];
  const responseCount = participantTimes.count[trialIndex];
  return [
    renderDetail(`People: ${formatReactionTime(participantTimes, trialIndex)}`,
      sortOrder === "slowest" || sortOrder === "fastest"),
    renderDetail(responseCount === 1 ? "1 person's answer" : `mean of ${responseCount} people's answers`),
  ];
}

function renderModelDetails(view, model, trialIndex) {
  const sortOrder = model === view.model && view.sortOrder; // the list is sorted by the values of `view.model` only
  const predictedTimes = getPredictedTimes(model, view.readout);
  const zScoreDifference = computeZScoreDifference(view, model, trialIndex);
  const probabilityError = sortOrder === "wrong" && computeProbabilityError(view, model, trialIndex).toFixed(2);
  return [
    predictedTimes && renderDetail(`Predicted: ${formatReactionTime(predictedTimes, trialIndex)}`),
    zScoreDifference !== null && renderDetail(`Gap to people: ${zScoreDifference.toFixed(2)} SD`, sortOrder === "gap"),
    model.same && renderDetail(
      `P(same): ${model.same[trialIndex].toFixed(2)}${model.supplied ? "" : ` (readout of “${model.sameFrom}”)`}`),
    probabilityError && renderDetail(`Off the true answer by ${probabilityError}`, true),
  ];
}

function renderModelLabel(model) {
  const swatch = createElement("i", { className: "swatch" });
  swatch.style.background = model.colour;
  return [swatch, model.name];
}

// If `model` is null or undefined, the panel shows the image and the participants' reaction time.
function renderPanel(view, trialIndex, model, isEnlarged = false) {
  const { split } = view;
  const trial = split.trials[trialIndex];
  const affinityMap = model?.maps?.[model.mapOfTrial[trialIndex]];
  let content = createElement("p", { className: "no-map note" },
    model?.supplied ? "Supplied predictions have no map." : "No map: this row has no AUC.");
  if (affinityMap || !model) {
    const description = `${model ? `Affinity map of ${model.name}` : "The picture"} for trial ${trial.id}`;
    content = renderTrialCanvas(split, trial, affinityMap, description, isEnlarged ? 1280 : 640);
    const onclick = () => openDialog({ set: split.key, zoom: trial.id, of: model?.name, at: "browser" });
    if (!isEnlarged) {
      content = createElement("button", { type: "button", className: "picture", onclick, modelName: model?.name }, content);
    }
  }
  return createElement("figure", { className: "panel" },
    createElement("figcaption", {}, ...(model ? renderModelLabel(model) : ["The picture"])),
    content,
    createElement("div", {},
      affinityMap && renderColorbar(affinityMap, model.anchor),
      ...(model ? renderModelDetails(view, model, trialIndex) : renderParticipantDetails(view, trialIndex))));
}

function renderImageCredit(split, trial) {
  const image = split.photos[trial.photo];
  return createElement("p", { className: "note" }, `Image ${image.id}. ${image.credit}`);
}

const renderTrialTitle = (trial) => createElement("strong", {}, `Trial ${trial.id}, ${trial.condition}`);

// renderPage() sets the link's `href` by applying `urlUpdates` to the URL state.
const createViewLink = (urlUpdates, content) => createElement("a", { className: "view", urlUpdates }, content);

// The title links to this trial with the displayed models.
function renderCard(view, trialIndex, models, links) {
  const trial = view.split.trials[trialIndex];
  const titleLink = createViewLink(getPairUpdates(view, trial.id), renderTrialTitle(trial));
  return createElement("li", { trialId: trial.id },
    createElement("p", {},
      view.showsAllModels ? renderTrialTitle(trial) : titleLink, ...links.flatMap((link) => [" · ", link])),
    createElement("div", { className: "panels" },
      ...[null, ...models].map((model) => renderPanel(view, trialIndex, model))),
    renderImageCredit(view.split, trial));
}

// Render the first "different" trial that has a second outline and, if the split has responses, a reaction time.
// If no trial matches, render the trial at index 0.
function renderExampleTrial(split) {
  const isSuitableExample = (trial, index) =>
    !trial.same && trial.outlines[1] !== null && split.people?.z[index] !== null;
  const trialIndex = Math.max(0, split.trials.findIndex(isSuitableExample));
  const trial = split.trials[trialIndex];
  const labelText = `Trial ${trial.id}: the white centre dot and the black second dot are on ${
    trial.same ? "the same object" : "different objects"
  }.`;
  const reactionTimeText = split.people?.text[trialIndex]
    ? ` People took ${split.people.text[trialIndex]} ms on average.`
    : " It has no human data.";
  const outlineText = trial.outlines.some((outlineIndex) => outlineIndex !== null)
    ? " The outlines are for you: they are no part of the trial."
    : "";
  return createElement("figure", {},
    renderTrialCanvas(split, trial, null, labelText, 960),
    createElement("figcaption", {},
      createElement("p", {}, labelText + reactionTimeText + outlineText), renderImageCredit(split, trial)));
}
