export interface NodeConfig {
  readonly name: string;
  readonly addresses: readonly { host: string; port: number; tls: boolean }[];
  readonly username: string;
  readonly password: string;
  readonly vhost: string;
  readonly management: readonly string[];
}

export interface Health {
  readonly downAfterMs: number;
  readonly holdForMs: number;
}
