// Ties the controls to the chat, the engine's view and the settings.
import { drawHistory, openChat, send, stop } from "./chat.js";
import { byId } from "./dom.js";
import { wakeEngine, watchEngine } from "./engine.js";
import { saveSettings, settings } from "./storage.js";
import { watchTray } from "./tray.js";

const prompt = byId("prompt");
const dialog = byId("settings");
const form = dialog.querySelector("form");
const tabs = document.querySelectorAll("[data-show]");
const touch = matchMedia("(pointer: coarse)");

function showView(view) {
  document.body.dataset.view = view;
  for (const tab of tabs) tab.setAttribute("aria-pressed", tab.dataset.show === view);
  if (view === "chat" && !touch.matches) prompt.focus();
}

function fitPrompt() {
  prompt.style.height = "auto";
  prompt.style.height = `${prompt.scrollHeight}px`;
}

function openSettings() {
  for (const field of form.querySelectorAll("[name]")) field.value = settings[field.name] ?? "";
  if (!dialog.open) dialog.showModal();
}

function applyTheme() {
  document.documentElement.dataset.theme = settings.theme ?? "";
}

for (const tab of tabs) tab.onclick = () => showView(tab.dataset.show);
byId("new-chat").onclick = () => openChat();
byId("open-settings").onclick = openSettings;
byId("stop").onclick = () => {
  stop();
  showView("chat");
};

form.onsubmit = () => {
  saveSettings(Object.fromEntries(new FormData(form)));
  applyTheme();
  wakeEngine();
};

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  if (!send(prompt.value)) return;
  prompt.value = "";
  fitPrompt();
  showView("chat");
};

// A phone's keyboard has no Shift+Enter, so there Enter starts a line.
prompt.oninput = fitPrompt;
prompt.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || touch.matches) return;
  event.preventDefault();
  byId("composer").requestSubmit();
};

document.onkeydown = (event) => {
  if (event.key === "Escape" && !dialog.open) stop();
};
document.addEventListener("chatopen", () => showView("chat"));
document.addEventListener("keyrefused", openSettings, { once: true });
addEventListener("storage", drawHistory);
addEventListener("pagehide", stop);

applyTheme();
openChat(location.hash.slice(1));
watchEngine();
watchTray();
