// Fills the banner above Locust's page, adds uploads to its form, and corrects what that page would show wrongly.
import { OFFLINE, everySecond, showStatus } from "./status.js";

const root = document.querySelector("#root");
const refusal = document.querySelector("#refusal");
// The same elements move into each new form, so that a chosen file is kept like the other fields.
const uploads = [...document.querySelector("#envusers template").content.children].map((row) => document.adoptNode(row));
let news = null;
let form = null;
let editedRun = null;

function correctPage() {
  // Locust's header keeps the last host that was typed, even while the bundled server is tested.
  const label = [...root.querySelectorAll("header p")].find((element) => element.textContent === "Host");
  const [host, hosts] = [label?.nextElementSibling, news?.status?.hosts];
  if (host && hosts && host.textContent !== hosts) Object.assign(host, { textContent: hosts, ariaLabel: hosts });
  // These rows would show megabytes in columns of milliseconds. The Server tab has the same figures.
  for (const row of root.querySelectorAll("tbody tr")) {
    row.style.display = row.cells[0]?.textContent === "SERVER" ? "none" : "";
  }
  if (form !== (form = document.querySelector("form:has([name=userCount])")) && form) prepareForm();
}

function prepareForm() {
  const { host, runTime } = form.elements;
  editedRun = host ? null : news?.run;
  if (!host) return;
  host.closest(".MuiFormControl-root").after(...uploads);
  // Locust's page forgets that the host was cleared, and after an edit it forgets the run time.
  if (news?.run) {
    setField(host, news.host);
    setField(runTime, news.run_time);
  }
}

function setField(input, value) {
  // React overrides the element's own setter, and would not notice the change.
  Object.getOwnPropertyDescriptor(HTMLInputElement.prototype, "value").set.call(input, value ?? "");
  input.dispatchEvent(new Event("input", { bubbles: true }));
}

for (const row of uploads) {
  const [, input, remove] = row.children;
  const update = () => {
    remove.hidden = !input.files.length;
  };
  input.addEventListener("change", update);
  remove.addEventListener("click", () => {
    input.value = "";
    update();
  });
  update();
}

// Locust posts only text. This adds the files, and says which run the form was meant for.
const plainFetch = window.fetch;
window.fetch = async (request, ...options) => {
  if (!request.url?.endsWith("/swarm")) return plainFetch(request, ...options);
  const [body, run] = [await request.formData(), editedRun ?? ""];
  for (const input of body.has("host") ? uploads.map((row) => row.querySelector("input")) : []) {
    if (input.files.length) body.set(input.dataset.option, input.files[0]);
  }
  const url = `${request.url}?${new URLSearchParams({ run })}`;
  const message = "the form could not be sent. If a file has changed since you chose it, choose it again";
  const reply = await plainFetch(url, { method: "POST", body }).catch(() => Response.json({ success: false, message }));
  const answer = await reply.clone().json().catch(() => ({}));
  await refresh();
  // The Edit dialog closes even if the change was refused, so its error would never be seen.
  const hidden = body.has("host") || answer.success;
  Object.assign(refusal, { hidden, textContent: `Your change was refused: ${answer.message}` });
  return reply;
};

// Locust warns about a host without a scheme when the field loses the focus. Such a host is valid here, and the warning
// would move the Start button from under the pointer in the middle of a click.
document.addEventListener("focusout", (event) => event.target.name === "host" && event.stopPropagation(), true);

new MutationObserver(correctPage).observe(document.body, { childList: true, characterData: true, subtree: true });

async function refresh() {
  const latest = await plainFetch("envusers/status").then((reply) => reply.json()).catch(() => null);
  if (!latest) return showStatus(OFFLINE);
  // A refusal is about one run while it plays.
  if (latest.run !== news?.run || latest.ended !== news?.ended) refusal.hidden = true;
  news = latest;
  if (news.status) showStatus(news.status);
  else document.querySelector("#status").hidden = true;
  correctPage();
}

correctPage();
everySecond(refresh);
