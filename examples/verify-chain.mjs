// Checks an export's hashes, payloads and signatures as docs/reference/audit-format.md describes them.
// Usage: node verify-chain.mjs chain.jsonl [head.json]
import { createHash, createPublicKey, verify } from "node:crypto";
import { createReadStream, readFileSync } from "node:fs";
import { createInterface } from "node:readline";

const computeSha256 = (text) => createHash("sha256").update(text).digest("hex");

function toCanonicalJson(value) {
  if (value === null || typeof value !== "object") return JSON.stringify(value);
  if (Array.isArray(value)) return `[${value.map(toCanonicalJson)}]`;
  const names = Object.keys(value).sort();
  return `{${names.map((name) => `${JSON.stringify(name)}:${toCanonicalJson(value[name])}`)}}`;
}

function encodeUint64(number) {
  const bytes = Buffer.alloc(8);
  bytes.writeBigUInt64LE(BigInt(number));
  return bytes;
}

// Returns the claims of a PASETO v4.public head token. Throws unless one of `keys` signed it.
function verifyHead(token, keys) {
  const [body, footer] = token.split(".").slice(2).map((part) => Buffer.from(part, "base64url"));
  const pieces = [Buffer.from("v4.public."), body.subarray(0, -64), footer, Buffer.alloc(0)];
  const prefixedPieces = pieces.flatMap((piece) => [encodeUint64(piece.length), piece]);
  const message = Buffer.concat([encodeUint64(4), ...prefixedPieces]);
  const isValid = keys.some((paserk) => {
    const key = { kty: "OKP", crv: "Ed25519", x: paserk.slice("k4.public.".length) };
    return verify(null, message, createPublicKey({ key, format: "jwk" }), body.subarray(-64));
  });
  const claims = isValid && JSON.parse(pieces[1]);
  if (claims.aud !== "gateline.head") throw new Error("a head is not signed by a key that the chain names");
  return claims;
}

async function verifyChain(file, anchor) {
  let last = { seq: 0, hash: "0".repeat(64) };
  let head, hashAtAnchor, payloadCount = 0;
  const keys = [], pendingPayloads = new Set(), incompleteOwners = new Set();
  for await (const line of createInterface({ input: createReadStream(file) })) {
    if (!line.trim()) continue;
    const { hash, ...entry } = JSON.parse(line.trim());
    const rejectRecord = (reason) => { throw new Error(`record ${last.seq + 1}: ${reason}`); };
    if (!hash && entry.head) {
      if (last.seq) rejectRecord("the signed head must come first");
      head = entry.head;
    } else if (!hash && entry.payload) {
      if (!entry.payload.endsWith(`/${computeSha256(entry.text)}`)) {
        rejectRecord("a payload does not match its digest");
      }
      pendingPayloads.add(entry.payload);
      payloadCount += 1;
    } else {
      if (computeSha256(toCanonicalJson(entry)) !== hash) rejectRecord("its content does not match its hash");
      if (entry.tenant !== (last.tenant ?? entry.tenant)) rejectRecord("it belongs to another tenant");
      if (entry.seq !== last.seq + 1 || entry.prev !== last.hash) {
        rejectRecord("it does not follow the one before");
      }
      if (entry.type === "tenant_created") keys.push(...entry.head_keys);
      if (entry.type === "head_key_added") keys.push(entry.public);
      if (entry.type === "erased") entry.calls.forEach((call) => incompleteOwners.delete(call));
      const owner = entry.call ?? "policy";
      for (const digest of Object.values(entry.payloads ?? {})) {
        if (!pendingPayloads.delete(`${owner}/${digest}`) && head) incompleteOwners.add(owner);
      }
      if (pendingPayloads.size) rejectRecord("it does not name the payload before it");
      last = { seq: entry.seq, hash, tenant: entry.tenant };
      if (last.seq === anchor?.seq) hashAtAnchor = hash;
    }
  }
  if (!last.seq) throw new Error("there is no record");
  if (pendingPayloads.size) throw new Error("no record names the last payload");
  if (head && verifyHead(head, keys).hash !== last.hash) {
    throw new Error("the chain does not end at its head");
  }
  if (anchor && verifyHead(anchor.token, keys).hash !== hashAtAnchor) {
    throw new Error("the chain does not pass through the anchor: it is cut off or rewritten");
  }
  for (const owner of incompleteOwners) {
    throw new Error(`a payload of ${owner} is gone, and no erasure is recorded`);
  }
  const caveat = anchor ? "" : "; with no anchor, cutting off and rewriting are not ruled out";
  return `ok: ${last.seq} records and ${payloadCount} payloads of ${last.tenant}${caveat}`;
}

try {
  const [file, anchorFile] = process.argv.slice(2);
  if (!file) throw new Error("usage: node verify-chain.mjs chain.jsonl [head.json]");
  console.log(await verifyChain(file, anchorFile && JSON.parse(readFileSync(anchorFile, "utf8").trim())));
} catch (error) {
  console.error(`FAILED: ${error.message.replace(/\p{C}/gu, "?")}`);
  process.exitCode = 1;
}
