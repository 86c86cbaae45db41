// Shows a run's status, as envusers/harness/web/status.py describes it. The banner and the live page share this.

const paragraph = (textContent, className = "") => Object.assign(document.createElement("p"), { textContent, className });
let shown = null;

export function showStatus({ tone, badge, headline, sentences = [], findings = [] }) {
  // Drawing the same words again would clear what the reader has selected.
  const words = JSON.stringify([badge, headline, sentences, findings]);
  const box = document.querySelector("#status");
  if (words === shown && !box.hidden) return;
  shown = words;
  Object.assign(box, { className: tone, hidden: false });
  box.querySelector(".badge").textContent = badge;
  box.querySelector("#headline").textContent = headline;
  box.querySelector("#sentences").replaceChildren(
    ...sentences.map((sentence) => paragraph(sentence)),
    ...findings.map(({ tone, label, text }) => {
      const line = paragraph(` ${text}`, `finding ${tone}`);
      line.prepend(Object.assign(document.createElement("b"), { textContent: `${label}:` }));
      return line;
    }),
  );
}

export const OFFLINE = { tone: "invalid", badge: "OFFLINE", headline: "Locust is not answering. It may have exited." };

// Calls `update` once a second for as long as the page is visible.
export async function everySecond(update) {
  try {
    if (!document.hidden) await update();
  } finally {
    setTimeout(() => everySecond(update), 1000);
  }
}
