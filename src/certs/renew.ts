/**
 * Gets one certificate and writes it. A single rename makes it current, so no reader and no crash can find a
 * certificate beside the wrong key: a key in its own file is kept, and one that shares the certificate's is new.
 */

import type { KeyObject, X509Certificate } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import type { SecureContextOptions } from "node:tls";
import { UserError } from "../support/errors.ts";
import { generateKey, isAuthorityFile, openAuthority, sign } from "./authority.ts";
import { dateProblem, expiryMs, identityOf, isoTime, lifetimeMsOf, startMs } from "./certificate.ts";
import { createFile, PRIVATE, PUBLIC, readIfPresent, readText, replaceFile } from "./files.ts";
import { askCommand, askEndpoint } from "./issuers.ts";
import { checkChain, type Role, type Trust } from "./material.ts";
import { DEFAULT_LIFETIME_MS, parseLifetimeMs, type RenewOptions } from "./options.ts";
import {
  type Certificates,
  certificatesPem,
  parseCertificates,
  parsePrivateKey,
  privateKeyPem,
} from "./pem.ts";
import { missingName } from "./schedule.ts";
import { createRequest, parseRequest, type Subject, subjectFor, subjectOf } from "./x509.ts";

/** How far the issuer's clock may be ahead, if it does not backdate. */
const MAX_START_WAIT_MS = 5000;
const ANSWER = "the issuer's answer";

/** The certificate to be replaced, which may have expired. */
export interface Held {
  readonly leaf: X509Certificate;
  /** PEM. */
  readonly cert: string;
  readonly key: string;
}

export interface Renewal {
  readonly cert: string;
  readonly key: string;
  /** Verifies the endpoint at `renew.url`. */
  readonly trust: Trust | undefined;
  readonly renew: RenewOptions;
  readonly held: Held | undefined;
  readonly role?: Role | undefined;
  /** Takes an answer that expires no later than the certificate held. */
  readonly force?: boolean | undefined;
  readonly signal: AbortSignal;
}

/** Nothing if the certificate is missing. A damaged one is an error: it may be someone else's file. */
export async function readHeld(certFile: string, keyFile: string): Promise<Held | undefined> {
  const text = await readIfPresent(certFile);
  if (text === undefined) return undefined;
  const certificates = parseCertificates(text, certFile);
  const key = parsePrivateKey(await readText(keyFile), keyFile);
  const leaf = certificates.find((certificate) => certificate.checkPrivateKey(key));
  if (!leaf) throw new UserError(`${certFile}: the certificate does not match the key in ${keyFile}`);
  const chain = [leaf, ...certificates.filter((certificate) => certificate !== leaf)];
  return { leaf, cert: certificatesPem(chain), key: privateKeyPem(key) };
}

export async function renewCertificate(renewal: Renewal): Promise<X509Certificate> {
  const { cert, renew, held, role, force, signal } = renewal;
  const own = [cert, renewal.key].find(isAuthorityFile);
  if (own !== undefined)
    throw new UserError(`${own} is a CA's own file; to replace a CA, make another and rotate`);
  const issue = await issuerOf(renewal);
  const isOneFile = cert === renewal.key;
  const key = isOneFile ? generateKey() : await keyIn(renewal.key, held);
  const answer = parseCertificates(await issue(key), ANSWER);

  const waitMs = startMs(answer[0]) - Date.now();
  if (waitMs > 0 && waitMs <= MAX_START_WAIT_MS) await sleep(waitMs + 10, undefined, { signal });
  const chain = checkChain(answer, key, { source: ANSWER, keySource: "the request", role });
  checkGain(chain, renew, force ? undefined : held);

  signal.throwIfAborted();
  if (isOneFile) await replaceFile(cert, certificatesPem(chain) + privateKeyPem(key), PRIVATE);
  else await replaceFile(cert, certificatesPem(chain), PUBLIC);
  return chain[0];
}

function checkGain([leaf]: Certificates, renew: RenewOptions, held: Held | undefined): void {
  const missing = missingName(leaf, renew);
  if (missing !== undefined) throw new UserError(`${ANSWER}: the certificate is not for ${missing}`);
  if (!held || missingName(held.leaf, renew) !== undefined) return;
  if (identityOf(leaf) !== identityOf(held.leaf)) {
    throw new UserError(`${ANSWER}: the certificate is not for ${identityOf(held.leaf)}`);
  }
  if (expiryMs(leaf) <= expiryMs(held.leaf)) {
    const expiry = isoTime(expiryMs(leaf));
    throw new UserError(
      `${ANSWER}: it expires at ${expiry}, no later than the current one; is the CA expiring?`,
    );
  }
}

/** Written before the issuer is asked, so that processes which share the files agree on one key. */
async function keyIn(file: string, held: Held | undefined): Promise<KeyObject> {
  const text = await readIfPresent(file);
  if (text === undefined) await createFile(file, held?.key ?? privateKeyPem(generateKey()), PRIVATE);
  return parsePrivateKey(text ?? (await readText(file)), file);
}

function wantedSubject({ renew: { name, hosts }, held }: Renewal): Subject {
  const given = subjectFor(name, hosts);
  if (!held || (name !== undefined && name !== identityOf(held.leaf))) return given;
  const current = subjectOf(held.leaf);
  return hosts ? { ...given, name: current.name } : current;
}

/** Fails on what it can before a key is made. */
async function issuerOf(renewal: Renewal): Promise<(key: KeyObject) => Promise<string>> {
  const { renew, held, signal } = renewal;
  const { caDir, command, url, cwd, lifetime } = renew;
  const subject = wantedSubject(renewal);
  if (url !== undefined) {
    const call = { url, signal, ...endpointLogin(renewal) };
    return async (key) => askEndpoint(await createRequest(key, subject), call);
  }

  const name = renew.name ?? (held && identityOf(held.leaf));
  if (name === undefined) throw new UserError("a first certificate needs a name");
  if (command !== undefined) {
    return async (key) => askCommand(await createRequest(key, subject), { command, cwd, name, signal });
  }
  const authority = await openAuthority(caDir!);
  const lifetimeMs =
    parseLifetimeMs(lifetime ?? "") ?? (held ? lifetimeMsOf(held.leaf) : DEFAULT_LIFETIME_MS);
  return async (key) => {
    const { publicKey } = await parseRequest(await createRequest(key, subject));
    return (await sign(authority, publicKey, subject, lifetimeMs)).toString();
  };
}

function endpointLogin({ trust, held, renew: { token } }: Renewal): {
  tls: SecureContextOptions;
  token: string | undefined;
} {
  const tls = trust ? { ca: certificatesPem(trust.certificates) } : {};
  const problem = held ? dateProblem(held.leaf) : "does not exist yet";
  if (held && !problem) return { tls: { ...tls, cert: held.cert, key: held.key }, token: undefined };
  if (token) return { tls, token };
  throw new UserError(
    `the certificate ${problem}, so the issuer needs a token; warren certs token makes one`,
  );
}
