// The search page. What comes from the database is only ever set as text.

/** @typedef {{ total: number, hits: { id: string, doc: Record<string, unknown> }[] }} Hits */
/** @typedef {{ indexes: { name: string, state: string, documents: number }[] }} Status */

const PAGE = 12;
const REFRESH_MS = 1000;

/**
 * @template {HTMLElement} T
 * @param {string} id
 * @param {new () => T} type
 * @returns {T}
 */
function find(id, type) {
  const found = document.getElementById(id);
  if (!(found instanceof type)) throw new Error(`the page lacks #${id}`);
  return found;
}

const index = find("index", HTMLSelectElement);
const query = find("query", HTMLInputElement);
const summary = find("summary", HTMLElement);
const hits = find("hits", HTMLElement);
const previous = find("previous", HTMLButtonElement);
const next = find("next", HTMLButtonElement);

let offset = 0;
let latestRequest = 0;
/** @type {Map<string, HTMLElement>} */
let cards = new Map();

/** Moves the token out of the address, so that it is not shared along with a link. */
function takeToken() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token) {
    sessionStorage.setItem("token", token);
    history.replaceState(null, "", location.pathname);
  }
}

/**
 * @param {string} path
 * @returns {Promise<unknown>}
 */
async function get(path) {
  const headers = { Authorization: `Bearer ${sessionStorage.getItem("token") ?? ""}` };
  const response = await fetch(path, { headers }).catch(() => {
    throw new Error("The service does not answer. Is it running?");
  });
  if (response.status === 401) {
    throw new Error("Add #token=TOKEN to this address, with the token from the file `token` in the data_dir.");
  }
  // Numbers keep their own digits, which a float could not always hold.
  const body = JSON.parse(await response.text(), keepLongNumbers);
  if (!response.ok) throw new Error(body.error);
  return body;
}

/**
 * @param {string} _name
 * @param {unknown} value
 * @param {{ source?: string }} [context]
 * @returns {unknown}
 */
function keepLongNumbers(_name, value, context) {
  return typeof value === "number" && context?.source && context.source.length > 15 ? context.source : value;
}

/**
 * @param {unknown} value
 * @param {string} betweenItems
 * @returns {string}
 */
function describe(value, betweenItems) {
  if (Array.isArray(value)) return value.map((item) => describe(item, ", ")).join(betweenItems) || "–";
  if (value === null) return "–";
  if (typeof value !== "object") return String(value);
  return Object.values(value)
    .map((field) => describe(field, ", "))
    .join(" · ");
}

/**
 * @param {string} tag
 * @param {string} text
 * @returns {HTMLElement}
 */
function element(tag, text) {
  const made = document.createElement(tag);
  made.textContent = text;
  return made;
}

/**
 * A card whose document is unchanged is kept, and with it any selection or scrolling in it.
 * @param {Hits["hits"][number]} hit
 * @returns {HTMLElement}
 */
function card({ id, doc }) {
  const before = cards.get(id);
  const earlier = [...(before?.querySelectorAll("dd") ?? [])].map((value) => value.textContent);
  const fields = element("dl", "");
  Object.entries(doc).forEach(([name, value], place) => {
    const shown = element("dd", describe(value, "\n"));
    shown.classList.toggle("changed", before !== undefined && earlier[place] !== shown.textContent);
    fields.append(element("dt", name), shown);
  });
  const made = element("article", "");
  made.append(element("h2", `#${id}`), fields);
  if (before?.textContent === made.textContent) return before;
  before?.replaceWith(made);
  return made;
}

/** @param {Hits} found */
function show(found) {
  cards = new Map(found.hits.map((hit) => [hit.id, card(hit)]));
  const wanted = [...cards.values()];
  if (wanted.length !== hits.children.length || wanted.some((made, place) => hits.children[place] !== made)) {
    hits.replaceChildren(...wanted);
  }
  previous.hidden = offset === 0;
  next.hidden = offset + PAGE >= found.total;
}

async function refresh() {
  const request = ++latestRequest;
  try {
    const status = /** @type {Status} */ (await get("status"));
    if (index.length === 0) index.append(...status.indexes.map(({ name }) => new Option(name)));
    const parameters = new URLSearchParams({ q: query.value, limit: String(PAGE), offset: String(offset) });
    const found = /** @type {Hits} */ (await get(`indexes/${index.value}/search?${parameters}`));
    if (request !== latestRequest) return;
    show(found);
    const own = status.indexes.find(({ name }) => name === index.value);
    const state = own?.state === "syncing" ? "ready" : own?.state;
    summary.textContent = `${found.total} of ${own?.documents} documents match. The index is ${state}.`;
  } catch (error) {
    if (request === latestRequest) summary.textContent = error instanceof Error ? error.message : String(error);
  }
}

/** @param {number} first */
function turnTo(first) {
  offset = first;
  cards.clear();
  void refresh();
}

async function keepFresh() {
  if (!document.hidden) await refresh();
  setTimeout(() => void keepFresh(), REFRESH_MS);
}

query.addEventListener("input", () => turnTo(0));
index.addEventListener("change", () => turnTo(0));
previous.addEventListener("click", () => turnTo(Math.max(0, offset - PAGE)));
next.addEventListener("click", () => turnTo(offset + PAGE));
addEventListener("hashchange", takeToken);
takeToken();
void keepFresh();
