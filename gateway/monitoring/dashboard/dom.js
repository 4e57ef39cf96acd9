// Builds the page from nodes and never from markup, so text from a model or a client stays text.

export const byId = (id) => document.getElementById(id);

/** An element, from "tag.class.class". Children that are null, false or "" are left out. */
export function el(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = document.createElement(tag);
  if (classes.length) node.classList.add(...classes);
  node.append(...present(children));
  return node;
}

export function styled(node, style) {
  Object.assign(node.style, style);
  return node;
}

export function attributed(node, attributes) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

/** Gives `parent` these children by changing what differs, so that selected text survives. */
export function show(parent, ...children) {
  const wanted = present(children).map((child) =>
    child instanceof Node ? child : new Text(child),
  );
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
  wanted.forEach((node, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(node);
    else if (old.nodeName !== node.nodeName) old.replaceWith(node);
    else if (node instanceof Element) update(old, node);
    else if (old.data !== node.data) old.data = node.data;
  });
}

function update(old, node) {
  for (const name of new Set([...old.getAttributeNames(), ...node.getAttributeNames()])) {
    const value = node.getAttribute(name);
    if (value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else if (name === "style")
      old.style.cssText = value; // the page's policy bars the attribute
    else old.setAttribute(name, value);
  }
  show(old, ...node.childNodes);
}

/** Each cell carries its heading, which a narrow screen shows beside it. */
export function table(headings, rows) {
  const cell = (content, index) =>
    attributed(el("td", content), { "data-heading": headings[index] });
  return el(
    "table",
    el(
      "thead",
      el(
        "tr",
        headings.map((heading) => el("th", heading)),
      ),
    ),
    el(
      "tbody",
      rows.map((row) => el("tr", row.map(cell))),
    ),
  );
}

/** A bar of parts, each a class and its share of the whole bar. */
export function meter(...parts) {
  const part = ([kind, share]) => styled(el(`i.${kind}`), { width: cssPercent(share) });
  return el("span.meter", parts.map(part));
}

export const cssPercent = (share) => `${(100 * share).toFixed(3)}%`;

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);
