// The conversation on show, and the list of the others.
import { streamChat } from "./api.js";
import { byId, copyButton, element, newId, update } from "./dom.js";
import { wakeEngine } from "./engine.js";
import { markdown } from "./markdown.js";
import { forgetItem, itemNode, toPart, urlOf } from "./media.js";
import { deleteChat, listChats, loadChat, saveChat } from "./storage.js";
import { keepWaitingItems, waitingItems } from "./tray.js";

const PAINT_MS = 50; // a page that paints every token takes cores from the model
const NEAR_END_PX = 60;

let chat;
let running; // the AbortController of the reply in progress

// ---- Drawing ------------------------------------------------------------------------------------

function replyNode(message) {
  const again = element("button", { className: "again", onclick: retry }, ["Retry"]);
  const node = element("article", { className: "assistant" }, [
    element("details", {}, [element("summary"), element("div", { className: "markdown" })]),
    element("div", { className: "markdown" }),
    element("p", { className: "failure" }),
    element("footer", {}, [element("span", { className: "faint" }), copyButton(() => message.content), again]),
  ]);
  paint(node, message, false);
  return node;
}

function paint(node, message, busy) {
  const scroller = byId("scroller");
  const following = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_END_PX;
  const [reasoning, text, failure, footer] = node.children;
  node.setAttribute("aria-busy", busy);
  reasoning.hidden = !message.reasoning;
  update(reasoning.firstChild, [new Text(busy && !message.content ? "Reasoning…" : "Reasoning")]);
  update(reasoning.lastChild, markdown(message.reasoning ?? ""));
  update(text, markdown(message.content));
  failure.textContent = message.failure ?? "";
  footer.firstChild.textContent = message.summary ?? "";
  if (following) scroller.scrollTop = scroller.scrollHeight;
}

function userNode({ content, items = [] }) {
  const shown = element("div", { className: "items" }, items.map((item) => itemNode(item)));
  return element("article", { className: "user", dir: "auto" }, [shown, content]);
}

function drawMessages() {
  const nodes = chat.messages.map((message) => (message.role === "user" ? userNode : replyNode)(message));
  byId("messages").replaceChildren(...nodes);
  byId("scroller").scrollTop = byId("scroller").scrollHeight;
}

function historyRow({ id, messages }) {
  const title = messages[0].content.slice(0, 80) || messages[0].items?.[0]?.name;
  const open = element("button", { className: "title", onclick: () => openChat(id) }, [title]);
  open.setAttribute("aria-current", id === chat.id);
  const remove = element("button", { className: "delete" }, ["×"]);
  remove.setAttribute("aria-label", `Delete ${title}`);
  remove.onclick = () => {
    if (!confirm(`Delete “${title}”?`)) return;
    if (id === chat.id) openChat();
    deleteChat(id);
    messages.flatMap((message) => message.items ?? []).forEach(forgetItem);
    drawHistory();
  };
  return element("li", {}, [open, remove]);
}

export function drawHistory() {
  byId("chats").replaceChildren(...listChats().map(historyRow));
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
}

// ---- Replies ------------------------------------------------------------------------------------

function keep() {
  if (!chat.messages.length) return;
  const saved = saveChat(chat);
  byId("notice").textContent = saved ? "" : "This chat is not saved: the browser has no room for it.";
  if (saved) history.replaceState(null, "", `#${chat.id}`);
  drawHistory();
}

function summarise({ usage, finish, first, last }) {
  const count = usage?.completion_tokens;
  const parts = count ? [`${count} tokens`] : [];
  if (count > 1 && last > first) parts.push(`${((1000 * (count - 1)) / (last - first)).toFixed(1)} tokens/s`);
  if (finish === "length") parts.push("cut at the token limit");
  return parts.join(" · ");
}

async function receive(chunks, message, changed) {
  const facts = {};
  for await (const { choices: [choice], usage } of chunks) {
    facts.usage ??= usage;
    facts.finish ??= choice?.finish_reason;
    const { content, reasoning_content: reasoning } = choice?.delta ?? {};
    if (!content && !reasoning) continue;
    message.content += content ?? "";
    message.reasoning += reasoning ?? "";
    facts.last = performance.now();
    facts.first ??= facts.last;
    changed();
  }
  message.summary = summarise(facts);
}

async function asSent({ role, content, items, reasoning }) {
  if (!items) return { role, content, reasoning_content: reasoning || undefined };
  const parts = await Promise.all(items.map(async (item) => toPart(item.kind, await urlOf(item))));
  return { role, content: [...parts, { type: "text", text: content }] };
}

async function reply() {
  const said = chat.messages.filter((message) => message.content || message.items);
  const message = { role: "assistant", content: "", reasoning: "", summary: "Stopped" };
  const controller = new AbortController();
  chat.messages.push(message);
  keep();
  drawMessages();
  setRunning(controller);
  wakeEngine();

  const node = byId("messages").lastChild;
  let timer;
  const repaint = () => {
    timer = undefined;
    paint(node, message, true);
  };
  repaint();
  try {
    const chunks = streamChat(await Promise.all(said.map(asSent)), controller.signal);
    await receive(chunks, message, () => (timer ??= setTimeout(repaint, PAINT_MS)));
  } catch (error) {
    const failure = error instanceof TypeError ? "The server cannot be reached." : error.message;
    if (!controller.signal.aborted) Object.assign(message, { failure, summary: "" });
  }
  clearTimeout(timer);
  paint(node, message, false);
  if (running === controller) stop();
}

// Ends the reply in progress, if there is one, and keeps what there is of it.
export function stop() {
  if (!running) return;
  running.abort();
  setRunning(undefined);
  keep();
}

function retry() {
  chat.messages.pop();
  reply();
  byId("prompt").focus();
}

// False if the text has to wait.
export function send(content) {
  const items = !running && waitingItems();
  if (!items || !(items.length || content.trim())) return false;
  keepWaitingItems();
  chat.messages.push({ role: "user", content, items: items.length ? items : undefined });
  reply();
  return true;
}

// A new one, without an id that is known.
export function openChat(id) {
  stop();
  chat = loadChat(id) ?? { id: newId(), messages: [] };
  history.replaceState(null, "", chat.messages.length ? `#${chat.id}` : location.pathname);
  document.dispatchEvent(new Event("chatopen"));
  drawMessages();
  drawHistory();
}
