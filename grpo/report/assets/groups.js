// The browser of groups: two panes, which start early and late. A run's text only ever becomes text nodes.
"use strict";
if (document.getElementById("collections")) {
  const [search, filter, paired] = ["search", "filter", "paired"].map((id) => document.getElementById(id));
  const collections = JSON.parse(document.getElementById("collections").textContent);
  const pictures = new Map(Object.entries(JSON.parse(document.getElementById("pictures").textContent)));
  // What makes two groups' prompts the same: one question may be asked of many pictures.
  const promptKey = (group) => group && JSON.stringify([group.prompt, group.images]);
  const rewards = (group) => new Set(group.responses.map((one) => one.reward).filter((reward) => reward !== null));
  const filters = {
    all: () => true,
    varied: (group) => rewards(group).size > 1,
    flat: (group) => rewards(group).size === 1,
    cut: (group) => group.responses.some((one) => one.finish === "length"),
    missing: (group) => group.responses.some((one) => one.reward === null && !one.has_no_rewards),
  };

  const element = (tag, className, ...children) => {
    const made = Object.assign(document.createElement(tag), { className });
    made.append(...children);
    return made;
  };
  const significant = (value, digits) =>
    String(Math.abs(value) >= 10 ** digits ? Math.round(value) : Number(value.toPrecision(digits)));
  // Writes one of `values` with three digits, or as many as tell them apart. Past twelve lies the rounding of a sum.
  const figure = (value, values) => {
    if (value === null) return "missing";
    const distinct = (digits) => new Set(values.filter(Number.isFinite).map((one) => significant(one, digits))).size;
    const all = distinct(12);
    let digits = 3;
    while (distinct(digits) < all) digits += 1;
    return significant(value, digits);
  };
  const pattern = () => new RegExp(`(${search.value.replace(/[.*+?^${}()|[\]\\]/g, "\\$&")})`, "i");
  const marked = (text) =>
    search.value ? text.split(pattern()).map((part, index) => (index % 2 ? element("mark", "", part) : part)) : [text];

  const matches = (group) => {
    const sought = pattern();
    const texts = [group.prompt, ...group.responses.flatMap((one) => [one.opening?.prompt ?? "", one.text])];
    const isFound = texts.some((text) => sought.test(text));
    return isFound && filters[filter.value](group);
  };

  const card = (one, group) => {
    const shown = (score) => figure(score(one), group.map(score));
    const figures = one.has_no_rewards ? [] : [element("b", "reward", `reward ${shown((each) => each.reward)}`)];
    if (one.advantage != null && !one.has_no_rewards) {
      const sign = one.advantage > 0 ? "+" : "";
      figures.push(element("span", "advantage", `advantage ${sign}${shown((each) => each.advantage)}`));
    }
    if (one.truth != null) figures.push(element("span", "truth", `truth ${shown((each) => each.truth)}`));
    const notes = Object.keys(one.parts).map((name) => `${name} ${shown((each) => each.parts[name])}`);
    if (one.tokens) notes.push(`${one.tokens} token${one.tokens > 1 ? "s" : ""}`);
    if (one.sequences) notes.push(`${one.sequences} branches`);
    if (one.finish && one.finish !== "stop") notes.push(one.finish === "length" ? "cut off" : one.finish);
    let direction = "";
    if (one.advantage > 0) direction = "up";
    if (one.advantage < 0) direction = "down";
    // An episode has an opening where those of its group did not all begin alike.
    const opening = one.opening ? [...gallery(one.opening), element("pre", "prompt", ...marked(one.opening.prompt))] : [];
    return element(
      "div",
      `response ${direction}`,
      element("div", "figures", ...figures),
      ...opening,
      element("pre", "", ...marked(one.text)),
      ...gallery(one),
      element("div", "quiet", notes.join(" · ")),
    );
  };

  const picture = (digest, index) => {
    const name = `Image ${index + 1}`;
    if (!pictures.has(digest)) return element("span", "quiet", `${name} is not in this page.`);
    return Object.assign(element("img", ""), { src: pictures.get(digest), alt: name });
  };
  const gallery = (part) => (part.images ? [element("div", "pictures", ...part.images.map(picture))] : []);

  class Pane {
    constructor(id, moved) {
      this.part = (selector) => document.querySelector(`#${id} ${selector}`);
      this.choice = this.part("select");
      this.slider = this.part("input[type=range]");
      this.step = this.part(".go input");
      this.choice.onchange = refresh;
      const slid = () => {
        this.step.value = "";
        moved();
      };
      this.slider.oninput = slid;
      this.part(".back").onclick = () => {
        this.slider.stepDown();
        slid();
      };
      this.part(".on").onclick = () => {
        this.slider.stepUp();
        slid();
      };
      this.step.oninput = () => {
        this.goToStep();
        moved();
      };
    }

    get collection() {
      return collections[this.choice.selectedIndex];
    }

    get group() {
      return this.groups[this.slider.value];
    }

    // To the first group of the step that was asked for, or of the nearest step on offer.
    goToStep() {
      if (!this.step.value) return;
      const distances = this.groups.map((group) => Math.abs(group.step - this.step.valueAsNumber));
      this.slider.value = distances.reduce((best, distance, place) => (distance < distances[best] ? place : best), 0);
    }

    offer(groups, place) {
      this.groups = groups;
      this.slider.max = Math.max(groups.length - 1, 0);
      this.slider.value = place;
      const hasSteps = this.collection.groups[0].step != null;
      this.part(".go").hidden = !hasSteps;
      if (!hasSteps) this.step.value = "";
      this.goToStep();
      this.show();
    }

    show() {
      const { group, groups } = this;
      const place = group ? `${Number(this.slider.value) + 1} of ${groups.length}` : "";
      const notes = [place, !this.collection.is_whole && "the page holds a sample of the groups"];
      if (group?.left_out) notes.push(`${group.left_out} responses from the middle of the ranking are not shown`);
      if (group && this.step.value && group.step !== this.step.valueAsNumber) {
        notes.push(`there is no group of step ${this.step.value} here, and this is the nearest`);
      }
      this.part(".title").textContent = group ? group.title : "No group matches.";
      this.part(".place").textContent = notes.filter(Boolean).join(" · ");
      this.part(".pictures").replaceChildren(...(group?.images ?? []).map(picture));
      this.part(".prompt").replaceChildren(...marked(group?.prompt ?? ""));
      const ranked = [...(group?.responses ?? [])].sort((a, b) => (b.reward ?? -Infinity) - (a.reward ?? -Infinity));
      this.part(".responses").replaceChildren(...ranked.map((one) => card(one, ranked)));
    }
  }

  let secondByPrompt; // the second pane's groups, by their prompt
  const twins = (group) => (secondByPrompt.get(promptKey(group)) ?? []).filter((other) => other !== group);

  // Fills the second pane: with the groups that match, or, when paired, with those of the first pane's prompt.
  const follow = () => {
    if (!paired.checked) {
      const groups = second.collection.groups.filter(matches);
      second.offer(groups, groups.length - 1);
      return;
    }
    const groups = twins(first.group);
    const found = groups.findLastIndex(matches);
    second.offer(groups, found < 0 ? groups.length - 1 : found);
  };

  // Fills both panes after a control has changed. A pair is offered if either of its sides matches.
  const refresh = () => {
    secondByPrompt = new Map(second.collection.groups.map((group) => [promptKey(group), []]));
    second.collection.groups.forEach((group) => secondByPrompt.get(promptKey(group)).push(group));
    const foundInSecond = new Set(second.collection.groups.filter(matches).map(promptKey));
    const hasLater = (group) => (secondByPrompt.get(promptKey(group))?.at(-1) ?? group) !== group;
    const pairMatches = (group) => hasLater(group) && (matches(group) || foundInSecond.has(promptKey(group)));
    first.offer(first.collection.groups.filter(paired.checked ? pairMatches : matches), 0);
    follow();
  };

  const first = new Pane("first", () => {
    first.show();
    if (paired.checked) follow();
  });
  const second = new Pane("second", () => second.show());
  if (collections.length > 1 && collections[0].name === `${collections[1].name}: baseline`) {
    second.choice.selectedIndex = 1;
    paired.checked = true;
  }
  for (const control of [search, filter, paired]) control.oninput = refresh;
  refresh();
}
