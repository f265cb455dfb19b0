// The pictures and clips that wait for the next message: chosen, pasted, dropped or recorded.
import { checkPart } from "./api.js";
import { byId, element, newId } from "./dom.js";
import { itemNode, keepItem, toDataUrl, toPart } from "./media.js";

const waiting = []; // each {item, url, node}, without the url until the server has approved it
let recorder;

function tell(text) {
  byId("notice").textContent = text;
}

function remove(entry) {
  if (waiting.includes(entry)) waiting.splice(waiting.indexOf(entry), 1);
  entry.node.remove();
}

// The server looks at each file at once, so that a bad one never gets into a chat.
async function add(file) {
  const item = { id: newId(), kind: /^(audio|video)\//.test(file.type) ? "audio" : "image", name: file.name };
  const entry = { item };
  const button = element("button", { type: "button", onclick: () => remove(entry) }, ["×"]);
  button.setAttribute("aria-label", `Remove ${item.name}`);
  entry.node = element("li", { ariaBusy: "true" }, [button]);
  waiting.push(entry);
  byId("tray").append(entry.node);
  try {
    if (file.type.startsWith("video/") && file.type !== "video/ogg") throw new Error("Video is not supported.");
    const url = await toDataUrl(file, item.kind);
    await checkPart(toPart(item.kind, url));
    entry.url = url;
    entry.node.prepend(itemNode(item, Promise.resolve(url)));
    entry.node.ariaBusy = "false";
  } catch (error) {
    remove(entry);
    tell(`${item.name}: ${error.message.replace(/^attachment 1: /, "")}`);
  }
}

function addAll(files) {
  tell("");
  for (const file of files) add(file);
}

async function record() {
  if (recorder) return recorder.stop();
  const stream = await navigator.mediaDevices.getUserMedia({ audio: true }).catch(() => undefined);
  if (!stream) return tell("There is no microphone, or the browser may not use it.");
  const release = () => stream.getTracks().forEach((track) => track.stop());
  if (recorder) return release(); // a second click came while the browser was asking
  recorder = new MediaRecorder(stream);
  recorder.ondataavailable = ({ data }) => {
    release();
    recorder = undefined;
    byId("record").ariaPressed = "false";
    addAll([new File([data], "Recording", { type: "audio/webm" })]);
  };
  recorder.start();
  byId("record").ariaPressed = "true";
}

// Undefined while one is still being recorded or checked.
export function waitingItems() {
  if (!recorder && waiting.every((entry) => entry.url)) return waiting.map((entry) => entry.item);
  tell(recorder ? "Stop the recording first." : "A file is still being read.");
}

export function keepWaitingItems() {
  for (const entry of [...waiting]) {
    keepItem(entry.item, entry.url);
    remove(entry);
  }
}

export function watchTray() {
  const chooser = byId("chooser");
  byId("attach").onclick = () => chooser.click();
  byId("record").onclick = record;
  chooser.onchange = () => {
    addAll(chooser.files);
    chooser.value = "";
  };
  // Office programs copy a picture of the text along with it.
  byId("prompt").onpaste = (event) => {
    if (!event.clipboardData.files.length || event.clipboardData.types.includes("text/rtf")) return;
    event.preventDefault();
    addAll(event.clipboardData.files);
  };
  document.ondragover = document.ondrop = (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    if (event.type === "drop") addAll(event.dataTransfer.files);
  };
}
