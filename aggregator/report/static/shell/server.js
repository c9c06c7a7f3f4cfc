// Asks the daemon for what the live page shows.

const PAUSE_MS = 500;
const SILENCE_MS = 5000;
const GIVE_UP_MS = 60_000;
const RETRY_MS = 3000;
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

// Returns `ask(path, version)`, which gives {found}, {error} or, until `onReply` is called, {}.
export function replyCache(onReply) {
  const replies = new Map();
  async function load(id, path) {
    const reply = await get(path);
    if (!replies.has(id)) return;
    replies.set(id, reply);
    if (reply.mayPass) setTimeout(retry, RETRY_MS, id, path);
    onReply();
  }
  // The details, the comparison and the samples can be on show at once.
  function retry(id, path) {
    if ([...replies.keys()].slice(-3).includes(id)) load(id, path);
    else replies.delete(id);
  }
  return (path, version) => {
    const id = `${path} ${version}`;
    const reply = replies.get(id) ?? {};
    if (!replies.delete(id)) load(id, path);
    replies.set(id, reply);
    if (replies.size > KEPT_REPLIES) replies.delete(replies.keys().next().value);
    return reply;
  };
}
