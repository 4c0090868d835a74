/** The one door to the X.509 library. It is slow to load, so only issuing and renewing import this file. */

import "reflect-metadata";
import { createPublicKey, type KeyObject, webcrypto, type X509Certificate } from "node:crypto";
import { isIP } from "node:net";
import * as x509 from "@peculiar/x509";
import { UserError } from "../support/errors.ts";
import { SERVER_AUTH } from "./certificate.ts";
import { findRequest } from "./pem.ts";

export { x509 };

/** Who a certificate is for. */
export interface Subject {
  readonly name: x509.Name;
  readonly altNames: readonly x509.JsonGeneralName[];
  /** Whether it may be a server. */
  readonly serves: boolean;
}

export interface Request {
  readonly publicKey: x509.PublicKey;
  readonly name: x509.Name;
  readonly altNames: readonly x509.JsonGeneralName[];
}

const ALT_NAMES_OID = "2.5.29.17";
const MIN_RSA_BITS = 2048;
const CURVES: Readonly<Record<string, { namedCurve: string; hash: string }>> = {
  prime256v1: { namedCurve: "P-256", hash: "SHA-256" },
  secp384r1: { namedCurve: "P-384", hash: "SHA-384" },
  secp521r1: { namedCurve: "P-521", hash: "SHA-512" },
};

/** With no name it is nobody, which asks an issuer for whichever identity it would give. */
export function subjectFor(name: string | undefined, hosts: readonly string[] = []): Subject {
  return {
    name: new x509.Name(name === undefined ? [] : [{ CN: [{ utf8String: name }] }]),
    altNames: hosts.map((value) => ({ type: isIP(value) ? "ip" : "dns", value })),
    serves: hosts.length > 0,
  };
}

export function subjectOf(certificate: X509Certificate): Subject {
  const parsed = new x509.X509Certificate(certificate.toString());
  const purposes = certificate.keyUsage as string[] | undefined;
  const altNames = altNamesIn(parsed.extensions);
  return {
    name: parsed.subjectName,
    altNames,
    serves: purposes?.includes(SERVER_AUTH) ?? altNames.length > 0,
  };
}

function altNamesIn(extensions: readonly x509.Extension[]): x509.JsonGeneralName[] {
  return extensions
    .filter(({ type }) => type === ALT_NAMES_OID)
    .flatMap(({ rawData }) => new x509.SubjectAlternativeNameExtension(rawData).names.toJSON());
}

export function altNamesExtension({ name, altNames }: Subject): x509.Extension[] {
  const isOnlyName = name.toJSON().length === 0;
  return altNames.length === 0 ? [] : [new x509.SubjectAlternativeNameExtension([...altNames], isOnlyName)];
}

function algorithmOf(key: KeyObject): { name: string; hash?: string; namedCurve?: string } {
  const { modulusLength = 0, namedCurve = "" } = key.asymmetricKeyDetails ?? {};
  const type = key.asymmetricKeyType;
  if (type === "ec" && CURVES[namedCurve]) return { name: "ECDSA", ...CURVES[namedCurve] };
  if (type === "rsa" && modulusLength >= MIN_RSA_BITS) return { name: "RSASSA-PKCS1-v1_5", hash: "SHA-256" };
  if (type === "ed25519") return { name: "Ed25519" };
  throw new UserError("the key must be P-256, P-384, P-521, Ed25519, or RSA of 2048 bits or more");
}

export interface Signer {
  readonly keys: webcrypto.CryptoKeyPair;
  readonly signingAlgorithm: { readonly name: string };
}

export async function signerOf(key: KeyObject): Promise<Signer> {
  const { subtle } = webcrypto;
  const algorithm = algorithmOf(key);
  const pkcs8 = key.export({ type: "pkcs8", format: "der" });
  const spki = createPublicKey(key).export({ type: "spki", format: "der" });
  return {
    keys: {
      privateKey: await subtle.importKey("pkcs8", pkcs8, algorithm, false, ["sign"]),
      publicKey: await subtle.importKey("spki", spki, algorithm, true, ["verify"]),
    },
    signingAlgorithm: algorithm,
  };
}

export async function createRequest(key: KeyObject, subject: Subject): Promise<string> {
  const request = await x509.Pkcs10CertificateRequestGenerator.create({
    ...(await signerOf(key)),
    name: subject.name,
    extensions: altNamesExtension(subject),
  });
  return `${request.toString("pem")}\n`;
}

/** Accepts a request only from the holder of a key that is strong enough. */
export async function parseRequest(text: string): Promise<Request> {
  const pem = findRequest(text, "the request");
  try {
    const request = new x509.Pkcs10CertificateRequest(pem);
    const { publicKey, subjectName, extensions } = request;
    algorithmOf(createPublicKey(publicKey.toString("pem")));
    if (!(await request.verify())) throw new UserError("the request is not signed by its own key");
    return { publicKey, name: subjectName, altNames: altNamesIn(extensions) };
  } catch (error) {
    throw error instanceof UserError ? error : new UserError("the request is damaged");
  }
}

/** The names that a request asks for and the subject does not have. */
export function foreignNames(request: Request, subject: Subject): string[] {
  const list = ({ name, altNames }: Request | Subject): string[] => [
    ...name.getField("CN"),
    ...altNames.map(({ value }) => value),
  ];
  const own = new Set(list(subject));
  return list(request).filter((name) => !own.has(name));
}
