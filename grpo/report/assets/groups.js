// The browser of groups: two panes, which start early and late. A run's text only ever becomes text nodes.
"use strict";
if (document.getElementById("collections")) {
  const [search, filter, paired] = ["search", "filter", "paired"].map((id) => document.getElementById(id));
  const collections = JSON.parse(document.getElementById("collections").textContent);
  const rewards = (group) => new Set(group.responses.map((one) => one.reward).filter((reward) => reward !== null));
  const filters = {
    all: () => true,
    varied: (group) => rewards(group).size > 1,
    flat: (group) => rewards(group).size === 1,
    cut: (group) => group.responses.some((one) => one.finish === "length"),
    missing: (group) => group.responses.some((one) => one.reward === null),
  };

  const element = (tag, className, ...children) => {
    const made = Object.assign(document.createElement(tag), { className });
    made.append(...children);
    return made;
  };
  const figure = (value) => (value === null ? "missing" : String(Number(value.toPrecision(3))));
  const pattern = () => new RegExp(`(${search.value.replace(/[.*+?^${}()|[\]\\]/g, "\\$&")})`, "i");
  const marked = (text) =>
    search.value ? text.split(pattern()).map((part, index) => (index % 2 ? element("mark", "", part) : part)) : [text];

  const card = (one) => {
    const figures = [element("b", "reward", `reward ${figure(one.reward)}`)];
    if (one.advantage != null) {
      figures.push(element("span", "advantage", `advantage ${one.advantage > 0 ? "+" : ""}${figure(one.advantage)}`));
    }
    if (one.truth != null) figures.push(element("span", "truth", `truth ${figure(one.truth)}`));
    const notes = Object.entries(one.parts).map(([name, score]) => `${name} ${figure(score)}`);
    if (one.tokens) notes.push(`${one.tokens} token${one.tokens > 1 ? "s" : ""}`);
    if (one.finish && one.finish !== "stop") notes.push(one.finish === "length" ? "cut off" : one.finish);
    return element(
      "div",
      `response ${one.advantage > 0 ? "up" : one.advantage < 0 ? "down" : ""}`,
      element("div", "figures", ...figures),
      element("pre", "", ...marked(one.text)),
      element("div", "quiet", notes.join(" · ")),
    );
  };

  class Pane {
    constructor(id, moved) {
      this.part = (selector) => document.querySelector(`#${id} ${selector}`);
      [this.choice, this.slider] = [this.part("select"), this.part("input")];
      this.choice.onchange = refresh;
      this.slider.oninput = moved;
      this.part(".back").onclick = () => (this.slider.stepDown(), moved());
      this.part(".on").onclick = () => (this.slider.stepUp(), moved());
    }

    get collection() {
      return collections[this.choice.selectedIndex];
    }

    get group() {
      return this.groups[this.slider.value];
    }

    matching() {
      const sought = pattern();
      const found = (group) => sought.test(group.prompt) || group.responses.some((one) => sought.test(one.text));
      return this.collection.groups.filter((group) => filters[filter.value](group) && found(group));
    }

    offer(groups, place) {
      this.groups = groups;
      this.slider.max = Math.max(groups.length - 1, 0);
      this.slider.value = place;
      this.show();
    }

    show() {
      const { group, groups } = this;
      const place = group ? `${Number(this.slider.value) + 1} of ${groups.length}` : "";
      const notes = [place, !this.collection.is_whole && "the page holds a sample of the groups"];
      if (group?.left_out) notes.push(`${group.left_out} more responses are not shown`);
      this.part(".title").textContent = group ? group.title : "No group matches.";
      this.part(".place").textContent = notes.filter(Boolean).join(" · ");
      this.part(".prompt").replaceChildren(...marked(group?.prompt ?? ""));
      const ranked = [...(group?.responses ?? [])].sort((a, b) => (b.reward ?? -Infinity) - (a.reward ?? -Infinity));
      this.part(".responses").replaceChildren(...ranked.map(card));
    }
  }

  const follow = () => {
    const twin = (group) => group.prompt === first.group?.prompt && group !== first.group;
    const groups = paired.checked ? second.collection.groups.filter(twin) : second.matching();
    second.offer(groups, groups.length - 1);
  };

  const refresh = () => {
    const byPrompt = new Map();
    second.collection.groups.forEach((group) => byPrompt.set(group.prompt, group));
    const hasLater = (group) => byPrompt.has(group.prompt) && byPrompt.get(group.prompt) !== group;
    first.offer(first.matching().filter((group) => !paired.checked || hasLater(group)), 0);
    follow();
  };

  const first = new Pane("first", () => (first.show(), paired.checked && follow()));
  const second = new Pane("second", () => second.show());
  if (collections.length > 1 && collections[0].name === `${collections[1].name}: baseline`) {
    [second.choice.selectedIndex, paired.checked] = [1, true];
  }
  for (const control of [search, filter, paired]) control.oninput = refresh;
  refresh();
}
