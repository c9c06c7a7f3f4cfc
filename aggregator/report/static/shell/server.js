// Asks the daemon for what the live page shows.

const PAUSE_MS = 500;
const SILENCE_MS = 5000;
const GIVE_UP_MS = 60_000;
const RETRY_MS = 3000;
const REST_PER_MS = 5;
const KEPT_REPLIES = 24;

// A proxy may serve the page at /prefix, with no slash after it.
const base = location.href.replace(/\/?([?#].*)?$/, "/");

async function get(path, signal) {
  try {
    const response = await fetch(base + path, { signal });
    if (response.ok) return { found: await response.json() };
    const isOurs = response.headers.get("Content-Type")?.startsWith("text/plain");
    const status = `The server answered with status ${response.status}.`;
    const mayPass = response.status >= 502;
    return { error: (isOurs && (await response.text())) || status, mayPass };
  } catch {
    return { error: "The daemon cannot be reached.", mayPass: true };
  }
}

// Calls `onChanges` with each reply of api/changes, and `onProblem` when there is none.
export async function follow(onChanges, onProblem) {
  let query = "";
  for (;;) {
    const silence = setTimeout(onProblem, SILENCE_MS, "The daemon does not answer.");
    const { found, error } = await get(`api/changes${query}`, AbortSignal.timeout(GIVE_UP_MS));
    clearTimeout(silence);
    if (found) query = `?${new URLSearchParams({ since: found.token })}`;
    // In a task of its own, so that a fault in drawing does not end the loop.
    setTimeout(() => (found ? onChanges(found) : onProblem(error)));
    await new Promise((resolve) => setTimeout(resolve, PAUSE_MS));
  }
}

// A slow answer is asked for again less often.
const pauseAfter = (began) => Math.max(RETRY_MS, REST_PER_MS * (Date.now() - began));

// Returns `ask(path, version)`, which gives {found}, {error} or, until `onReply` is called, {}.
// What may pass, as damage may, is asked for again for as long as it is on show.
export function replyCache(onReply) {
  const replies = new Map();
  async function load(id, path) {
    const [began, reply] = [Date.now(), await get(path)];
    if (!replies.has(id)) return;
    replies.set(id, reply);
    if (reply.mayPass || reply.found?.damage)
      setTimeout(() => onReply(Object.assign(reply, { isDue: true })), pauseAfter(began));
    onReply();
  }
  return (path, version) => {
    const id = `${path} ${version}`;
    const reply = replies.get(id) ?? {};
    if (!replies.delete(id) || reply.isDue) load(id, path);
    replies.set(id, Object.assign(reply, { isDue: false }));
    if (replies.size > KEPT_REPLIES) replies.delete(replies.keys().next().value);
    return reply;
  };
}

// The same for what keeps changing. It asks for one thing at a time, with a rest before a newer
// version, and meanwhile gives the last reply with `isBehind`.
export function renewing(onReply) {
  const replies = new Map();
  let isBusy = false;
  async function load(path, version) {
    isBusy = true;
    const began = Date.now();
    const reply = { ...(await get(path)), version, isResting: true };
    reply.mayPass ||= reply.found?.table?.damage;
    const rest = reply.mayPass ? pauseAfter(began) : RETRY_MS;
    replies.set(path, reply);
    isBusy = false;
    setTimeout(() => onReply(Object.assign(reply, { isResting: false })), rest);
    onReply();
  }
  return (path, version) => {
    const reply = replies.get(path) ?? {};
    const isBehind = reply.version !== version;
    if ((isBehind || reply.mayPass) && !isBusy && !reply.isResting) load(path, version);
    return { ...reply, isBehind };
  };
}
