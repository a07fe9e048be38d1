// Entry point: renders the page from the URL state, and registers the event listeners.
const BROWSER_STATE_KEYS = ["model", "beside", "readout", "condition", "group", "order", "from", "trial", "all"];
const NO_DIALOG = { zoom: "", of: "", figure: "" };
// Return the `data-part` values of the <details> elements that the URL state lists as open.
const readOpenDetailsKeys = () => (readUrlState().open ?? "").split(" ").filter(Boolean);
const findCard = (trialId) => queryElements("#trials li").find((card) => card.trialId === trialId);
let renderedBrowserState = null;
let dialogOpener = null; // the button that receives keyboard focus when the dialog closes

// Stack the cells of each visible table that is wider than the page, so that no column is hidden.
function fitTables() {
  const tables = queryElements(".scroll > table").filter((table) => table.offsetParent);
  for (const table of tables) table.classList.remove("stacked");
  for (const table of tables.filter((table) => table.offsetWidth > table.parentElement.clientWidth))
    table.classList.add("stacked");
}

// Scroll to `element`, and move keyboard focus to it, or to its heading or first link.
function revealElement(element) {
  if (!element) return;
  const target = element.querySelector(":scope > h2") ?? element.querySelector("a") ?? element;
  if (!target.href) target.tabIndex = -1;
  target.focus({ preventScroll: true });
  element.scrollIntoView();
}

// Reveal the card or the section that the URL state names. A plain fragment such as "#ranking" names a section too.
function revealUrlTarget() {
  const { at, trial, zoom, group } = readUrlState();
  const sectionId = at ?? (trial || zoom || group ? "browser" : location.hash.slice(1));
  revealElement((sectionId === "browser" && findCard(zoom ?? trial)) || getElement(sectionId));
  history.replaceState(history.state ?? {}, "");
}

function findDialogOpener({ figure, zoom, of: modelName }) {
  const card = findCard(zoom);
  return card
    ? queryElements("button", card).find((button) => button.modelName === modelName)
    : queryElements("[data-figure]").find((button) => button.dataset.figure === figure);
}

function setMagnified(isMagnified) {
  getElement("large").classList.toggle("magnified", isMagnified);
  getElement("magnify").ariaPressed = isMagnified;
}

// The dialog's history entry is removed, so that Back does not reopen it.
function closeDialog() {
  if (!getElement("enlarged").open) return;
  getElement("enlarged").close();
  if (history.state?.isDialog) return history.back();
  history.replaceState({}, "", buildUrlFragment(NO_DIALOG));
  renderPage();
}

// Each ".standings" group has one ranking per score. If it lacks the selected score, its first ranking is shown.
function updateRankings(urlState) {
  if (!getElement("rank")) return;
  const selectedScore = resolveChoice([...getElement("rank").options].map((option) => option.value), urlState.rank);
  getElement("rank").value = selectedScore;
  for (const rankingGroup of queryElements(".standings")) {
    const rankings = queryElements(".standing", rankingGroup);
    const displayedScore = resolveChoice(rankings.map((ranking) => ranking.dataset.score), selectedScore);
    for (const ranking of rankings) ranking.hidden = ranking.dataset.score !== displayedScore;
    rankingGroup.querySelector(".absent").hidden = displayedScore === selectedScore;
  }
}

// Return the dialog's child nodes: the figure `urlState.figure`, or the panel of model `urlState.of` for the trial
// `urlState.zoom`. The array is empty if neither the figure nor the trial exists.
function renderDialogContent(urlState, view) {
  const figureButton = queryElements("[data-figure]").find((button) => button.dataset.figure === urlState.figure);
  if (figureButton) return [
    figureButton.firstChild.cloneNode(), figureButton.closest("figure").querySelector("figcaption").cloneNode(true)
  ];
  const trialIndex = view ? findTrialIndex(view.split, urlState.zoom) : -1;
  if (trialIndex < 0) return [];
  const model = view.split.models.find(({ name }) => name === urlState.of);
  return [
    renderTrialTitle(view.split.trials[trialIndex]), renderPanel({ ...view, sortOrder: null }, trialIndex, model, true)
  ];
}

function renderPage() {
  const urlState = readUrlState();
  const view = reportData.sets.length ? buildBrowserView(urlState) : null;
  updateRankings(urlState);
  for (const details of queryElements("[data-part]"))
    details.open = readOpenDetailsKeys().includes(details.dataset.part);
  // Re-render the trial browser only if its state changed, because replacing the cards loses keyboard focus.
  const browserState = JSON.stringify(
    [view?.split.key, view?.missingItems, ...BROWSER_STATE_KEYS.map((key) => urlState[key])]);
  if (view && browserState !== renderedBrowserState) renderBrowser(view);
  renderedBrowserState = browserState;
  for (const link of queryElements("a.view")) {
    link.href = buildUrlFragment({ ...link.urlUpdates, ...NO_DIALOG, at: "browser" });
  }
  const dialogContent = renderDialogContent(urlState, view);
  getElement("large").replaceChildren(...dialogContent);
  fitTables();
  if (!dialogContent.length) {
    getElement("enlarged").close();
    dialogOpener?.focus();
    dialogOpener = null;
  } else if (!getElement("enlarged").open) {
    dialogOpener = findDialogOpener(urlState);
    getElement("magnify").hidden = !dialogContent[0].matches("img");
    setMagnified(false);
    getElement("enlarged").showModal();
  }
}

function addPageListeners() {
  const addClickListeners = (elements, handleClick) => elements.forEach((element) =>
    element.addEventListener("click", (event) => {
      event.preventDefault();
      handleClick(element);
    }));
  getElement("rank")?.addEventListener("change", () => navigate({ rank: getElement("rank").value, at: "ranking" }));
  addClickListeners(queryElements("nav a, #summary a"), (link) => {
    navigate({ at: link.hash.replace(/^#(at=)?/, "") });
    revealElement(getElement(readUrlState().at));
  });
  addClickListeners(queryElements("[data-part] > summary"), ({ parentElement: details }) => {
    const otherOpenKeys = readOpenDetailsKeys().filter((key) => key !== details.dataset.part);
    navigate({
      open: (details.open ? otherOpenKeys : [...otherOpenKeys, details.dataset.part]).join(" "),
      at: details.closest("section").id
    });
  });
  addClickListeners(queryElements("[data-figure]"), (button) =>
    openDialog({ figure: button.dataset.figure, at: "figures" }));
  addClickListeners([getElement("close")], closeDialog);
  addClickListeners([getElement("magnify")], (button) => setMagnified(button.ariaPressed !== "true"));
  getElement("enlarged").addEventListener("cancel", closeDialog);
  getElement("trials")?.addEventListener("click", (event) => {
    const link = event.target.closest("a.view");
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    const { trialId } = link.closest("li");
    navigate({ ...link.urlUpdates, at: "browser" });
    // On returning to the list view, the trial's card is there only if it is on the current page.
    revealElement(findCard(trialId) ?? getElement("trials"));
  });
  addEventListener("hashchange", () => {
    renderPage();
    if (!history.state) revealUrlTarget(); // after Back or Forward, the web browser restores the scroll position
  });
  addEventListener("resize", fitTables);
  // The web browser may restore form values after this script has run, so reapply the URL state on "pageshow".
  addEventListener("pageshow", () => {
    if (reportData.sets.length) updateControls(buildBrowserView(readUrlState()));
    updateRankings(readUrlState());
    if (performance.getEntriesByType("navigation")[0]?.type === "navigate")
      revealUrlTarget();
  });
}

if (reportData.sets.length) {
  getElement("example").append(renderExampleTrial(reportData.sets[0]));
  addBrowserListeners();
}
addPageListeners();
renderPage();
