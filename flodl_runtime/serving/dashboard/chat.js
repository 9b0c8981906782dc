// A conversation through /v1/chat/completions. The key is asked for once it is missed, and lasts as long as the tab.
import { byId, element } from "./dom.js";

const SETTINGS = { stream: true, stream_options: { include_usage: true }, temperature: 0.7, top_p: 0.9 };
const turns = byId("turns");
let history = [];
let underWay = null;

function complain(text) {
  byId("chat-trouble").textContent = text;
  byId("chat-trouble").hidden = !text;
}

function setUnderWay(controller) {
  underWay = controller;
  byId("send").ariaDisabled = Boolean(controller);
  byId("stop").ariaDisabled = !controller;
}

async function* chunks(messages, signal) {
  const key = sessionStorage.getItem("key");
  const response = await fetch("v1/chat/completions", {
    method: "POST",
    headers: { "content-type": "application/json", ...(key ? { authorization: `Bearer ${key}` } : {}) },
    body: JSON.stringify({ model: byId("choice").value || undefined, messages, ...SETTINGS }),
    signal,
  });
  if (response.status === 401) {
    byId("unlock").hidden = false;
    byId("key").focus();
    throw new Error(key ? "That key is wrong." : "");
  }
  if (!response.ok) {
    const body = await response.json().catch(() => null);
    if (body?.error?.code === "context_length_exceeded" && messages.length > 1) {
      throw new Error("This conversation has no room for that message. Start a new chat.");
    }
    throw new Error(body?.error?.message ?? `The controller answered with status ${response.status}.`);
  }
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const frames = (rest + part.value).split("\n\n");
    rest = frames.pop();
    for (const frame of frames.filter((one) => one.startsWith("data: "))) {
      if (frame === "data: [DONE]") return;
      const chunk = JSON.parse(frame.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The answer broke off.");
}

function summary(usage, reason, asked, first) {
  const count = usage.completion_tokens;
  const rate = (1000 * (count - 1)) / Math.max(1, performance.now() - first);
  return [
    `${count} tokens`,
    count > 1 && `${rate.toFixed(1)} a second`,
    `first after ${((first - asked) / 1000).toFixed(2)} s`,
    reason === "length" && "the context is full: start a new chat",
  ].filter(Boolean).join(" · ");
}

async function ask() {
  byId("message").focus();
  const content = byId("message").value.trim();
  if (!content || underWay) return;
  const conversation = history;
  const [text, thought] = [element("p", ""), element("p", "quiet")];
  const [question, answer] = [element("li", "user", element("p", "", content)), element("li", "model", text)];
  const asked = performance.now();
  let first, reason;
  byId("message").value = "";
  complain("");
  turns.append(question, answer);
  byId("log").scrollTop = 0;
  setUnderWay(new AbortController());
  try {
    for await (const { choices, usage } of chunks([...conversation, { role: "user", content }], underWay.signal)) {
      first ??= performance.now();
      reason ??= choices[0]?.finish_reason;
      if (choices[0]?.delta.reasoning) {
        thought.append(choices[0].delta.reasoning);
        if (!thought.isConnected) text.before(thought);
      }
      if (choices[0]?.delta.content) text.append(choices[0].delta.content);
      if (usage) answer.append(element("small", "quiet", summary(usage, reason, asked, first)));
    }
  } catch (error) {
    const stopped = error.name === "AbortError";
    if (!reason) answer.append(element("small", "quiet", stopped ? "Stopped" : "Broke off"));
    if (!stopped) complain(error instanceof TypeError ? "The controller does not answer." : error.message);
  }
  setUnderWay(null);
  if (reason || text.textContent) {
    conversation.push({ role: "user", content }, { role: "assistant", content: text.textContent });
  } else {
    question.remove();
    answer.remove();
    byId("message").value = [content, byId("message").value].filter(Boolean).join("\n");
  }
}

byId("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  ask();
});
byId("message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  ask();
});
byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", byId("key").value.trim());
  byId("unlock").reset();
  byId("unlock").hidden = true;
  ask();
});
byId("stop").addEventListener("click", () => {
  underWay?.abort();
  byId("message").focus();
});
document.addEventListener("serving-again", () => complain(""));
byId("forget").addEventListener("click", () => {
  underWay?.abort();
  history = [];
  turns.replaceChildren();
  complain("");
  byId("message").focus();
});
