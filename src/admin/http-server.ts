/** The servers of `admin` and `managementListen`, which speak HTTPS if `tls.https` lists them. */

import { createServer, type RequestListener, type Server, type ServerOptions } from "node:http";
import { createServer as createSecureServer } from "node:https";
import type { SecureContextOptions } from "node:tls";
import { HANDSHAKE_TIMEOUT_MS } from "../certs/admission.ts";

/** Gives the certificate in force, as the same object until it is replaced. */
export type ServerCertificate = () => SecureContextOptions;

/** It asks for no client certificate: browsers and probes have none, and callers log in by other means. */
export function createHttpServer(
  listener: RequestListener,
  certificate: ServerCertificate | undefined,
  options: ServerOptions = {},
): Server {
  if (!certificate) return createServer(options, listener);
  let inUse = certificate();
  const server = createSecureServer(
    { ...options, ...inUse, handshakeTimeout: HANDSHAKE_TIMEOUT_MS },
    listener,
  );
  return server.prependListener("connection", () => {
    if (inUse !== certificate()) server.setSecureContext((inUse = certificate()));
  });
}
