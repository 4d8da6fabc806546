// Text from a run enters the document only as text nodes. The address holds the view, so links and Back work.
// It names a group and a rollout by their uids, so a link still holds when the page is made again.

const byId = (id) => document.getElementById(id);
const index = JSON.parse(byId("index").textContent);
const groups = JSON.parse(byId("kept").textContent);
const prompts = JSON.parse(await unpack(index.prompts));
const FILTERS = ["step", "which", "bucket", "outcome", "find"];
const MOST_LISTED = 600;
const TITLE_CHARACTERS = 80;

const rowsByUid = new Map();
for (const group of groups) {
  group.id = `${group.step}.${group.uid ?? group.prompt}`; // old dumps have no uids, and the prompt's hash stands in
  group.prompt = prompts[group.prompt];
  (group.prompt.groups ??= []).push(group);
  for (const row of group.rows) {
    Object.assign(row, { group, id: row.uid ?? String(row.episode), children: [] });
    rowsByUid.set(row.uid, row);
  }
}
for (const group of groups) rowsByUid.get(group.parent)?.children.push(group);

async function unpack(text) {
  const packed = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
  const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new TextDecoder("utf-8", { ignoreBOM: true }).decode(await new Response(stream).arrayBuffer());
}

function element(tag, attributes, ...contents) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) if (value !== false) node.setAttribute(name, value);
  node.append(...contents.flat(Infinity).filter((each) => each || each === 0));
  return node;
}

const figure = (value) => (value === undefined ? "–" : value.toLocaleString("en", { maximumFractionDigits: 3 }));
const count = (number, noun) => `${figure(number ?? 0)} ${noun}${number === 1 ? "" : "s"}`;
const tag = (text, kind = "") => text && element("span", { class: `tag ${kind}` }, text);
const quiet = (...contents) => element("p", { class: "quiet" }, contents);

// Titles

function sharedLength(texts, at) {
  let length = texts[0].length;
  for (const text of texts) {
    let same = 0;
    while (same < length && text.at(at(same)) === texts[0].at(at(same))) same++;
    length = same;
  }
  return length;
}

// A title starts just before its prompt parts from the others. Those that still read alike are parted again.
function entitle(alike, before = "") {
  const shared = sharedLength(alike.map((prompt) => prompt.text), (place) => place);
  const opening = alike[0].text.slice(0, shared);
  const line = opening.lastIndexOf("\n") + 1;
  const word = Math.max(opening.lastIndexOf(" ", shared - 20) + 1, shared - 40);
  const start = shared - line <= 50 ? line : word;
  const parts = Map.groupBy(alike, (prompt) => prompt.text.slice(start, start + TITLE_CHARACTERS));
  for (const [text, part] of parts) {
    if (parts.size === 1) continue;
    for (const prompt of part) Object.assign(prompt, { start, before, isMidLine: start > line });
    if (part.length > 1) entitle(part, text);
  }
}

function giveTitles(all) {
  entitle(all);
  const same = all.length > 1 ? sharedLength(all.map((prompt) => prompt.text), (place) => -place - 1) : 0;
  const closing = all[0].text.slice(all[0].text.length - same).replace(/^.*/, "").length;
  for (const prompt of all) {
    const own = prompt.text.slice(prompt.start, prompt.text.length - closing).slice(0, 2 * TITLE_CHARACTERS);
    prompt.title = (prompt.isMidLine ? "…" : "") + (own.trim() || prompt.text.slice(-TITLE_CHARACTERS));
  }
  for (const twins of Map.groupBy(all, (prompt) => prompt.title).values()) {
    if (twins.length === 1) continue;
    for (const prompt of twins) if (prompt.before) prompt.title = `${prompt.before.slice(0, 45)} … ${prompt.title}`;
  }
}

// Grades. As in the trainer's metrics, an ungraded episode is neither a pass nor a failure.

const episodesOf = (group) => [...new Map(group.rows.map((row) => [row.episode, row])).values()];

function passesOf(group) {
  const number = (verdict) => episodesOf(group).filter((row) => row.passed === verdict).length;
  const graded = number(true) + number(false);
  return [graded && `${number(true)} of ${graded} passed`, number(null) && `${number(null)} ungraded`]
    .filter(Boolean)
    .join(", ");
}

function mark(row) {
  const [kind, sign] = row.passed === null ? ["", "?"] : row.passed ? ["pass", "✓"] : ["fail", "✗"];
  return element("span", { class: `${kind} ${row.weight === 0 ? "out" : ""}` }, sign);
}

// The view

function currentView() {
  const view = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  return { step: view.find ? "all" : String(groups.at(-1).step), ...view };
}

const address = (view) => `#${new URLSearchParams(Object.entries(view).filter(([, value]) => value))}`;
const addressOf = (view, group, row) => address({ ...view, group: group.id, row: row?.id });
const isStep = (view, step) => view.step === "all" || String(step) === view.step;
const wasReplayed = (view, row) => row.replays?.some(([step]) => isStep(view, step));
const hasStep = (step) => index.steps.some((each) => each.step === step);

function listedGroups(view) {
  const phrases = [...(view.find ?? "").toLowerCase().matchAll(/"([^"]+)"|[^\s"]+/g)].map((each) => each[1] ?? each[0]);
  const holds = (prompt) => phrases.every((each) => (prompt.lower ??= prompt.text.toLowerCase()).includes(each));
  const found = new Set(Object.values(prompts).filter(holds));
  const hasUid = (row) => phrases.length === 1 && phrases[0].length >= 6 && row.uid?.toLowerCase().startsWith(phrases[0]);
  return groups.filter(
    (group) =>
      (view.which ? group.rows.some((row) => wasReplayed(view, row)) : isStep(view, group.step)) &&
      (!view.bucket || [group.bucket ? "some" : "none", group.bucket].includes(view.bucket)) &&
      (!view.outcome || group.outcome === view.outcome) &&
      (found.has(group.prompt) || group.rows.some(hasUid)),
  );
}

function totalsOf(view) {
  const steps = index.steps.filter((each) => isStep(view, each.step));
  if (!steps.length) return `Step ${view.step} is not on this page.`;
  const sum = (name) => steps.reduce((total, each) => total + (each[name] ?? 0), 0);
  let text = `${count(sum("groups"), "group")}: ${figure(sum("mixed"))} mixed, ${figure(sum("failed"))} all failed, `;
  text += `${figure(sum("passed"))} all passed`;
  if (sum("ungraded")) text += `, ${figure(sum("ungraded"))} with ungraded rollouts`;
  text += index.hasExt ? `; ${figure(sum("prefixed"))} from a prefix. ` : ". ";
  text += count(sum("rows"), "rollout");
  text += index.hasExt ? `, of which ${figure(sum("left_out"))} were left out of the update.` : ".";
  if (!index.hasReplays) return text;
  const replays = groups.flatMap((group) => group.rows.flatMap((row) => row.replays ?? []));
  const here = replays.filter(([step]) => isStep(view, step) && hasStep(step)).length;
  text += ` Replayed: ${count(sum("replayed"), "earlier rollout")}`;
  return text + (here < sum("replayed") ? `, of which this page has ${figure(here)}.` : ".");
}

function showList(listed, chosen, view) {
  const entry = (group) =>
    element(
      "a",
      { href: addressOf(view, group), "aria-current": group === chosen && "true" },
      element("span", { class: "title" }, group.prompt.title || "(no text)"),
      element("span", { class: "marks" }, episodesOf(group).slice(0, 16).map(mark)),
      element("span", { class: "quiet" }, passesOf(group)),
      tag(group.bucket, "bucket"),
      tag(String(group.step) !== view.step && `step ${group.step}`),
      tag(group.rows.some((row) => row.replays) && "replayed"),
    );
  let heading = `${count(listed.length, "matching group")} on this page.`;
  if (chosen && !listed.includes(chosen)) heading += " The open group is outside these filters.";
  if (listed.some((group) => group.rows.some((row) => row.weight === 0))) heading += " Pale marks were not trained on.";
  if (listed.length > MOST_LISTED) heading += ` The first ${MOST_LISTED} are listed: narrow the filters for the rest.`;
  const list = byId("groups");
  const hadFocus = list.contains(document.activeElement);
  list.replaceChildren(quiet(heading), ...listed.slice(0, MOST_LISTED).map(entry));
  const current = list.querySelector("[aria-current]");
  current?.scrollIntoView({ block: "nearest" });
  if (hadFocus) current?.focus();
}

// A rollout's text. The dumps count its characters as Python does, by code points.

const isLong = (row) => row.text.length > 1500 || row.text.split("\n").length > 20 || row.turn_chars?.length > 2;

// Where a dump does not record the turns, the tags of Qwen's and Hermes's chat templates stand in.
function guessTurns(text) {
  const results = [...text.matchAll(/(\nuser)?(\s*<tool_response>.*?<\/tool_response>)+(\s*assistant\n)?/gs)];
  const edges = [0, ...results.flatMap((each) => [each.index, each.index + each[0].length]), text.length];
  let characters = 0;
  const places = edges.map((edge, place) => (characters += [...text.slice(edges[place - 1] ?? 0, edge)].length));
  return places.flatMap((start, place) => (place % 2 ? [] : [[start, places[place + 1]]]));
}

function cutsOf(row) {
  const later = row.children
    .filter((child) => child.rows[0].prefix_chars && child.taken && row.text.startsWith(child.taken))
    .map((child) => [child.rows[0].prefix_chars, `cut here for step ${child.step}`]);
  return row.prefix_tokens ? [[row.prefix_chars ?? 0, "end of the prefix"], ...later] : later;
}

function transcript(row) {
  const characters = [...row.text];
  const isRecorded = row.turn_chars?.some(([, end]) => end > 0);
  const turns = isRecorded ? row.turn_chars : guessTurns(row.text);
  const cuts = cutsOf(row).sort(([one], [other]) => one - other);
  const tinted = cuts[0]?.[0] ?? 0;
  function block(kind, label, start, end) {
    const pieces = [];
    const piece = (to) => {
      const text = characters.slice(start, to).join("");
      pieces.push(text && element("span", { class: to <= tinted && "prefix" }, text));
      start = to;
    };
    while (cuts.length && cuts[0][0] <= end) {
      piece(cuts[0][0]);
      pieces.push(element("span", { class: "cut", "data-label": cuts.shift()[1] }));
    }
    piece(end);
    return element("section", { class: kind }, label && element("h4", {}, label), element("pre", {}, pieces));
  }
  const edges = [0, ...turns.flat(), characters.length];
  const spans = edges.slice(1).map((end, place) => ({ isTurn: place % 2, start: edges[place], end }));
  const shown = spans.filter(({ start, end }) => end > start);
  if (shown.length < 2 && shown[0]?.isTurn !== 0) return [block("turn", "", 0, characters.length)];
  let number = 0;
  return [
    !isRecorded && quiet("This dump does not record turns, so they are told apart by <tool_response> tags."),
    shown.map(({ isTurn, start, end }) =>
      isTurn ? block("turn", `Turn ${++number}`, start, end) : block("tool", "Tool output", start, end),
    ),
  ];
}

function promptBox(label, text, start = 0) {
  const own = element("span", { class: "own" }, text.slice(start));
  const box = element("pre", {}, element("span", { class: "quiet" }, text.slice(0, start)), own);
  const details = element("details", { class: "prompt" }, element("summary", {}, label), box);
  details.addEventListener("toggle", () => (box.scrollTop = own.offsetTop - 40));
  return details;
}

const bodyOf = (row) => [row.prompt && promptBox("This output's own prompt", row.prompt), transcript(row)];

function nameOf(row) {
  const parts = row.group.rows.filter((each) => each.episode === row.episode);
  return `#${row.episode}${parts.length > 1 ? `, part ${parts.indexOf(row) + 1}` : ""}`;
}

const rewardOf = (row) => [mark(row), row.passed === null ? " ungraded" : ` ${figure(row.score)}`];

function laterUses(row, view) {
  const replay = ([step, weight]) => {
    const href = addressOf({ ...view, step, which: "replayed" }, row.group, row);
    const link = element("a", { href, class: "replay", title: `with weight ${figure(weight)}` }, step);
    return hasStep(step) ? link : `${step} (not on this page)`;
  };
  const replays = (row.replays ?? []).map((each, place) => [place ? ", " : "replayed in step ", replay(each)]);
  const jobs = row.children.map((child, place) => [
    place || replays.length ? "; " : "",
    element("a", { href: addressOf(view, child), class: "child" }, `prefix for step ${child.step}`),
  ]);
  return [replays, jobs];
}

function origin(group, view) {
  if (!group.bucket) return "";
  const parent = rowsByUid.get(group.parent);
  const what = group.bucket.endsWith("hard") ? "a success" : "a failure";
  const text = parent ? `its parent, ${what} of step ${parent.group.step}` : `${what} that is not on this page`;
  const source = parent ? element("a", { href: addressOf(view, parent.group, parent), class: "parent" }, text) : text;
  return element("p", {}, "Rolled again from a prefix of ", source, ".");
}

// A short text unfolds in its row, and a long one gets the window.
function rollout(row, isChosen, view) {
  const cells = [
    nameOf(row),
    rewardOf(row),
    row.weight === 0 ? "left out" : figure(row.weight),
    figure(row.weight === 0 ? undefined : row.advantage),
    figure(row.tokens),
    row.prefix_tokens || row.group.bucket ? count(row.prefix_tokens, "token") : "–",
    laterUses(row, view),
  ];
  const isShort = !isLong(row);
  const summary = element(
    "summary",
    { class: "columns" },
    cells.map((cell) => element("span", {}, cell)),
    !isShort && element("span", { class: "ending quiet" }, `…${row.text.slice(-110)}`),
  );
  const classes = `rollout ${row.weight === 0 ? "out" : ""} ${isChosen ? "chosen" : ""}`;
  const attributes = { class: classes, "data-row": row.id, open: isChosen && isShort && "" };
  const details = element("details", attributes, summary, isShort && bodyOf(row));
  summary.addEventListener("click", (event) => {
    if (event.target.closest("a")) return;
    if (isShort) {
      // The view is not drawn again, so several rollouts can be open side by side.
      document.querySelector(".chosen")?.classList.remove("chosen");
      details.classList.toggle("chosen", !details.open);
      history.replaceState(null, "", addressOf(view, row.group, details.open ? undefined : row));
      document.body.dataset.shown = location.hash;
    } else {
      event.preventDefault();
      location.hash = addressOf(view, row.group, row);
    }
  });
  return details;
}

function showReader(row, view) {
  const reader = byId("reader");
  if (!row) return reader.close();
  const { group } = row;
  const neighbour = (by, text) => {
    const other = group.rows[group.rows.indexOf(row) + by];
    return other && element("a", { href: addressOf(view, group, other) }, text);
  };
  const text = element("article", { tabindex: 0 }, promptBox("Prompt", group.prompt.text, group.prompt.start), bodyOf(row));
  const cut = text.querySelector(".cut");
  const jump = (label, target, block) => {
    const button = target && element("button", {}, label);
    button?.addEventListener("click", () => target.scrollIntoView({ block }));
    return button;
  };
  const bar = element(
    "div",
    { class: "bar" },
    element("b", {}, `Step ${group.step}, rollout ${nameOf(row)}`),
    element("span", {}, rewardOf(row)),
    element("span", {}, jump("Start", text.firstChild, "start"), jump("Cut", cut, "center"), jump("End", text.lastChild, "end")),
    neighbour(-1, "← Previous"),
    neighbour(1, "Next →"),
    origin(group, view),
    element("span", {}, laterUses(row, view)),
    element("a", { href: addressOf(view, group), id: "close" }, "Close (Esc)"),
  );
  reader.replaceChildren(bar, text);
  if (!reader.open) reader.showModal();
  text.focus();
  cut?.scrollIntoView({ block: "center" });
}

async function unpackTexts(group) {
  for (const row of group.rows) {
    row.text ??= await unpack(row.output);
    row.prompt ??= row.input && (await unpack(row.input));
    for (const child of row.children) {
      child.taken ??= [...(await unpack(child.rows[0].output))].slice(0, child.rows[0].prefix_chars ?? 0).join("");
    }
  }
}

function groupParts(group, row, view) {
  const { prompt } = group;
  const visit = (each) =>
    element("a", { href: addressOf(view, each), "aria-current": each === group && "true" }, [
      `step ${each.step}: ${passesOf(each)}`,
      tag(each.bucket, "bucket"),
    ]);
  const headings = ["Rollout", "Reward", "Weight", "|Advantage|", "Tokens", "Prefix", "Later"];
  const question = promptBox("Prompt", prompt.text, prompt.start);
  question.open = true;
  const usual = group.rows.find((each) => !view.which || wasReplayed(view, each));
  return [
    view.row && !row && element("p", { class: "missing" }, `The rollout ${view.row} is not in this group.`),
    element("h2", {}, `Step ${group.step}: ${passesOf(group)}`, tag(group.bucket, "bucket")),
    quiet(group.uid),
    origin(group, view),
    question,
    prompt.truth && element("p", {}, element("span", { class: "quiet" }, "Ground truth: "), prompt.truth),
    element("h3", {}, "This prompt through the run"),
    element("div", { class: "history" }, prompt.groups.map(visit)),
    element("h3", { class: "columns" }, headings.map((each) => element("span", {}, each))),
    group.rows.map((each) => rollout(each, each === (view.row ? row : usual), view)),
  ];
}

function missingGroup(id) {
  const step = id.match(/^(\d+)\./)?.[1];
  const remedy = step ? ` To see it, make the page again with --steps ${step}.` : "";
  return element("p", { class: "missing" }, `The group that this link names is not on this page.${remedy}`);
}

async function show() {
  const [hash, view] = [location.hash, currentView()];
  for (const name of FILTERS) if (byId(name).value !== (view[name] ?? "")) byId(name).value = view[name] ?? "";
  byId("earlier").disabled = byId("step").selectedIndex <= 1;
  byId("later").disabled = byId("step").selectedIndex >= index.steps.length;
  byId("totals").textContent = totalsOf(view);
  const listed = listedGroups(view);
  const group = view.group ? groups.find((each) => each.id === view.group) : listed[0];
  showList(listed, group, view);
  if (group) await unpackTexts(group);
  if (hash !== location.hash) return; // a later view is being shown
  const row = group?.rows.find((each) => each.id === view.row);
  byId("group").replaceChildren(element("div", {}, group ? groupParts(group, row, view) : view.group && missingGroup(view.group)));
  byId("group").scrollTop = 0;
  if (row) document.querySelector(".chosen").scrollIntoView({ block: "center" });
  showReader(row && isLong(row) && row, view);
  document.body.dataset.shown = hash;
}

function filter(event) {
  const isSearch = event?.target.id === "find";
  if (isSearch && !currentView().find) byId("step").value = "all";
  const next = address(Object.fromEntries(FILTERS.map((name) => [name, byId(name).value])));
  if (isSearch) location.replace(next);
  else location.hash = next;
}

function move(by) {
  byId("step").selectedIndex += by;
  filter();
}

giveTitles(Object.values(prompts));
byId("step").append(new Option("all"), ...index.steps.map((each) => new Option(each.step, each.step)));
const buckets = new Set(groups.map((group) => group.bucket).filter(Boolean));
byId("bucket").append(...[...buckets].sort().map((name) => new Option(name)));
for (const name of FILTERS) byId(name).addEventListener(name === "find" ? "input" : "change", filter);
byId("earlier").addEventListener("click", () => move(-1));
byId("later").addEventListener("click", () => move(1));
byId("reader").addEventListener("cancel", () => byId("close").click());
addEventListener("hashchange", show);
show();
