// The routes that the page uses. Their paths are relative, for the sake of proxies.
import { settings } from "./storage.js";

export class KeyError extends Error {}

async function request(path, options) {
  const headers = { "Content-Type": "application/json" };
  if (settings.key) headers.Authorization = `Bearer ${settings.key}`;
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) throw new KeyError("The server wants its API key: see Settings.");
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered with status ${response.status}.`);
}

export async function fetchState() {
  return (await request("state", { signal: AbortSignal.timeout(10000) })).json();
}

// Fails, in the server's words, if the model cannot take this picture or clip.
export async function checkPart(part) {
  const body = JSON.stringify({ messages: [{ role: "user", content: [part] }] });
  await request("v1/messages/count_tokens", { method: "POST", body });
}

function requestBody(messages) {
  const body = { messages, stream: true, stream_options: { include_usage: true } };
  if (settings.system) body.messages = [{ role: "system", content: settings.system }, ...messages];
  if (settings.temperature) body.temperature = Number(settings.temperature);
  if (settings.limit) body.max_tokens = Number(settings.limit);
  if (settings.reasoning) body.chat_template_kwargs = { enable_thinking: settings.reasoning === "on" };
  return JSON.stringify(body);
}

// Yields the chunks of a streamed chat completion.
export async function* streamChat(messages, signal) {
  const body = requestBody(messages);
  const response = await request("v1/chat/completions", { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", part; !(part = await reader.read()).done; ) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection closed before the reply ended.");
}
