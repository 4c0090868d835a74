/** Calls to the admin API. Paths are relative, so the page also works below a reverse proxy's prefix. */

import { useCallback, useEffect, useRef, useState } from "preact/hooks";

const READ_TIMEOUT_MS = 5000;
/** A drain may wait for a sync of the whole fleet. */
const CHANGE_TIMEOUT_MS = 120_000;
const TOKEN_KEY = "warren-admin-token";

export class ApiError extends Error {
  /** Absent if the proxy did not answer. */
  readonly status: number | undefined;

  constructor(message: string, status?: number) {
    super(message);
    this.status = status;
  }
}

/** It lasts as long as the tab. Not a cookie, which every other port of this host would be sent too. */
export function setToken(token: string): void {
  sessionStorage.setItem(TOKEN_KEY, token.trim().replace(/[^!-~]/g, "?"));
}

export function hasToken(): boolean {
  return sessionStorage.getItem(TOKEN_KEY) !== null;
}

export async function call<T>(method: "GET" | "POST", path: string): Promise<T> {
  const token = sessionStorage.getItem(TOKEN_KEY);
  let response: Response;
  let body: unknown;
  try {
    response = await fetch(`api/${path}`, {
      method,
      headers: token ? { authorization: `Bearer ${token}` } : {},
      signal: AbortSignal.timeout(method === "GET" ? READ_TIMEOUT_MS : CHANGE_TIMEOUT_MS),
    });
    body = await response.json();
  } catch {
    throw new ApiError("the proxy does not answer");
  }
  if (!response.ok) throw new ApiError((body as { error: string }).error, response.status);
  return body as T;
}

export interface Polled<T> {
  /** The last good answer, which stays while calls fail. */
  readonly data?: T | undefined;
  readonly error?: ApiError;
  readonly refresh: () => void;
}

/** Asks again `everyMs` after each answer, and not while the tab is hidden. */
export function usePoll<T>(path: string | undefined, everyMs: number): Polled<T> {
  const [state, setState] = useState<Omit<Polled<T>, "refresh">>({});
  const [round, setRound] = useState(0);
  const timer = useRef<number>(0);
  useEffect(() => {
    if (path === undefined) return setState({});
    let isCurrent = true;
    const poll = async (isFirst: boolean): Promise<void> => {
      if (isFirst || !document.hidden) {
        await call<T>("GET", path).then(
          (data) => isCurrent && setState({ data }),
          (error: ApiError) => isCurrent && setState(({ data }) => ({ data, error })),
        );
      }
      if (isCurrent) timer.current = window.setTimeout(() => void poll(false), everyMs);
    };
    void poll(true);
    return () => {
      isCurrent = false;
      clearTimeout(timer.current);
    };
  }, [path, everyMs, round]);
  return { ...state, refresh: useCallback(() => setRound((last) => last + 1), []) };
}
