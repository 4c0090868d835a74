import { unescape } from "node:querystring";

export interface Parameter {
  readonly vhost: string;
  readonly component: string;
  readonly value?: { readonly "dest-uri"?: string | string[] } | undefined;
}

/** The vhosts that these may publish to. A shovel's destination may be any broker, this one included. */
export function relayedVhosts(parameters: readonly Parameter[]): string[] {
  return parameters.flatMap(({ vhost, component, value }) => {
    if (component !== "shovel") return component.startsWith("federation") ? [vhost] : [];
    const paths = [value?.["dest-uri"] ?? []].flat().map((uri) => /^\w+:\/\/[^/?]*\/([^?]*)/.exec(uri)?.[1]);
    return [vhost, ...paths.map((path) => (path ? unescape(path) : "/"))];
  });
}
