// The Markdown that models write, as DOM nodes. HTML in it stays text, a link must be http, https
// or mailto, and an image becomes a link, so that a reply can make the browser fetch nothing.
import { copyButton, element } from "./dom.js";

const MAX_DEPTH = 12;

// ---- Within a line. Every repetition is bounded, which keeps the time linear. -------------------

const INLINE = new RegExp(
  [
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<ticks>`{1,3})(?<code>[^`].{0,999}?)(?<!`)\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]]{0,300})\]\((?<target>(?:[^\s()]|\([^\s()]{0,99}\)){1,999})(?: "[^"]{0,200}")?\)/,
    /(?<address>https?:\/\/[^\s<>()]{0,999}[^\s<>().,;:!?'"*_])/,
    /(?<stars>\*{2,3}|~~)(?<strong>[^\s*~][^]{0,600}?)(?<![\s\\])\k<stars>(?!\*)/,
    /(?<!\*)\*(?<starred>[^\s*][^]{0,600}?)(?<![\s\\*])\*(?!\*)/,
    /(?<![\p{L}\p{N}_])(?<bars>_{1,3})(?<barred>[^\s_][^]{0,600}?)(?<!\s)\k<bars>(?![\p{L}\p{N}_])/u,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "gu",
);

function link(target, children) {
  if (!/^(https?:\/\/|mailto:)/i.test(target)) return element("span", {}, children);
  return element("a", { href: target, target: "_blank", rel: "noopener noreferrer" }, children);
}

function emphasis(sign, children) {
  if (sign === "~~") return element("del", {}, children);
  const inner = sign.length === 3 ? [element("em", {}, children)] : children;
  return element(sign.length === 1 ? "em" : "strong", {}, inner);
}

function span(found, depth) {
  if (found.escaped) return found.escaped;
  if (found.code) return element("code", {}, [found.code]);
  if (found.address) return link(found.address, [found.address]);
  if (found.target) return link(found.target, inline(found.label || found.target, depth + 1));
  const text = found.strong ?? found.starred ?? found.barred;
  return emphasis(found.stars ?? found.bars ?? "*", inline(text, depth + 1));
}

function inline(text, depth = 0) {
  if (depth > MAX_DEPTH) return [text];
  const nodes = [];
  let at = 0;
  for (const match of text.matchAll(INLINE)) {
    nodes.push(text.slice(at, match.index), span(match.groups, depth));
    at = match.index + match[0].length;
  }
  return [...nodes, text.slice(at)];
}

// ---- Blocks. Each reader returns a node and the line after it, or nothing. ----------------------

const FENCE = /^( *)(`{3,}|~{3,})([^`]*)$/;
const HEADING = /^ {0,3}(#{1,6}) (.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;

const indentOf = (line) => line.search(/[^ ]|$/);
const outdent = (line, most) => line.slice(Math.min(most, indentOf(line)));

function endOfRun(lines, at, belongs) {
  while (at < lines.length && belongs(lines[at], at)) at++;
  return at;
}

function fence(lines, at) {
  const [, indent, sign, language] = lines[at].match(FENCE) ?? [];
  if (!sign) return;
  const closes = (line) => line.trim().startsWith(sign) && /^(`+|~+)$/.test(line.trim());
  const end = endOfRun(lines, at + 1, (line) => !closes(line));
  const code = lines.slice(at + 1, end).map((line) => outdent(line, indent.length)).join("\n");
  const name = element("span", {}, [language.trim()]);
  const caption = element("figcaption", { className: "faint" }, [name, copyButton(() => code)]);
  return [element("figure", {}, [caption, element("pre", {}, [element("code", {}, [code])])]), end + 1];
}

// The page's own headings take the first two levels.
function heading(lines, at) {
  const [, signs, text] = lines[at].match(HEADING) ?? [];
  if (signs) return [element(`h${Math.min(signs.length + 2, 6)}`, {}, inline(text)), at + 1];
}

function rule(lines, at) {
  if (RULE.test(lines[at])) return [element("hr"), at + 1];
}

function quote(lines, at, depth) {
  const end = endOfRun(lines, at, (line) => QUOTE.test(line));
  const inner = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  if (end > at) return [element("blockquote", {}, blocks(inner, depth + 1)), end];
}

function list(lines, at, depth) {
  const [, , start] = lines[at].match(ITEM) ?? [];
  const node = start ? element("ol", { start }) : element("ul");
  for (let item; (item = lines[at]?.match(ITEM)) && !item[2] === !start && !RULE.test(lines[at]); ) {
    const [marker, indent] = item;
    const end = endOfRun(lines, at + 1, (line) => !line.trim() || indentOf(line) > indent.length + 1);
    const rest = lines.slice(at + 1, end).map((line) => outdent(line, marker.length));
    node.append(element("li", {}, blocks([lines[at].slice(marker.length), ...rest], depth + 1)));
    at = end;
  }
  if (node.firstChild) return [node, at];
}

const cells = (line) => line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/).map((cell) => cell.trim());

const isTable = (lines, at) =>
  lines[at].includes("|") &&
  lines[at + 1]?.includes("|") &&
  cells(lines[at + 1]).every((cell) => /^:?-+:?$/.test(cell));

function table(lines, at) {
  if (!isTable(lines, at)) return;
  const side = (cell) => (!cell.endsWith(":") ? "left" : cell.startsWith(":") ? "center" : "right");
  const sides = cells(lines[at + 1]).map(side);
  const cell = (tag) => (text, i) => element(tag, { className: sides[i] ?? "left" }, inline(text));
  const row = (line, tag) => element("tr", {}, cells(line).map(cell(tag)));
  const end = endOfRun(lines, at + 2, (line) => line.includes("|"));
  const body = lines.slice(at + 2, end).map((line) => row(line, "td"));
  return [element("table", {}, [row(lines[at], "th"), ...body]), end];
}

function paragraph(lines, at) {
  const opens = (line) => [FENCE, HEADING, RULE, QUOTE, ITEM].some((start) => start.test(line));
  const end = endOfRun(lines, at + 1, (line, i) => line.trim() && !opens(line) && !isTable(lines, i));
  return [element("p", { dir: "auto" }, inline(lines.slice(at, end).join("\n"))), end];
}

function blocks(lines, depth) {
  const readers = depth < MAX_DEPTH ? [fence, heading, rule, quote, list, table] : [];
  const nodes = [];
  for (let at = 0; (at = endOfRun(lines, at, (line) => !line.trim())) < lines.length; ) {
    let found;
    for (const read of [...readers, paragraph]) found ??= read(lines, at, depth);
    nodes.push(found[0]);
    at = found[1];
  }
  return nodes;
}

export function markdown(text) {
  return blocks(text.split(/\r?\n/), 0);
}
