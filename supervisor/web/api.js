// Talks to the API. The token is kept in localStorage, since a cookie would also go to the host's other ports.

const READ_WITHIN = 8000;
/** Typing at a busy agent's prompt takes up to a minute, and git may take as long. */
const SLOW_WITHIN = 90_000;

class ApiError extends Error {
  /** The HTTP status, or 0 if no answer came. */
  status;

  /**
   * @param {number} status
   * @param {string} message
   */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** @type {(error: unknown) => string} */
const messageOf = (error) => (error instanceof Error ? error.message : String(error));

/** @type {(error: unknown) => number | null} */
const statusOf = (error) => (error instanceof ApiError ? error.status : null);

/** @type {(path: string, options?: { body?: object, signal?: AbortSignal, token?: string }) => Promise<any>} */
async function call(path, { body, signal = AbortSignal.timeout(READ_WITHIN), token = localStorage.token } = {}) {
  const refused = new ApiError(401, "That token was refused.");
  // No header can hold other characters, such as the quotation marks that a phone's keyboard types.
  if (!/^[ -~]+$/.test(token ?? "")) throw refused;
  const request = { headers: { authorization: `Bearer ${token}` }, signal, method: body ? "POST" : "GET" };
  let answer;
  let text;
  try {
    answer = await fetch(`api/v1/${path}`, { ...request, body: body && JSON.stringify(body) });
    text = await answer.text();
  } catch {
    throw new ApiError(0, signal.aborted ? "loopwarden did not answer in time." : "loopwarden cannot be reached.");
  }
  if (answer.status === 401) throw refused;
  if (!answer.headers.get("content-type")?.includes("json")) {
    throw new ApiError(0, `loopwarden cannot be reached: something else answered, with status ${answer.status}.`);
  }
  if (!answer.ok) throw new ApiError(answer.status, JSON.parse(text).error);
  return JSON.parse(text);
}

/** @type {Map<string, Slow>} */
const slowAnswers = new Map();

/**
 * For what is slow to read: returns what is known now, and reads it again in the background when `version` changes.
 * @type {(path: string, version: string) => Slow}
 */
function readInBackground(path, version) {
  const slow = slowAnswers.get(path) ?? { version: null, isReading: false, value: null, problem: null };
  slowAnswers.set(path, slow);
  if (slow.version !== version && !slow.isReading) {
    Object.assign(slow, { version, isReading: true });
    const failure = (/** @type {unknown} */ error) => ({
      problem: messageOf(error),
      version: statusOf(error) ? version : null,
    });
    call(path, { signal: AbortSignal.timeout(SLOW_WITHIN) })
      .then((value) => ({ value, problem: null }), failure)
      .then((result) => {
        Object.assign(slow, result, { isReading: false });
        if (slow.version !== null) redraw();
      });
  }
  return slow;
}
