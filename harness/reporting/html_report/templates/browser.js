// The trial browser. It shows a paginated list of trials, or a single trial with one model, two or all.
const PAGE_SIZE = 12;
// Indexed by the URL fragment's `order` value. Trials are sorted by ascending sort key, then by ID.
const SORT_ORDERS = {
  gap: {
    title: "largest gap to people's time",
    requirement: "people's times, and predicted times of this kind from the model",
    isAvailable: (view) => view.split.people && getPredictedTimes(view.model, view.readout),
    getSortKey: (view, trialIndex) => -(computeZScoreDifference(view, view.model, trialIndex) ?? -1),
  },
  wrong: {
    title: "most wrong on same or different",
    requirement: "a model that answers same or different",
    isAvailable: (view) => view.model?.same,
    getSortKey: (view, trialIndex) => -computeProbabilityError(view, view.model, trialIndex)
  },
  slowest: {
    title: "slowest for people",
    isAvailable: ({ split }) => split.people,
    getSortKey: ({ split }, trialIndex) => (split.people.z[trialIndex] === null ? 1 : -split.people.rank[trialIndex])
  },
  fastest: {
    title: "fastest for people",
    isAvailable: ({ split }) => split.people,
    getSortKey: ({ split }, trialIndex) => split.people.rank[trialIndex]
  },
  id: { title: "trial number", isAvailable: () => true, getSortKey: () => 0 },
};
const MODEL_SORT_ORDERS = ["gap", "wrong"]; // the orders that depend on the selected model
const compareTrialIds = new Intl.Collator("en", { numeric: true }).compare;
const findTrialIndex = (split, trialId) => split.trials.findIndex((trial) => trial.id === trialId);
const resolveChoice = (choices, requested) => (choices.includes(requested) ? requested : choices[0]);

// Return the URL state of one trial with the view's models. They are named, because defaults depend on the report.
const getPairUpdates = ({ split, model, comparisonModel }, trialId) =>
  ({ set: split.key, trial: trialId, model: model?.name, beside: comparisonModel?.name, all: "" });

// Return the browser's view model for `urlState`. A value that is unset or not in the report gets its default.
// `pageOffset` is an index into `trialIndices`. `singleTrialIndex` is -1 in the list view.
function buildBrowserView(urlState) {
  const split = reportData.sets.find((candidate) => candidate.key === urlState.set) ?? reportData.sets[0];
  const findModel = (name) => split.models.find((model) => model.name === name);
  const view = {
    split, model: findModel(urlState.model) ?? split.models[0], comparisonModel: findModel(urlState.beside)
  };
  view.readout = resolveChoice(split.readouts.map(([name]) => name), urlState.readout);
  view.conditions = [...new Set(split.trials.map((trial) => trial.condition))].sort();
  view.condition = resolveChoice(["", ...view.conditions], urlState.condition);
  view.group = split.groups.find(({ key }) => key === urlState.group);
  view.sortOrders = Object.keys(SORT_ORDERS).filter((name) => SORT_ORDERS[name].isAvailable(view));
  view.sortOrder = resolveChoice(view.sortOrders, urlState.order);
  view.unavailableOrder = urlState.order !== view.sortOrder && Object.hasOwn(SORT_ORDERS, urlState.order ?? "")
    ? urlState.order : null;
  const getSortKey = (trialIndex) => SORT_ORDERS[view.sortOrder].getSortKey(view, trialIndex);
  view.trialIndices = [...view.group?.trials ?? split.trials.keys()]
    .filter((trialIndex) => !view.condition || split.trials[trialIndex].condition === view.condition)
    .sort((a, b) => getSortKey(a) - getSortKey(b) || compareTrialIds(split.trials[a].id, split.trials[b].id));
  view.pageOffset = Math.max(0, view.trialIndices.indexOf(findTrialIndex(split, urlState.from)));
  view.singleTrialIndex = findTrialIndex(split, urlState.trial);
  view.showsAllModels = view.singleTrialIndex >= 0 && Boolean(urlState.all || !(urlState.model || urlState.beside));
  view.missingItems = [
    urlState.group && !view.group && `group ${urlState.group}`,
    urlState.set && urlState.set !== split.key && "that set of trials",
    ...[urlState.model, urlState.beside].map((name) => name && !findModel(name) && `model ${name}`),
    urlState.trial && view.singleTrialIndex < 0 && `trial ${urlState.trial}`,
  ].filter(Boolean);
  return view;
}

function updateControls(view) {
  const { split } = view;
  const isListView = view.singleTrialIndex < 0;
  const modelOptions = split.models.map(({ name }) => [name, name]);
  const updateSelect = (id, options, selectedValue, isVisible) => {
    getElement(id).replaceChildren(...options.map(([value, title]) => new Option(title, value)));
    getElement(id).value = selectedValue ?? "";
    getElement(id).parentElement.hidden = !isVisible;
  };
  updateSelect("set", reportData.sets.map(({ key, name }) => [key, name]), split.key, reportData.sets.length > 1);
  updateSelect("model", modelOptions, view.model?.name, !view.showsAllModels && modelOptions.length);
  updateSelect("beside", [["", "no other model"], ...modelOptions], view.comparisonModel?.name,
    !view.showsAllModels && modelOptions.length > 1);
  updateSelect("readout", split.readouts, view.readout, split.readouts.length > 1);
  updateSelect("condition", [["", "all"], ...view.conditions.map((name) => [name, name])], view.condition, isListView);
  updateSelect("group", [["", "all"], ...split.groups.map(({ key, title }) => [key, title])], view.group?.key,
    isListView && split.groups.length);
  updateSelect("order", view.sortOrders.map((name) => [name, SORT_ORDERS[name].title]), view.sortOrder, isListView);
}

// Render the notes on requested items that are missing, on the deviations of `models`, and on omitted configurations.
function renderNotes(view, models) {
  const deviations = [...new Set(models.flatMap((model) => model.departures))];
  const sharedDeviations = deviations.filter((deviation) =>
    models.every((model) => model.departures.includes(deviation)));
  const modelSpecificDeviations = deviations.filter((deviation) => !sharedDeviations.includes(deviation));
  const deviationText = [
    sharedDeviations.join(", "),
    modelSpecificDeviations.length && `for some models ${modelSpecificDeviations.join(", ")}`
  ].filter(Boolean).join("; ");
  const unavailableOrder = view.singleTrialIndex < 0 && SORT_ORDERS[view.unavailableOrder];
  return [
    createElement("p", {}, unavailableOrder && createElement("strong", {},
      `Sorted by “${SORT_ORDERS[view.sortOrder].title}”, because “${unavailableOrder.title}” needs ${
        unavailableOrder.requirement ?? "people's times"}.`)),
    createElement("p", { className: "note" }, view.singleTrialIndex < 0 && view.group && `Only ${view.group.title}.`),
    ...view.missingItems.map((missingItem) =>
      createElement("p", {}, createElement("strong", {}, `Not in this report: ${missingItem}.`))),
    createElement("p", { className: "caveat" }, deviationText && `Not the benchmark: ${deviationText}`),
    createElement("p", { className: "note" },
      view.split.leftOut && `${view.split.leftOut} \`two-dot report --models\` chooses others.`),
  ];
}

function renderBrowser(view) {
  const { split, trialIndices, pageOffset, singleTrialIndex } = view;
  const isListView = singleTrialIndex < 0;
  const models = view.showsAllModels ? split.models : [view.model, view.comparisonModel].filter(Boolean);
  const createLinks = (trialIndex) => [
    !view.showsAllModels && createViewLink({ trial: split.trials[trialIndex].id, all: "1" }, "All models on this trial"),
    !isListView && createViewLink({ trial: "", all: "" }, "Back to the list"),
  ].filter(Boolean);
  const pageTrialIndices = trialIndices.slice(pageOffset, pageOffset + PAGE_SIZE);
  updateControls(view);
  getElement("remarks").replaceChildren(...renderNotes(view, models));
  getElement("trials").className = view.showsAllModels ? "single" : isListView ? `with-${models.length}` : "with-2";
  getElement("trials").replaceChildren(...(isListView ? pageTrialIndices : [singleTrialIndex]).map((trialIndex) =>
    renderCard(isListView ? view : { ...view, sortOrder: null }, trialIndex, models, createLinks(trialIndex))));
  for (const pager of queryElements(".pager")) {
    pager.hidden = !isListView;
    pager.querySelector(".status").textContent =
      trialIndices.length
        ? `${pageOffset + 1}–${pageOffset + pageTrialIndices.length} of ${trialIndices.length}`
        : "No trial is in both this condition and this group";
    // Use `ariaDisabled`: with `disabled`, the button would lose keyboard focus on reaching the first or last page.
    for (const button of queryElements("button", pager)) {
      button.ariaDisabled =
        button.dataset.turn === "next" ? pageOffset + PAGE_SIZE >= trialIndices.length : pageOffset === 0;
    }
  }
}

function addBrowserListeners() {
  const updateBrowserState = (updates) => navigate({ ...updates, at: "browser" });
  // The `id` of a <select> is also its key in the URL fragment.
  const addChangeListener = (id, getExtraUpdates) => getElement(id).addEventListener("change", () =>
    updateBrowserState({ [id]: getElement(id).value, ...getExtraUpdates() }));
  // A new model or readout restarts a list whose order depends on it, and other lists keep their page. The order is
  // written to the URL, so that the page can say so if the new model does not support it.
  const getOrderUpdates = () => {
    const { sortOrder, unavailableOrder } = buildBrowserView(readUrlState());
    const order = unavailableOrder ?? sortOrder;
    return MODEL_SORT_ORDERS.includes(order) ? { order, from: "" } : { order };
  };
  for (const id of ["model", "readout"]) addChangeListener(id, getOrderUpdates);
  addChangeListener("beside", () => ({ model: getElement("model").value }));
  for (const id of ["condition", "group", "order"]) addChangeListener(id, () => ({ from: "" }));
  addChangeListener("set", () => ({ model: "", beside: "", group: "", order: "", from: "", trial: "", all: "" }));
  getElement("find").addEventListener("submit", (event) => {
    event.preventDefault();
    // Accept a card's title, such as "Trial 622, same-far", unless the text is itself an ID.
    const query = getElement("wanted").value.trim();
    const isTrialId = findTrialIndex(buildBrowserView(readUrlState()).split, query) >= 0;
    const trialId = isTrialId ? query : query.replace(/^(trial)?\s*#?|,\s*(same|different)\S*$/gi, "");
    updateBrowserState({ trial: trialId, all: trialId && "1" });
  });
  for (const button of queryElements("[data-turn]")) {
    button.addEventListener("click", () => {
      if (button.ariaDisabled === "true") return;
      const { split, trialIndices, pageOffset } = buildBrowserView(readUrlState());
      const targetOffset =
        { first: 0, previous: pageOffset - PAGE_SIZE, next: pageOffset + PAGE_SIZE }[button.dataset.turn];
      updateBrowserState({ from: targetOffset > 0 ? split.trials[trialIndices[targetOffset]].id : "" });
      // The list is read from its top, so keyboard focus moves to the same button of the top pager.
      getElement("list").querySelector(`[data-turn=${button.dataset.turn}]`).focus({ preventScroll: true });
      getElement("list").scrollIntoView();
    });
  }
}
