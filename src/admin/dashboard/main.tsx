import { type VNode, render } from "preact";
import { useEffect, useState } from "preact/hooks";
import "uplot/dist/uPlot.min.css";
import type { DemoStatus } from "../../dev/demo/demo.ts";
import type { Overview } from "../overview.ts";
import { type ApiError, hasToken, setToken, usePoll } from "./api.ts";
import { Certificates } from "./certificates.tsx";
import { Charts } from "./charts.tsx";
import { DemoPanel } from "./demo.tsx";
import { Drains } from "./drains.tsx";
import { Events } from "./events.tsx";
import { sentence } from "./format.ts";
import { Groups } from "./groups.tsx";
import { Clients, Queues } from "./listings.tsx";
import { Nodes } from "./nodes.tsx";
import { Outsiders } from "./outsiders.tsx";
import { Button } from "./parts.tsx";
import { Proxies } from "./proxies.tsx";
import { Summary } from "./summary.tsx";
import "./theme.css";
import "./layout.css";

const OVERVIEW_EVERY_MS = 1000;
const DEMO_EVERY_MS = 250;
const THEME_KEY = "warren-theme";

function App(): VNode {
  const { data: overview, error, refresh } = usePoll<Overview>("overview", OVERVIEW_EVERY_MS);
  const isDenied = error?.status === 401 || error?.status === 403;
  const [theme, toggleTheme] = useTheme();
  // A link that differs only after its # does not load the page again.
  useEffect(() => addEventListener("hashchange", () => takeLinkedToken() && refresh()), []);
  return (
    <>
      <header class="top">
        <img src="icon.svg" alt="" width={28} height={28} />
        <h1>Warren</h1>
        {overview && <span class="muted">{overview.version}</span>}
        {overview && <code class="address">{overview.url}</code>}
        <Button label={theme === "dark" ? "Light theme" : "Dark theme"} onPress={toggleTheme}>
          {theme === "dark" ? "Light" : "Dark"}
        </Button>
      </header>
      <main>
        {isDenied ? (
          <SignIn error={error} onToken={refresh} />
        ) : (
          <>
            <Summary overview={overview} error={error} />
            {overview && <Panels overview={overview} isStale={!!error} theme={theme} refresh={refresh} />}
          </>
        )}
      </main>
    </>
  );
}

function Panels(props: { overview: Overview; isStale: boolean; theme: string; refresh: () => void }): VNode {
  const { overview, isStale, theme } = props;
  const demo = usePoll<DemoStatus>(overview.demo ? "demo" : undefined, DEMO_EVERY_MS);
  const refresh = (): void => {
    props.refresh();
    demo.refresh();
  };
  return (
    <div class={isStale ? "panels stale" : "panels"}>
      {demo.data && <DemoPanel demo={demo.data} />}
      <Nodes overview={overview} demo={demo.data} refresh={refresh} />
      <Drains nodes={overview.nodes} />
      <Outsiders nodes={overview.nodes} />
      <Charts overview={overview} theme={theme} />
      {overview.groups.length > 0 && <Groups groups={overview.groups} />}
      <Queues overview={overview} />
      <Clients overview={overview} />
      <div class="columns">
        <div>
          <Proxies proxies={overview.proxies} />
          {overview.certificates.length > 0 && <Certificates overview={overview} />}
        </div>
        <Events events={overview.events} />
      </div>
    </div>
  );
}

function SignIn({ error, onToken }: { error: ApiError; onToken: () => void }): VNode {
  const submit = (event: SubmitEvent): void => {
    event.preventDefault();
    setToken(new FormData(event.currentTarget as HTMLFormElement).get("token") as string);
    onToken();
  };
  if (error.status === 403) {
    return (
      <section class="panel sign-in">
        <h2>The dashboard is off</h2>
        <p>{sentence(error.message)}.</p>
      </section>
    );
  }
  return (
    <form class="panel sign-in" onSubmit={submit}>
      <h2>Sign in</h2>
      <label for="token">
        The <code>adminToken</code> from this proxy's config
      </label>
      <input id="token" name="token" type="password" autocomplete="current-password" required autofocus />
      {hasToken() && (
        <p class="problem" role="alert">
          That is not this proxy's token.
        </p>
      )}
      <button class="primary">Sign in</button>
    </form>
  );
}

/** The system's theme, until the user chooses the other. */
function useTheme(): [theme: string, toggle: () => void] {
  const [system] = useState(() => matchMedia("(prefers-color-scheme: dark)"));
  const systemTheme = (): string => (system.matches ? "dark" : "light");
  const current = (): string => localStorage.getItem(THEME_KEY) ?? systemTheme();
  const [theme, setTheme] = useState(current);
  useEffect(() => system.addEventListener("change", () => setTheme(current())), []);
  // Before the children render, since the charts read their colours from the page.
  document.documentElement.dataset["theme"] = theme;
  const toggle = (): void => {
    const next = theme === "dark" ? "light" : "dark";
    if (next === systemTheme()) localStorage.removeItem(THEME_KEY);
    else localStorage.setItem(THEME_KEY, next);
    setTheme(next);
  };
  return [theme, toggle];
}

/** `warren dev` prints a link that carries its token. */
function takeLinkedToken(): boolean {
  const linked = new URLSearchParams(location.hash.slice(1)).get("token");
  if (!linked) return false;
  setToken(linked);
  history.replaceState(null, "", location.pathname);
  return true;
}

takeLinkedToken();
render(<App />, document.body.appendChild(document.createElement("div")));
