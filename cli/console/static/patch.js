// Updates a DOM subtree in place, which preserves focus, selection, scroll offsets and <details>.

// Old and new siblings are paired by the first of these keys that they share.
const KEY_FUNCTIONS = [
  getExplicitKey,
  (node) => node.outerHTML,
  (node) => {
    const control = node.querySelector?.("a[href], .command");
    return node.getAttribute?.("href") ?? control?.getAttribute("href") ?? control?.textContent;
  },
  (node) => node.nodeName,
];

export function patchRegion(region, source) {
  const focusedElement = region.contains(document.activeElement) ? document.activeElement : null;
  patchNode(region, source);
  if (!focusedElement || focusedElement === document.activeElement) return;
  // The focused element was removed. Keep the position in the tab order.
  const link = [...region.querySelectorAll("a")].find((link) => link.href === focusedElement.href);
  if (!link) region.tabIndex = -1;
  (link ?? region).focus({ preventScroll: true });
}

// Replaces only the characters that differ, because assigning the text collapses a selection.
export function patchText(node, text) {
  const current = node.data;
  if (current === text) return;
  const length = Math.min(current.length, text.length);
  let prefix = 0;
  let suffix = 0;
  while (prefix < length && current[prefix] === text[prefix]) prefix++;
  while (prefix + suffix < length && current.at(-1 - suffix) === text.at(-1 - suffix)) suffix++;
  node.replaceData(prefix, current.length - prefix - suffix, text.slice(prefix, text.length - suffix));
}

function patchNode(node, source) {
  if (node.nodeType !== Node.ELEMENT_NODE) return patchText(node, source.data);
  // A copy button's label is client state.
  if (node.isEqualNode(source) || (node.matches(".copy") && source.matches(".copy"))) return;
  patchAttributes(node, source);
  patchChildren(node, source);
}

function patchAttributes(element, source) {
  for (const name of new Set([...element.getAttributeNames(), ...source.getAttributeNames()])) {
    if (name === "open" || (name === "tabindex" && element === document.activeElement)) continue;
    const value = source.getAttribute(name);
    if (value === null) element.removeAttribute(name);
    else if (value !== element.getAttribute(name)) element.setAttribute(name, value);
  }
}

function patchChildren(parent, source) {
  const sourceNodes = [...source.childNodes];
  const { pairs, unpairedNodes } = pairNodes([...parent.childNodes], sourceNodes);
  for (const node of unpairedNodes) node.remove();
  let cursor = parent.firstChild;
  for (const sourceNode of sourceNodes) {
    const node = pairs.get(sourceNode) ?? sourceNode;
    // Moving a node resets its focus and selection, so detach its predecessors instead.
    while (cursor !== node && node.parentNode === parent && hasFocusOrSelection(node)) {
      cursor = cursor.nextSibling;
      cursor.previousSibling.remove();
    }
    if (node === cursor) cursor = cursor.nextSibling;
    else parent.insertBefore(node, cursor);
    if (node !== sourceNode) patchNode(node, sourceNode);
  }
}

function pairNodes(nodes, sourceNodes) {
  const pairs = new Map();
  const unpairedNodes = new Set(nodes);
  for (const getKey of KEY_FUNCTIONS) {
    const getFullKey = (node) => {
      const key = getKey(node);
      return key ? `${node.nodeName} ${getExplicitKey(node) ?? ""} ${key}` : null;
    };
    const candidates = Map.groupBy(unpairedNodes, getFullKey);
    candidates.delete(null);
    for (const sourceNode of sourceNodes) {
      const node = !pairs.has(sourceNode) && candidates.get(getFullKey(sourceNode))?.shift();
      if (!node) continue;
      pairs.set(sourceNode, node);
      unpairedNodes.delete(node);
    }
  }
  return { pairs, unpairedNodes };
}

function getExplicitKey(node) {
  return node.getAttribute?.("id") ?? node.dataset?.key;
}

function hasFocusOrSelection(node) {
  return node.contains(document.activeElement) || node.contains(getSelection().anchorNode);
}
