// Building and updating the page. Strings only ever become text nodes or attribute values.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else setAttribute(element, name, value);
  }
  element.append(...children.flat().filter(Boolean));
  return element;
}

/** `h("p.note.warn", {id: "x"}, ...children)`. The attributes may be left out. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  return fill(element, rest[0]?.constructor === Object ? rest.shift() : {}, rest);
}

export function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

export function button(label, onclick, kind = "") {
  return h("button", { type: "button", class: kind, onclick }, label);
}

export function setAttribute(element, name, value) {
  if (value === false || value == null) element.removeAttribute(name);
  else element.setAttribute(name, value === true ? "" : value);
}

/** Leaves unchanged text alone, so that a selection in it lasts and it is not announced again. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/**
 * Returns a function that makes the children of `parent` match a list of items.
 * `create(item)` gives `{element, update(item)}`, which is kept for as long as its key is.
 */
export function keyedList(parent, keyOf, create) {
  let views = new Map();
  return (items) => {
    const before = views;
    views = new Map(items.map((item) => [keyOf(item), before.get(keyOf(item)) ?? create(item)]));
    for (const item of items) views.get(keyOf(item)).update(item);
    for (const [key, view] of before) if (!views.has(key)) view.element.remove();
    arrange(
      parent,
      [...views.values()].map((view) => view.element),
    );
    return views;
  };
}

// Moving an element would take the focus from it, so the others are moved around that one.
function arrange(parent, elements) {
  let next = parent.firstChild;
  for (const element of elements) {
    if (element === next || element.contains(document.activeElement)) next = element.nextSibling;
    else parent.insertBefore(element, next);
  }
}
