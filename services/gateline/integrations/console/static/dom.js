// Builds DOM nodes and updates the page in place. No string is ever parsed as HTML.

const INVISIBLE_CHARACTERS = /(?!\n)[\p{Cc}\p{Cf}\p{Cs}\p{Zl}\p{Zp}]/gu;
const handlersByElement = new WeakMap();

const escapeInvisible = (text) =>
  text.replace(INVISIBLE_CHARACTERS, (match) => `\\u${match.codePointAt(0).toString(16).padStart(4, "0")}`);

/**
 * Hyperscript: h("p.notice", {role: "status"}, "text", child) creates an element. The attributes are optional.
 * `key` identifies the element across updates, `size` sets the CSS variable --size, and `onNAME` is a listener.
 */
export function h(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  const handlers = {};
  for (const [key, value] of Object.entries(attributes)) {
    if (value == null || value === false) continue;
    if (key.startsWith("on")) handlers[key.slice(2)] = value;
    else if (key === "size") element.style.setProperty("--size", `${Math.min(value, 1) * 100}%`);
    else element.setAttribute(key === "key" ? "data-key" : key, value === true ? "" : value);
  }
  setHandlers(element, handlers);
  for (const child of children.flat(Infinity)) {
    if (child instanceof Node) element.append(child);
    else if (child || child === 0) element.append(escapeInvisible(String(child)));
  }
  return element;
}

const dispatchToHandler = (event) => handlersByElement.get(event.currentTarget)[event.type]?.(event);

function setHandlers(element, handlers) {
  handlersByElement.set(element, handlers);
  for (const type of Object.keys(handlers)) element.addEventListener(type, dispatchToHandler);
}

const getMatchKey = (node) => `${node.nodeName} ${node.dataset?.key ?? node.classList?.[0] ?? ""}`;

/**
 * Makes the children of `element` equal to `children`. Matching nodes are kept, and so are their focus,
 * selection, scroll position and typed text. An element with `data-frozen` is kept whole while its key matches.
 */
export function updateChildren(element, ...children) {
  const candidates = Map.groupBy([...element.childNodes], getMatchKey);
  const nodes = [...h("div", children).childNodes].map((source) => {
    const existing = candidates.get(getMatchKey(source))?.shift();
    if (existing) updateNode(existing, source);
    return existing ?? source;
  });
  for (const unmatched of candidates.values()) for (const node of unmatched) node.remove();
  let position = element.firstChild;
  for (const node of nodes) {
    if (node === position) position = node.nextSibling;
    else element.insertBefore(node, position);
  }
}

function updateNode(node, source) {
  if (node instanceof Text) {
    if (node.data !== source.data) node.data = source.data;
    return;
  }
  if ("frozen" in node.dataset) return;
  const hasNewValue = node.getAttribute("value") !== source.getAttribute("value");
  const selectedValue = source.value;
  for (const name of new Set([...node.getAttributeNames(), ...source.getAttributeNames()])) {
    const value = source.getAttribute(name);
    if (name === "open" || value === node.getAttribute(name)) continue;
    // The content security policy forbids the style attribute, but not the CSS object model.
    if (name === "style") node.style.cssText = source.style.cssText;
    else if (value === null) node.removeAttribute(name);
    else node.setAttribute(name, value);
  }
  setHandlers(node, handlersByElement.get(source));
  updateChildren(node, [...source.childNodes]);
  const isControlled = node instanceof HTMLSelectElement || (node instanceof HTMLInputElement && hasNewValue);
  if (isControlled && node.value !== selectedValue) node.value = selectedValue;
}
