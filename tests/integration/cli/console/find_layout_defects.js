// Returns a description of each layout defect on the page. `minTargetSize` is in CSS pixels.
(minTargetSize) => {
  const defects = [];
  const report = (defect, node) => defects.push(`${defect}: ${node.textContent.trim().slice(0, 60) || node.outerHTML}`);
  const viewportWidth = document.documentElement.clientWidth;
  const isForScreenReaders = (element) =>
    element && (getComputedStyle(element).clipPath !== "none" || isForScreenReaders(element.parentElement));
  for (const details of document.querySelectorAll("details")) details.open = true;
  if (document.documentElement.scrollWidth > viewportWidth) defects.push("the page scrolls horizontally");

  for (const element of document.body.querySelectorAll("*")) {
    if (isForScreenReaders(element)) continue;
    if (!element.checkVisibility()) {
      if (element.matches("td, th") && element.textContent.trim()) report("hidden cell", element);
      continue;
    }
    const box = element.getBoundingClientRect();
    if (element.matches("a, button, input, select, summary") && Math.min(box.width, box.height) < minTargetSize) {
      report(`touch target of ${box.width} by ${box.height} px`, element);
    }
    if (element.matches("svg, svg *, input, select, option")) continue;
    if (element.clientWidth && element.scrollWidth > element.clientWidth + 1) report("overflow", element);
    if (element.matches("tbody td:not([colspan], [data-label])") && element.textContent.trim()) {
      report("cell without a label", element);
    }
    for (const node of element.childNodes) {
      if (node.nodeType !== Node.TEXT_NODE || element.closest("code, .bytes")) continue;
      for (const amount of node.data.matchAll(/−?\d[\d,]*[.,]\d+/g)) {
        const range = new Range();
        range.setStart(node, amount.index);
        range.setEnd(node, amount.index + amount[0].length);
        if (new Set([...range.getClientRects()].map((line) => line.top)).size > 1) report("split amount", node);
      }
      if (/\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(?! UTC)/.test(node.data)) report("time without a zone", node);
      if (node.data.includes("\\u200d")) report("escaped emoji", node);
    }
  }
  return defects;
}
