"use strict";

// The list: an address holds only the filters that are set, and a recent time is shown by its age.
const search = document.querySelector("form[role=search]");
if (search) {
  search.addEventListener("formdata", ({ formData }) => {
    for (const name of new Set(formData.keys())) if (!formData.getAll(name).some(Boolean)) formData.delete(name);
  });
  search.elements.failed.addEventListener("change", () => search.requestSubmit());
  if (matchMedia("(min-width: 48rem)").matches) search.querySelector("details").open = true;
  const ages = new Intl.RelativeTimeFormat("en", { style: "short" });
  for (const time of document.querySelectorAll("time")) {
    const minutes = Math.floor((Date.now() - Date.parse(time.dateTime)) / 60000);
    if (minutes < 0 || minutes >= 1440) time.textContent = time.dateTime.slice(0, 10);
    else if (minutes >= 60) time.textContent = ages.format(-Math.floor(minutes / 60), "hour");
    else time.textContent = minutes ? ages.format(-minutes, "minute") : "just now";
  }
}

// A run: a link to a place on another of its pages leads there.
function goToTarget() {
  const anchor = location.hash.slice(1), query = new URLSearchParams(location.search), at = query.get("at");
  if (!anchor && /^\d+$/.test(at)) return document.getElementById(`m${at}`)?.scrollIntoView();
  if (!/^[mrs]\d+/.test(anchor) || document.getElementById(anchor) || at === anchor) return;
  query.set("at", anchor);
  location.replace(`?${query}#${anchor}`);
}

// Changes only what differs, so that the selection, the focus and what is open all stay.
function update(shown, fresh) {
  if (shown.isEqualNode(fresh)) return;
  if (shown.nodeType !== Node.ELEMENT_NODE || shown.nodeName !== fresh.nodeName || shown.id !== fresh.id) {
    return shown.replaceWith(fresh);
  }
  for (const name of shown.getAttributeNames()) if (!fresh.hasAttribute(name)) shown.removeAttribute(name);
  for (const { name, value } of fresh.attributes) shown.setAttribute(name, value);
  const before = [...shown.childNodes], after = [...fresh.childNodes];
  after.forEach((node, index) => (before[index] ? update(before[index], node) : shown.append(node)));
  before.slice(after.length).forEach((node) => node.remove());
}

function show(fresh) {
  const root = document.documentElement, next = fresh.querySelector("a[rel=next]");
  const isFollowing = root.scrollHeight - scrollY - innerHeight < 80 && !document.querySelector("a[rel=next]");
  if (isFollowing && next) {
    history.replaceState(null, "", next.nextElementSibling.getAttribute("href"));
    return location.reload();
  }
  for (const part of ["header", "main"]) update(document.querySelector(part), fresh.querySelector(part));
  if (isFollowing) scrollTo(0, root.scrollHeight);
}

async function follow(live) {
  for (let pause = 400; ; ) {
    await new Promise((resume) => setTimeout(resume, pause));
    if (document.hidden) continue;
    const began = performance.now(), headers = { "If-None-Match": live.dataset.stamp };
    const response = await fetch(live.dataset.address, { headers }).catch(() => null);
    const html = response?.ok ? await response.text().catch(() => null) : null;
    const isLost = !html && response?.status !== 304, isGone = response?.status === 404;
    const status = isGone ? "Deleted" : isLost ? "Not connected" : "Live";
    if (live.textContent !== status) live.textContent = status;
    live.classList.toggle("lost", isLost);
    if (isGone) {
      document.querySelector("header").replaceChildren("This conversation has been deleted.");
      return document.querySelector("main").replaceChildren();
    }
    if (html) {
      const fresh = new DOMParser().parseFromString(html, "text/html");
      live.dataset.stamp = fresh.getElementById("live").dataset.stamp;
      show(fresh);
    }
    // A long run takes longer to ask about, and so is asked about less often.
    pause = isLost ? 3000 : Math.min(3000, Math.max(400, 4 * (performance.now() - began)));
  }
}

const live = document.getElementById("live");
if (live) {
  addEventListener("hashchange", goToTarget);
  goToTarget();
  follow(live);
}
