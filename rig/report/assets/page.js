// The way into each attempt. Text from a run only ever goes into textContent.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const number = (n) => (n === null ? "unknown" : n.toLocaleString("en"));

function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

async function unpack(text) {
  const bytes = Uint8Array.from(atob(text), (c) => c.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

function showTask() {
  byId("attempt").replaceChildren();
  data.attempts.forEach(([task, , label], i) => {
    if (task === byId("task").selectedIndex) add(byId("attempt"), "option", label).value = i;
  });
  showAttempt();
}

async function showAttempt() {
  const chosen = byId("attempt").value;
  const [task, id, , file] = data.attempts[chosen];
  const pack = data.packs[task] && (await unpack(data.packs[task]));
  if (chosen !== byId("attempt").value) return;
  byId("origin").textContent = `${pack ? "" : "Too large for this page. "}${file ? `In full: ${file}` : ""}`;
  byId("call-list").replaceChildren();
  byId("prompt").replaceChildren();
  const calls = pack ? pack.calls[id] : [];
  const longest = Math.max(1, ...calls.map((call) => call[1]));
  let previous = [];
  let first = null;
  calls.forEach(([kind, tokens, cached, output, kept, rest, reply], i) => {
    const before = previous;
    const prompt = [...before.slice(0, kept), ...rest];
    previous = reply === null ? prompt : [...prompt, reply];
    const uncached = tokens === null || cached === null ? null : tokens - cached;
    const label = `${i + 1}. ${number(uncached)} of ${number(tokens)} uncached`;
    const button = add(byId("call-list"), "button", kind === "agent" ? label : `${label} (${kind})`);
    const bar = add(button, "span", "", "bar");
    add(bar, "span", "", "cached").style.width = `${(100 * cached) / longest}%`;
    add(bar, "span", "", "uncached").style.width = `${(100 * uncached) / longest}%`;
    button.onclick = () => {
      byId("call-list").querySelector("[aria-current]")?.removeAttribute("aria-current");
      button.setAttribute("aria-current", "true");
      showCall(pack.messages, prompt, before, kept, reply, output);
    };
    if (!first && kept < before.length) first = button;
  });
  (first ?? byId("call-list").firstChild)?.click();
}

function showCall(messages, prompt, before, kept, reply, output) {
  const place = byId("prompt");
  place.replaceChildren();
  const show = (title, text, className, open) => {
    const box = add(place, "details", "", className);
    add(box, "summary", `${title}: ${text.slice(0, 120)}`);
    add(box, "pre", text);
    box.open = open;
  };
  if (!prompt.length) add(place, "p", "This call's text is not in the record.", "quiet");
  prompt.forEach((item, i) => {
    if (i === kept && kept < before.length) showBreak(place, i, messages[before[i]][1], messages[item][1]);
    show(`${i} ${messages[item][0]}`, messages[item][1], i < kept ? "" : "changed", false);
  });
  if (reply !== null) show(`Reply, ${number(output)} tokens`, messages[reply][1], "reply", true);
  place.scrollTop = (place.querySelector(".break")?.offsetTop ?? 0) - 120;
}

function showBreak(place, index, was, now) {
  let at = 0;
  while (at < was.length && was[at] === now[at]) at++;
  const from = Math.max(0, at - 40);
  const box = add(place, "div", `The prefix broke in message ${index}.`, "break");
  add(box, "pre", `was: ${JSON.stringify(was.slice(from, at + 160))}\nnow: ${JSON.stringify(now.slice(from, at + 160))}`);
}

data.tasks.forEach((task) => add(byId("task"), "option", task));
byId("task").onchange = showTask;
byId("attempt").onchange = showAttempt;
showTask();
