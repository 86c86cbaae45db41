// Fills the banner above Locust's page, and corrects what that page would show wrongly.
import { OFFLINE, everySecond, showStatus } from "./status.js";

const root = document.querySelector("#root");
let target = null;

function correctPage() {
  // Locust's header keeps the last host that was typed, even while the bundled server is tested.
  const label = [...root.querySelectorAll("header p")].find((element) => element.textContent === "Host");
  const host = label?.nextElementSibling;
  if (host && target && host.textContent !== target) {
    host.textContent = target;
    host.ariaLabel = target;
  }
  // These rows would show megabytes in columns of milliseconds. The Server tab has the same figures.
  for (const row of root.querySelectorAll("tbody tr")) {
    row.style.display = row.cells[0]?.textContent === "SERVER" ? "none" : "";
  }
}

// Locust warns about a host without a scheme when the field loses the focus. Such a host is valid here, and the warning
// would move the Start button from under the pointer in the middle of a click.
document.addEventListener("focusout", (event) => event.target.name === "host" && event.stopPropagation(), true);

new MutationObserver(correctPage).observe(root, { childList: true, characterData: true, subtree: true });

everySecond(async () => {
  const news = await fetch("envusers/status").then((reply) => reply.json()).catch(() => null);
  if (!news) return showStatus(OFFLINE);
  if (news.status) showStatus(news.status);
  else document.querySelector("#status").hidden = true;
  // The Edit dialog closes even if the change was refused, so its error would never be seen.
  const hidden = !news.refusal || root.querySelector("form") !== null;
  Object.assign(document.querySelector("#refusal"), { hidden, textContent: `Your last change was refused: ${news.refusal}` });
  target = news.status?.target;
  correctPage();
});
