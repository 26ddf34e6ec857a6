// Refreshes the elements marked data-live from the page's own URL, and advances the ages.

import { copyCommand } from "./copy.js";
import { patchRegion, patchText } from "./patch.js";

const FETCH_TIMEOUT_MS = 5000;
// Detects a page whose timers were suspended, as in a background tab or during system sleep.
const MAX_PAGE_AGE_MS = 15_000;
const UNREACHABLE_MESSAGE = "The console server is unreachable.";

// Times come from Date.now(), because performance.now() stops during system sleep.
const loadedAt = Date.now();
const ageReceivedAt = new WeakMap();
let refreshedAt = loadedAt;
let refreshTimer = null;

async function refreshPage() {
  clearTimeout(refreshTimer);
  refreshTimer = null;
  try {
    // A URL with credentials cannot be fetched, so location.href is unusable.
    const response = await fetch(location.origin + location.pathname + location.search, {
      signal: AbortSignal.timeout(FETCH_TIMEOUT_MS),
    });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (response.ok && page.getElementById("offline")) {
      applyPage(page);
    } else {
      const cause = page.getElementById("error-cause")?.textContent.replace(/\.?$/, ".");
      showRefreshError(cause ?? `${UNREACHABLE_MESSAGE} The response has HTTP status ${response.status}.`);
    }
  } catch {
    showRefreshError(UNREACHABLE_MESSAGE);
  }
  scheduleRefresh();
}

function scheduleRefresh() {
  if (!document.querySelector("[data-live]")) return;
  refreshTimer = setTimeout(refreshPage, document.querySelector("[data-live=fast]") ? 400 : 2000);
}

function applyPage(page) {
  const getLiveIds = (root) => [...root.querySelectorAll("[data-live]")].map((region) => region.id);
  const liveIds = getLiveIds(document);
  const hasSameRegions = liveIds.join() === getLiveIds(page).join();
  // Patching moves nodes out of `page`, so look up all regions first.
  const regions = (hasSameRegions ? liveIds : ["main"]).map((id) => [
    document.getElementById(id),
    page.getElementById(id),
  ]);
  refreshedAt = Date.now();
  for (const [region, source] of regions) {
    if (regions.some(([other]) => other !== region && other.contains(region))) continue;
    patchRegion(region, source);
    for (const age of region.querySelectorAll("[data-age]")) ageReceivedAt.set(age, refreshedAt);
  }
  document.getElementById("offline").hidden = true;
  document.body.classList.remove("offline");
}

function showRefreshError(cause) {
  const banner = document.getElementById("offline");
  const causeElement = document.getElementById("offline-cause");
  if (causeElement.textContent !== cause) causeElement.textContent = cause;
  ageReceivedAt.set(banner.querySelector("[data-age]"), refreshedAt);
  updateAges();
  banner.hidden = false;
  document.body.classList.add("offline");
}

// Formats an age as `_format_age` in templating.py does.
function formatAge(seconds) {
  if (seconds < 120) return `${Math.floor(seconds)} s ago`;
  return seconds < 7200 ? `${Math.floor(seconds / 60)} min ago` : `${Math.floor(seconds / 3600)} h ago`;
}

function updateAges() {
  for (const element of document.querySelectorAll("[data-age]")) {
    const elapsedMs = Math.max(0, Date.now() - (ageReceivedAt.get(element) ?? loadedAt));
    patchText(element.firstChild, formatAge(Number(element.dataset.age) + elapsedMs / 1000));
  }
}

function checkPageAge() {
  updateAges();
  const isOverdue = Date.now() - refreshedAt > MAX_PAGE_AGE_MS;
  if (isOverdue && document.querySelector("body:not(.offline) [data-live]")) {
    showRefreshError("The refresh is overdue.");
  }
}

document.addEventListener("visibilitychange", () => {
  if (document.hidden) return;
  checkPageAge();
  if (refreshTimer !== null) refreshPage();
});

document.addEventListener("click", (event) => {
  if (event.target.matches(".copy")) copyCommand(event.target);
});

document.addEventListener("keydown", (event) => {
  if (event.key === "/" && !event.target.matches("input, select")) {
    event.preventDefault();
    document.querySelector("input[type=search]").select();
    document.querySelector("input[type=search]").focus();
  }
});

setInterval(checkPageAge, 500);
scheduleRefresh();
