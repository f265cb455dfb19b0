// Pictures and sound: made fit to send, kept in the browser, and shown.
// An item is {id, kind, name}; its data: URL lies in IndexedDB, since localStorage is too small.
import { element } from "./dom.js";

const NATIVE = /^(image\/(jpeg|png|webp)|audio\/(x-)?(wav|flac|ogg|mpeg))$/;
const MOST_BYTES = { image: 1 << 20, audio: 8 << 20 }; // every request carries them all again
const MOST_PIXELS = 1120 * 48 * 48; // that a model looks at
const RATE = 16000;

// ---- Converting ---------------------------------------------------------------------------------

async function toJpeg(file) {
  const picture = await createImageBitmap(file);
  const scale = Math.min(1, Math.sqrt(MOST_PIXELS / (picture.width * picture.height)));
  const canvas = new OffscreenCanvas(Math.ceil(picture.width * scale), Math.ceil(picture.height * scale));
  const pen = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  pen.fillRect(0, 0, canvas.width, canvas.height);
  pen.drawImage(picture, 0, 0, canvas.width, canvas.height);
  return canvas.convertToBlob({ type: "image/jpeg", quality: 0.92 });
}

async function toWav(file) {
  const sound = await new OfflineAudioContext(1, 1, RATE).decodeAudioData(await file.arrayBuffer());
  const channels = Array.from({ length: sound.numberOfChannels }, (_, index) => sound.getChannelData(index));
  const samples = Int16Array.from(channels[0], (_, at) => {
    const mean = channels.reduce((sum, channel) => sum + channel[at], 0) / channels.length;
    return Math.round(32767 * Math.max(-1, Math.min(1, mean)));
  });
  const numbers = (...values) => Uint32Array.from(values);
  const pair = (low, high) => low | (high << 16);
  const format = numbers(16, pair(1, 1), RATE, 2 * RATE, pair(2, 16)); // integers, one channel, 16 bits
  const size = samples.byteLength;
  return new Blob(["RIFF", numbers(36 + size), "WAVEfmt ", format, "data", numbers(size), samples], { type: "audio/wav" });
}

// What the browser cannot convert goes as it is, and the server says what is wrong with it.
export async function toDataUrl(file, kind) {
  const fit = NATIVE.test(file.type) && file.size <= MOST_BYTES[kind];
  const converted = fit ? file : await (kind === "image" ? toJpeg : toWav)(file).catch(() => file);
  const blob = NATIVE.test(file.type) && file.size < converted.size ? file : converted;
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(blob);
  });
}

export const toPart = (kind, url) => ({ type: `${kind}_url`, [`${kind}_url`]: { url } });

// ---- Keeping ------------------------------------------------------------------------------------

const unkept = new Map(); // for as long as the page lives, where the browser has no room

const settled = (request, event = "onsuccess") =>
  new Promise((resolve, reject) => {
    request[event] = () => resolve(request.result);
    request.onerror = request.onabort = () => reject(request.error);
  });

async function withStore(mode, action) {
  const opening = indexedDB.open("headrace.media", 1);
  opening.onupgradeneeded = () => opening.result.createObjectStore("urls");
  const database = await settled(opening);
  const transaction = database.transaction("urls", mode);
  const request = action(transaction.objectStore("urls"));
  await settled(transaction, "oncomplete").finally(() => database.close());
  return request.result;
}

export async function keepItem({ id }, url) {
  unkept.set(id, url);
  await withStore("readwrite", (store) => store.put(url, id)).then(() => unkept.delete(id), () => {});
}

export function forgetItem({ id }) {
  unkept.delete(id);
  withStore("readwrite", (store) => store.delete(id)).catch(() => {});
}

export async function urlOf({ id, name }) {
  const url = unkept.get(id) ?? (await withStore("readonly", (store) => store.get(id)).catch(() => {}));
  if (!url) throw new Error(`The browser no longer has ${name}; start a new chat.`);
  return url;
}

// ---- Showing ------------------------------------------------------------------------------------

// `url` is a promise of one, for an item that is not kept yet.
export function itemNode(item, url = urlOf(item)) {
  const node = item.kind === "image" ? element("img", { alt: item.name }) : element("audio", { controls: true });
  node.title = item.name;
  url.then((found) => (node.src = found), () => node.replaceWith(element("span", { className: "faint" }, [`${item.name} is gone`])));
  return node;
}
