// What the browser keeps. Each chat is an item of its own, so two tabs do not overwrite each other.
// An item that is damaged, or of another version, is left alone and not shown.

const VERSION = 1;
const SETTINGS = "headrace.settings";
const CHAT = "headrace.chat.";

// A browser may refuse storage altogether, or be out of room.
function attempt(action) {
  try {
    return action();
  } catch {
    return undefined;
  }
}

function read(key) {
  const item = attempt(() => JSON.parse(localStorage.getItem(key)));
  return item?.version === VERSION ? item : undefined;
}

function write(key, item) {
  return attempt(() => {
    localStorage.setItem(key, JSON.stringify({ ...item, version: VERSION }));
    return true;
  });
}

export const settings = read(SETTINGS) ?? {};
export const saveSettings = (values) => write(SETTINGS, Object.assign(settings, values));

// A chat is {id, time, messages}, and a message {role, content, items, reasoning, summary, failure}.
export function loadChat(id) {
  const chat = read(CHAT + id);
  const sound = (message) => typeof message?.content === "string" && attempt(() => (message.items ?? []).every((item) => item.id));
  if (Array.isArray(chat?.messages) && chat.messages.length && chat.messages.every(sound)) return chat;
}

export const saveChat = (chat) => write(CHAT + chat.id, { ...chat, time: Date.now() });
export const deleteChat = (id) => attempt(() => localStorage.removeItem(CHAT + id));

// The newest first.
export function listChats() {
  return (attempt(() => Object.keys(localStorage)) ?? [])
    .filter((key) => key.startsWith(CHAT))
    .flatMap((key) => loadChat(key.slice(CHAT.length)) ?? [])
    .sort((a, b) => b.time - a.time);
}
