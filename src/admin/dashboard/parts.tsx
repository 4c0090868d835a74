/** Small pieces that several panels use. */

import type { ComponentChildren, VNode } from "preact";

export type Tone = "good" | "busy" | "warn" | "bad" | "quiet";

export function Panel(props: {
  title: string;
  aside?: ComponentChildren;
  children: ComponentChildren;
}): VNode {
  return (
    <section class="panel" aria-label={props.title}>
      <header>
        <h2>{props.title}</h2>
        {props.aside}
      </header>
      {props.children}
    </section>
  );
}

export function Badge({ tone, children }: { tone: Tone; children: ComponentChildren }): VNode {
  return <span class={`badge ${tone}`}>{children}</span>;
}

export function Swatch({ colour }: { colour: string }): VNode {
  return <span class="swatch" style={{ background: `var(${colour})` }} />;
}

/** The proxy's messages put commands between backticks. */
export function Prose({ text }: { text: string }): VNode {
  return <>{text.split(/`(warren [^`]+)`/).map((part, index) => (index % 2 ? <code>{part}</code> : part))}</>;
}

/** Stays focusable while it cannot be pressed, so that pressing it does not lose the keyboard's place. */
export function Button(props: {
  label: string;
  off?: boolean;
  kind?: string;
  onPress: () => void;
  children: string;
}): VNode {
  const { label, off = false, kind, onPress, children } = props;
  return (
    <button
      type="button"
      class={kind}
      aria-label={label}
      aria-disabled={off}
      onClick={() => off || onPress()}
    >
      {children}
    </button>
  );
}

/** Scrolls by itself, also by keyboard, so that a wide table never widens the page. */
export function Table({ label, children }: { label: string; children: ComponentChildren }): VNode {
  return (
    <div class="scroll" tabIndex={0} role="group" aria-label={label}>
      <table>{children}</table>
    </div>
  );
}
