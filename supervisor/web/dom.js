// Builds and updates elements. Strings only ever become text nodes, so an agent's text is never markup.

/** @type {(id: string) => HTMLElement} */
const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<HTMLElementTagNameMap[Tag]>} properties
 * @param {Child[]} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
function element(tag, properties, ...children) {
  const created = Object.assign(document.createElement(tag), properties);
  created.append(.../** @type {(Node | string)[]} */ (children.filter(Boolean)));
  return created;
}

/** @type {(className: string, ...children: Child[]) => HTMLElement} */
const box = (className, ...children) => element("div", { className }, ...children);

/** @type {(href: string, ...children: Child[]) => HTMLElement} */
const link = (href, ...children) => element("a", { href }, ...children);

/**
 * Gives an element the identity by which `update` finds it again.
 * @type {(key: string, fresh: HTMLElement) => HTMLElement}
 */
function keyed(key, fresh) {
  fresh.dataset.key = key;
  return fresh;
}

/** @type {(title: string, ...children: Child[]) => Child} */
const section = (title, ...children) =>
  children.some(Boolean) &&
  keyed(title, element("section", { className: "stack", ariaLabel: title }, element("h2", {}, title), ...children));

/** @type {(title: string, ...children: Child[]) => HTMLElement} */
const folded = (title, ...children) =>
  keyed(title, element("details", {}, element("summary", {}, title), box("stack", ...children)));

/** @type {(className: string, ...children: Child[]) => HTMLElement} */
const scroller = (className, ...children) =>
  element("div", { className: `scroller ${className}`, tabIndex: 0 }, element("pre", {}, ...children));

/** @type {(nodes: Iterable<ChildNode>) => Map<string, ChildNode>} */
function byKey(nodes) {
  const counts = new Map();
  const entries = [...nodes].map((node) => {
    const name = `${node.nodeName} ${node instanceof HTMLElement ? node.dataset.key : ""}`;
    counts.set(name, (counts.get(name) ?? 0) + 1);
    return /** @type {const} */ ([`${name} ${counts.get(name)}`, node]);
  });
  return new Map(entries);
}

/**
 * Gives `parent` these children. It changes only what differs, so that focus, scrolling, half-typed text and selected
 * text outlast a refresh.
 * @type {(parent: Node, children: Iterable<ChildNode>) => void}
 */
function update(parent, children) {
  const [known, wanted] = [byKey(parent.childNodes), byKey(children)];
  for (const [key, old] of known) if (!wanted.has(key)) old.remove();
  let place = parent.firstChild;
  for (const [key, fresh] of wanted) {
    const old = known.get(key);
    if (old) updateNode(old, fresh);
    if (old && old === place) place = old.nextSibling;
    else parent.insertBefore(old ?? fresh, place);
  }
}

/** @type {(old: Node, fresh: Node) => void} */
function updateNode(old, fresh) {
  if (old instanceof HTMLElement && fresh instanceof HTMLElement) {
    // The page's security policy allows no style attribute, and whether a <details> is open is the person's choice.
    const names = [...old.getAttributeNames(), ...fresh.getAttributeNames()].filter(
      (name) => !/^(style|open)$/.test(name),
    );
    for (const name of names.filter((name) => old.getAttribute(name) !== fresh.getAttribute(name))) {
      if (fresh.hasAttribute(name)) old.setAttribute(name, fresh.getAttribute(name) ?? "");
      else old.removeAttribute(name);
    }
    if (old.style.cssText !== fresh.style.cssText) old.style.cssText = fresh.style.cssText;
    Object.assign(old, { onclick: fresh.onclick, onsubmit: fresh.onsubmit });
    update(old, fresh.childNodes);
  } else if (old.textContent !== fresh.textContent) {
    const selection = getSelection();
    if (selection?.isCollapsed !== false || !selection.containsNode(old, true)) old.textContent = fresh.textContent;
  }
}
