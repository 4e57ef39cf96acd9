// Markdown as nodes. vendor/markdown-it.js is the browser module of markdown-it 15.2.2, unchanged.

import { el, styled } from "./dom.js";
import MarkdownIt from "./vendor/markdown-it.js";

// HTML, images and links stay as they were written, so that a reply can make the page fetch nothing.
const parser = new MarkdownIt({ html: false }).disable(["image", "link", "autolink", "reference"]);

export const markdown = (text) => nodes(parser.parse(text, {}));

/** The tokens are a flat list, in which one opens each element and another closes it. */
function nodes(tokens) {
  const open = [new DocumentFragment()];
  for (const token of tokens.filter((each) => !each.hidden)) {
    if (token.nesting > 0) open.push(open.at(-1).appendChild(container(token)));
    else if (token.nesting < 0) open.pop();
    else open.at(-1).append(leaf(token));
  }
  return open[0];
}

function container(token) {
  const node = el(token.tag);
  if (token.tag === "ol") node.start = token.attrGet("start") ?? 1;
  return styled(node, { cssText: token.attrGet("style") ?? "" }); // a column's alignment
}

function leaf({ type, tag, content, children }) {
  if (type === "inline") return nodes(children);
  if (type === "fence" || type === "code_block") return el("pre", el("code", content));
  return tag ? el(tag, content) : content;
}
