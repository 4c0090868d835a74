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
  return (
    <>
      {text
        .split(/`((?:warren |rabbitmq|--)[^`]+)`/)
        .map((part, index) => (index % 2 ? <code>{part}</code> : part))}
    </>
  );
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

export interface Column<Row> {
  readonly name: string;
  /** In place of the name, in the table's head. */
  readonly heading?: ComponentChildren;
  /** Shown with the name, for figures that are not current. */
  readonly note?: string | undefined;
  /** Text wraps. A number never does. */
  readonly kind?: "text";
  readonly cell: (row: Row) => ComponentChildren;
}

/** The first column names its row. On a narrow screen each row becomes a block, so that no figure is cut off. */
export function Table<Row>(props: {
  label: string;
  columns: readonly Column<Row>[];
  rows: readonly Row[];
}): VNode {
  const { label, columns, rows } = props;
  const [first, ...rest] = columns;
  return (
    <div class="scroll" tabIndex={0} role="group" aria-label={label}>
      <table>
        <thead>
          <tr>
            {columns.map(({ name, heading = name, note, kind = "number" }, index) => (
              <th key={name} scope="col" class={index === 0 ? "text" : kind}>
                {heading}
                {note && <small class="old">{note}</small>}
              </th>
            ))}
          </tr>
        </thead>
        <tbody>
          {rows.map((row) => (
            <tr>
              <th scope="row">{first!.cell(row)}</th>
              {rest.map(({ name, note, kind = "number", cell }) => (
                <td class={note ? `${kind} old` : kind} data-label={note ? `${name}, ${note}` : name}>
                  {cell(row)}
                </td>
              ))}
            </tr>
          ))}
        </tbody>
      </table>
    </div>
  );
}

/** A queue's or a user's name, and its vhost unless that is the default one. */
export function Named({ name, vhost }: { name: string | undefined; vhost: string | undefined }): VNode {
  return (
    <>
      <bdi>{name}</bdi> {vhost !== "/" && <bdi class="tag">{vhost}</bdi>}
    </>
  );
}
