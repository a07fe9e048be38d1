// The URL fragment stores all of the page's state. Event handlers update it, and renderPage() renders from it.
// trial_browser.py defines the keys of `reportData`: `sets` are test splits, and their `people` are participants' RTs.
const reportData = JSON.parse(document.getElementById("data").textContent);
const getElement = (id) => document.getElementById(id);
const queryElements = (selector, root = document) => [...root.querySelectorAll(selector)];
const readUrlState = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

// Return the current URL fragment with `updates` applied. Keys with a falsy value are removed.
function buildUrlFragment(updates) {
  const entries = Object.entries({ ...readUrlState(), ...updates }).filter(([, value]) => value);
  return `#${new URLSearchParams(entries)}`;
}

// Add a history entry, and render it. The key `at` is the ID of the section to scroll to when an address is opened.
// Entries that the page has rendered have a `history.state`, which distinguishes Back from a typed address.
function navigate(updates, historyState = {}) {
  const fragment = buildUrlFragment(updates);
  if (fragment !== location.hash) history.pushState(historyState, "", fragment);
  renderPage();
}

const openDialog = (updates) => navigate(updates, { isDialog: true });

// Falsy `children` are skipped.
function createElement(tagName, properties, ...children) {
  const element = Object.assign(document.createElement(tagName), properties);
  element.append(...children.filter(Boolean));
  return element;
}
