/** All of a proxy's TLS: its two sets of files, and the listener, endpoint and dialer that use them. */

import type { Server } from "node:net";
import type { SecureContextOptions } from "node:tls";
import { isDeepStrictEqual } from "node:util";
import type { RefusalCause } from "../certs/admission.ts";
import { type CertificateSummary, dateProblem, summarize } from "../certs/certificate.ts";
import { Dialer } from "../certs/dialer.ts";
import type { Endpoint } from "../certs/endpoint.ts";
import type { Role } from "../certs/material.ts";
import type { TlsOptions } from "../certs/options.ts";
import { type CertificateEvent, CertificateStore, type StoreStatus } from "../certs/store.ts";
import type { Config, NodeConfig } from "../config/config.ts";
import type { Hub } from "../core/hub.ts";
import { type Address, formatAddress } from "../support/address.ts";
import { UserError } from "../support/errors.ts";
import type { Log } from "../support/log.ts";
import type { Gate } from "./listener.ts";
import type { Port, ProxyProcess } from "./processes/process.ts";
import { type ListenerPolicy, TlsListener } from "./tls-listener.ts";

/** `listener` is the config's `tls`, and `nodes` its `nodeTls`. */
export type CertificateUse = "listener" | "nodes";

export type HttpKey = "admin" | "managementListen";

/** One entry of `/api/certificates`. */
export interface CertificateStatus extends StoreStatus {
  readonly use: CertificateUse;
  /** For the listener, with the number of open connections from each. */
  readonly authorities: readonly (CertificateSummary & { readonly clients?: number })[];
  readonly refused?: Readonly<Record<RefusalCause, number>>;
  readonly selfService?: Readonly<Endpoint["counts"]>;
}

interface Source {
  readonly options: TlsOptions;
  readonly store: CertificateStore;
}

interface Setup {
  readonly config: Config;
  readonly listener: Source | undefined;
  readonly nodes: Source | undefined;
  readonly rules: Pick<ListenerPolicy, "deny" | "logins">;
}

const LOG_LINES = {
  reloaded: ["info", "certificate files reloaded"],
  renewed: ["info", "certificate renewed"],
  "reload-failed": ["error", "certificate files not reloaded; the last good ones stay in use"],
  "renewal-failed": ["error", "certificate not renewed; trying again"],
  expired: ["error", "certificate expired"],
} as const;

export class ProxyTls {
  readonly dialer = new Dialer(() => this.#dialing?.material);
  /** Where the TLS listener is bound, once it is. */
  address: Address | undefined;
  readonly #log: Log;
  #setup!: Setup;
  #dialing: CertificateStore | undefined;
  #listener: TlsListener | undefined;
  #endpoint: Endpoint | undefined;
  #server: Server | undefined;

  private constructor(log: Log) {
    this.#log = log;
  }

  /** Loads or obtains the certificates, and opens no port. */
  static async open(config: Config, log: Log): Promise<ProxyTls> {
    const tls = new ProxyTls(log);
    tls.#setup = await tls.#prepare(config, undefined);
    tls.#dialing = tls.#setup.nodes?.store;
    return tls;
  }

  /** The config's nodes, with the way to reach them. */
  nodesOf({ nodes }: Config): NodeConfig[] {
    return nodes.map((node) => ({ ...node, dialer: this.dialer }));
  }

  async listen(hub: Hub, gate: Gate, process: Pick<ProxyProcess, "listen">): Promise<void> {
    const { tls } = this.#setup.config;
    if (!tls) return;
    const bind = async (port: Port, server: Server, address: Address, what: string): Promise<Address> => {
      const bound = await process.listen(port, server, address);
      server.on("error", (error) => this.#log.error({ err: error }, `${what} cannot accept a connection`));
      this.#log.info({ listen: formatAddress(bound) }, `${what} is open`);
      return bound;
    };
    const policy = (): ListenerPolicy => ({
      ...this.#setup.rules,
      material: this.#setup.listener!.store.material,
    });
    this.#listener = new TlsListener(hub, policy, this.#log);
    this.#server = gate.createServer(this.#listener.serve);
    this.address = await bind("tls.listen", this.#server, tls.listen, "the TLS listener");
    if (!tls.selfService) return;

    const { Endpoint } = await import("../certs/endpoint.ts");
    this.#endpoint = new Endpoint(() => {
      const { caDir, previousCa } = this.#setup.config.tls!.selfService!;
      return { ...policy(), caDir, previousCa };
    }, this.#log);
    await bind(
      "tls.selfService.listen",
      this.#endpoint.server,
      tls.selfService.listen,
      "the self-service endpoint",
    );
  }

  /** Takes the new config only if `applyRest` succeeds too. That may dial nodes, with the new files. */
  async reload(config: Config, applyRest: () => Promise<void>): Promise<void> {
    const before = this.#setup;
    const ports = ({ tls }: Config): unknown => [tls?.listen, tls?.selfService?.listen, tls?.https];
    if (!isDeepStrictEqual(ports(config), ports(before.config))) {
      throw new UserError("changing tls.https, tls.listen or tls.selfService.listen needs a restart");
    }
    const next = await this.#prepare(config, before);
    try {
      this.#dialing = next.nodes?.store;
      await applyRest();
      this.#setup = next;
    } finally {
      this.#dialing = this.#setup.nodes?.store;
      closeUnused(this.#setup === next ? before : next, this.#setup);
      this.#refresh();
    }
  }

  /** The listener's certificate, if `tls.https` says that this address serves it too. */
  httpsFor(key: HttpKey): (() => SecureContextOptions) | undefined {
    if (!this.#setup.config.tls?.https?.includes(key)) return undefined;
    return () => this.#setup.listener!.store.material.options;
  }

  /** The listener's certificate has expired, so no client that verifies it can connect. */
  get expired(): boolean {
    const leaf = this.#setup.listener?.store.material.leaf;
    return leaf !== undefined && dateProblem(leaf) !== undefined;
  }

  status(): CertificateStatus[] {
    const { listener, nodes } = this.#setup;
    const statuses: CertificateStatus[] = [];
    if (listener) {
      const roots = [...(listener.store.material.trust?.roots ?? [])];
      statuses.push({
        use: "listener",
        ...listener.store.status(),
        authorities: roots.map(([id, root]) => ({
          ...summarize(root),
          clients: this.#listener?.clientsOf(id) ?? 0,
        })),
        ...(this.#listener && { refused: this.#listener.refused }),
        ...(this.#endpoint && { selfService: this.#endpoint.counts }),
      });
    }
    if (nodes) statuses.push({ use: "nodes", ...nodes.store.status() });
    return statuses;
  }

  /** Takes no more connections. The files stay usable, for links that finish the work. */
  close(): void {
    this.#server?.close();
    this.#endpoint?.server.close();
    closeUnused(this.#setup, undefined);
  }

  async #prepare(config: Config, before: Setup | undefined): Promise<Setup> {
    const { tls, nodeTls } = config;
    if (tls?.selfService) {
      const { checkIssuer } = await import("../certs/endpoint.ts");
      await checkIssuer(tls.selfService.caDir, tls.selfService.previousCa);
    }
    const own = tls && { cert: tls.cert, key: tls.key, ca: tls.clientCa, renew: tls.renew };
    const rules = { deny: new Set(tls?.deny), logins: new Map(Object.entries(tls?.logins ?? {})) };
    // The listener's first: nodeTls may name the certificate that it has just been issued.
    const listener = own && (await this.#source(own, "listener", before?.listener));
    try {
      return {
        config,
        rules,
        listener,
        nodes: nodeTls && (await this.#source(nodeTls, "nodes", before?.nodes)),
      };
    } catch (error) {
      if (listener !== before?.listener) listener?.store.close();
      throw error;
    }
  }

  async #source(options: TlsOptions, use: CertificateUse, before: Source | undefined): Promise<Source> {
    if (before && isDeepStrictEqual(before.options, options)) {
      await before.store.reload();
      return before;
    }
    const role: Role = use === "listener" ? "server" : "client";
    const store = await CertificateStore.open(options, role);
    store.subscribe((event) => this.#heard(use, event));
    return { options, store };
  }

  #heard(use: CertificateUse, { type, ...fields }: CertificateEvent): void {
    const [level, message] = LOG_LINES[type];
    this.#log[level]({ use, ...fields }, message);
    if (type === "reloaded") this.#refresh();
  }

  #refresh(): void {
    this.#listener?.refresh();
    this.#endpoint?.refresh();
    this.dialer.closeDistrusted();
  }
}

function closeUnused(setup: Setup, kept: Setup | undefined): void {
  for (const use of ["listener", "nodes"] as const) if (setup[use] !== kept?.[use]) setup[use]?.store.close();
}
