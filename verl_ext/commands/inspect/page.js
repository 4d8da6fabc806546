// Text from a run enters the document only as text nodes. The address holds the view, so links and Back work.

const byId = (id) => document.getElementById(id);
const index = JSON.parse(byId("index").textContent);
index.groups = JSON.parse(byId("kept").textContent);
index.prompts = JSON.parse(await unpack(index.prompts));
const FILTERS = ["step", "which", "bucket", "outcome", "find"];
const MOST_LISTED = 600;

// A title leaves out the lines that all prompts begin with, which are their template's.
const prompts = Object.values(index.prompts);
let opening = prompts.length > 1 ? prompts[0].text : "";
for (const { text } of prompts) while (!text.startsWith(opening)) opening = opening.replace(/[^\n]*\n?$/, "");
for (const prompt of prompts) prompt.title = prompt.text.slice(opening.length, opening.length + 200);

const rowsByUid = new Map();
const children = new Map();
index.groups.forEach((group, number) => {
  group.number = number;
  (index.prompts[group.prompt].groups ??= []).push(group);
  if (group.parent) children.set(group.parent, [...(children.get(group.parent) ?? []), group]);
  group.rows.forEach((row, place) => rowsByUid.set(row.uid, { group, place }));
});

function element(tag, attributes, ...contents) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) if (value !== false) node.setAttribute(name, value);
  node.append(...contents.flat().filter((each) => each || each === 0));
  return node;
}

const figure = (value) => (value === undefined ? "–" : value.toLocaleString("en", { maximumFractionDigits: 3 }));
const count = (number, noun) => `${figure(number ?? 0)} ${noun}${number === 1 ? "" : "s"}`;
const tag = (text, kind = "") => text && element("span", { class: `tag ${kind}` }, text);
const episodesOf = (group) => [...new Map(group.rows.map((row) => [row.episode, row])).values()];
const passesOf = (group) => `${episodesOf(group).filter((row) => row.passed).length} of ${episodesOf(group).length}`;

async function unpack(text) {
  const packed = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
  const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new TextDecoder("utf-8", { ignoreBOM: true }).decode(await new Response(stream).arrayBuffer());
}

// Python counts characters by code points.
async function splitAtCut(row) {
  const characters = [...(await unpack(row.output))];
  const cut = row.prefix_chars ?? 0;
  return { prefix: characters.slice(0, cut).join(""), rest: characters.slice(cut).join("") };
}

function currentView() {
  const view = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  return { step: String(index.groups.at(-1).step), ...view };
}

const address = (view) => `#${new URLSearchParams(Object.entries(view).filter(([, value]) => value !== ""))}`;

function linkTo(group, place, attributes, ...contents) {
  const view = { step: group.step, group: group.number, row: place };
  return element("a", { href: address(view), ...attributes }, ...contents);
}

function isListed(group, view) {
  const isStep = (step) => view.step === "all" || String(step) === view.step;
  const wasReplayed = (row) => row.replays?.some(([step]) => isStep(step));
  const words = (view.find ?? "").trim().toLowerCase();
  return (
    (view.which ? group.rows.some(wasReplayed) : isStep(group.step)) &&
    (!view.bucket || [group.bucket ? "some" : "none", group.bucket].includes(view.bucket)) &&
    (!view.outcome || group.outcome === view.outcome) &&
    (!words ||
      index.prompts[group.prompt].title.toLowerCase().includes(words) ||
      group.rows.some((row) => row.uid?.toLowerCase().startsWith(words)))
  );
}

function totalsOf(view) {
  const steps = index.steps.filter((each) => view.step === "all" || String(each.step) === view.step);
  const sum = (name) => steps.reduce((total, each) => total + (each[name] ?? 0), 0);
  let text = `${count(sum("groups"), "group")}: ${figure(sum("mixed"))} mixed, ${figure(sum("failed"))} all failed, `;
  text += `${figure(sum("passed"))} all passed`;
  text += index.hasExt ? `; ${figure(sum("prefixed"))} from a prefix. ` : ". ";
  text += count(sum("rows"), "rollout");
  text += index.hasExt ? `, of which ${figure(sum("left_out"))} were left out of the update.` : ".";
  return text + (index.hasReplays ? ` Replayed: ${count(sum("replayed"), "earlier rollout")}.` : "");
}

function marksOf(group) {
  const mark = (row) => {
    const [kind, sign] = row.passed === null ? ["", "?"] : row.passed ? ["pass", "✓"] : ["fail", "✗"];
    return element("span", { class: `${kind} ${row.weight === 0 ? "out" : ""}` }, sign);
  };
  return element("span", { class: "marks" }, episodesOf(group).slice(0, 16).map(mark));
}

function showList(listed, chosen, view) {
  const entry = (group) =>
    element(
      "a",
      { href: address({ ...view, group: group.number, row: "" }), "aria-current": group === chosen && "true" },
      element("span", { class: "title" }, index.prompts[group.prompt].title || "(no text)"),
      marksOf(group),
      element("span", { class: "quiet" }, passesOf(group)),
      tag(group.bucket, "bucket"),
      tag(String(group.step) !== view.step && `step ${group.step}`),
      tag(group.rows.some((row) => row.replays) && "replayed"),
    );
  let heading = `${count(listed.length, "matching group")} on this page.`;
  if (listed.some((group) => group.rows.some((row) => row.weight === 0))) heading += " Pale marks were not trained on.";
  if (listed.length > MOST_LISTED) heading += ` The first ${MOST_LISTED} are listed: narrow the filters for the rest.`;
  const list = byId("groups");
  const hadFocus = list.contains(document.activeElement);
  list.replaceChildren(element("p", { class: "quiet" }, heading), ...listed.slice(0, MOST_LISTED).map(entry));
  const current = list.querySelector("[aria-current]");
  current?.scrollIntoView({ block: "nearest" });
  if (hadFocus) current?.focus();
}

// A <details> whose contents are made when it is first opened.
function folded(attributes, summary, fill) {
  const details = element("details", attributes, summary);
  details.addEventListener("toggle", () => fill(details), { once: true });
  return details;
}

function promptBox(label, text) {
  return folded({ class: "prompt" }, element("summary", {}, label), async (details) => {
    details.append(element("pre", {}, await text));
  });
}

async function showText(details, row) {
  let { prefix, rest } = await splitAtCut(row);
  let label = row.prefix_tokens ? "end of the prefix" : "";
  const child = children.get(row.uid)?.[0];
  if (child && !label) {
    const taken = (await splitAtCut(child.rows[0])).prefix;
    if (taken && rest.startsWith(taken)) {
      [prefix, rest, label] = [taken, rest.slice(taken.length), `cut here for step ${child.step}`];
    }
  }
  const cut = label && element("span", { class: "cut", "data-label": label });
  const box = element("pre", {}, prefix && element("span", { class: "prefix" }, prefix), cut, rest);
  if (row.input) details.append(promptBox("This output's own prompt", unpack(row.input)));
  details.append(box);
  if (cut) box.scrollTop = cut.offsetTop - box.clientHeight / 2;
}

function laterUses(row) {
  const replays = (row.replays ?? []).map(([step, weight], place) => [
    place ? ", " : "replayed in step ",
    element("a", { href: address({ step, which: "replayed" }), title: `with weight ${figure(weight)}` }, step),
  ]);
  const jobs = (children.get(row.uid) ?? []).map((child) => [
    replays.length ? "; " : "",
    linkTo(child, "", { class: "child" }, `prefix for step ${child.step}`),
  ]);
  return [...replays, ...jobs].flat();
}

function rollout(group, row, place, view) {
  const [kind, verdict] = row.passed === null ? ["", "ungraded"] : row.passed ? ["pass", "✓"] : ["fail", "✗"];
  const siblings = group.rows.filter((each) => each.episode === row.episode);
  const cells = [
    `#${row.episode}${siblings.length > 1 ? `, part ${siblings.indexOf(row) + 1}` : ""}`,
    [element("span", { class: kind }, verdict), ` ${figure(row.score)}`],
    row.weight === 0 ? "left out" : figure(row.weight),
    figure(row.weight === 0 ? undefined : row.advantage),
    figure(row.tokens),
    row.prefix_tokens || group.bucket ? count(row.prefix_tokens, "token") : "–",
    laterUses(row),
  ];
  const summary = element("summary", { class: "columns" }, cells.map((cell) => element("span", {}, cell)));
  const isChosen = view.row === String(place);
  const classes = `rollout ${row.weight === 0 ? "out" : ""} ${isChosen ? "chosen" : ""}`;
  const open = (isChosen || (!view.row && place === 0)) && "";
  return folded({ class: classes, open }, summary, (details) => showText(details, row));
}

function origin(group) {
  if (!group.bucket) return "";
  const parent = rowsByUid.get(group.parent);
  const what = group.bucket.endsWith("hard") ? "a success" : "a failure";
  const source = parent
    ? linkTo(parent.group, parent.place, { id: "parent" }, `its parent, ${what} of step ${parent.group.step}`)
    : `${what} that is not on this page`;
  return element("p", {}, "Rolled again from a prefix of ", source, ".");
}

function showGroup(group, view) {
  if (!group) return byId("group").replaceChildren();
  const prompt = index.prompts[group.prompt];
  const visit = (each) =>
    linkTo(each, "", { "aria-current": each === group && "true" }, [
      `step ${each.step}: ${passesOf(each)}`,
      tag(each.bucket, "bucket"),
    ]);
  const headings = ["Rollout", "Reward", "Weight", "|Advantage|", "Tokens", "Prefix", "Later"];
  const question = promptBox("Prompt", prompt.text);
  question.open = prompt.text.length < 800;
  byId("group").replaceChildren(
    element("h2", {}, `Step ${group.step}: ${passesOf(group)} passed`, tag(group.bucket, "bucket")),
    element("p", { class: "quiet" }, group.uid),
    origin(group),
    question,
    prompt.truth && element("p", {}, element("span", { class: "quiet" }, "Ground truth: "), prompt.truth),
    element("h3", {}, "This prompt through the run"),
    element("div", { class: "history" }, prompt.groups.map(visit)),
    element("h3", { class: "columns" }, headings.map((each) => element("span", {}, each))),
    ...group.rows.map((row, place) => rollout(group, row, place, view)),
  );
  byId("group").scrollTop = 0;
  document.querySelector(".chosen")?.scrollIntoView({ block: "center" });
}

function show() {
  const view = currentView();
  for (const name of FILTERS) if (byId(name).value !== (view[name] ?? "")) byId(name).value = view[name] ?? "";
  byId("earlier").disabled = byId("step").selectedIndex <= 1;
  byId("later").disabled = byId("step").selectedIndex >= index.steps.length;
  byId("totals").textContent = totalsOf(view);
  const listed = index.groups.filter((group) => isListed(group, view));
  const chosen = index.groups[Number(view.group)] ?? listed[0];
  showList(listed, chosen, view);
  showGroup(chosen, view);
}

function filter(event) {
  const next = address(Object.fromEntries(FILTERS.map((name) => [name, byId(name).value])));
  if (event?.target.id === "find") location.replace(next);
  else location.hash = next;
}

function move(by) {
  byId("step").selectedIndex += by;
  filter();
}

byId("step").append(new Option("all"), ...index.steps.map((each) => new Option(each.step)));
const buckets = new Set(index.groups.map((group) => group.bucket).filter(Boolean));
byId("bucket").append(...[...buckets].sort().map((name) => new Option(name)));
for (const name of FILTERS) byId(name).addEventListener("input", filter);
byId("earlier").addEventListener("click", () => move(-1));
byId("later").addEventListener("click", () => move(1));
addEventListener("hashchange", show);
show();
