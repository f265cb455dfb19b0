// The page makes nodes in one way only, in which a string is always text and never markup.

export const byId = (id) => document.getElementById(id);

export const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

export function element(tag, properties = {}, children = []) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) node.append(child);
  return node;
}

// Leaves alone the children that did not change, and so the reader's selection in them.
export function update(parent, children) {
  children.forEach((child, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(child);
    else if (!old.isEqualNode(child)) old.replaceWith(child);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

// Browsers give the clipboard only to pages from localhost or over HTTPS.
export function copyButton(getText) {
  const button = element("button", { hidden: !navigator.clipboard }, ["Copy"]);
  button.onclick = async () => {
    const copying = navigator.clipboard.writeText(getText());
    button.textContent = await copying.then(() => "Copied", () => "Not allowed");
    setTimeout(() => (button.textContent = "Copy"), 1500);
  };
  return button;
}
