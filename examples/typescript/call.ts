// Proposes a call over HTTP, asks for a confirmation if the policy requires one, and waits for the result.
//
//   node call.ts TOOL ARGUMENTS_JSON [IDEMPOTENCY_KEY]
//
// docs/reference/http.md lists the environment variables, and how to generate gateline.d.ts.

import { createInterface } from "node:readline/promises";
import createClient from "openapi-fetch";
import type { components, paths } from "./gateline.d.ts";

type CallResult = components["schemas"]["CallResult"];
type Problem = components["schemas"]["Problem"];

const POLL_SECONDS = 10;

const grant = requireVariable("GATELINE_GRANT");
const client = createClient<paths>({
  baseUrl: process.env.GATELINE_URL ?? "http://127.0.0.1:8470",
  headers: { Authorization: `Bearer ${requireVariable("GATELINE_SECRET")}` },
});

function requireVariable(name: string): string {
  const value = process.env[name];
  if (!value) throw new Error(`the environment variable ${name} is not set`);
  return value;
}

/** A refused call is a result. An error means that the request itself failed. */
function unwrapResult(reply: { data?: CallResult; error?: Problem; response: Response }): CallResult {
  if (reply.data) return reply.data;
  throw new Error(`HTTP ${reply.response.status}: ${reply.error?.error}`);
}

/** The answer must come from the person, never from the model. */
async function askPerson(prompt: string): Promise<boolean> {
  using terminal = createInterface({ input: process.stdin, output: process.stderr });
  return (await terminal.question(`${prompt}\n[y/N] `)).trim().toLowerCase() === "y";
}

async function callTool(tool: string, toolArguments: Record<string, unknown>, key?: string): Promise<CallResult> {
  let result = unwrapResult(
    await client.POST("/v1/calls", {
      params: { header: { "Idempotency-Key": key } },
      body: { grant, tool, arguments: toolArguments },
    }),
  );
  const path = { call_id: result.id };
  while (result.status === "PENDING" || result.status === "APPROVAL_REQUIRED") {
    if (result.confirmation) {
      // The digest binds the answer to the content that the person saw.
      const { prompt, digest } = result.confirmation;
      const body = { grant, digest, accept: await askPerson(prompt) };
      result = unwrapResult(await client.POST("/v1/calls/{call_id}/confirm", { params: { path }, body }));
    } else {
      console.error(`waiting for call ${result.id}: ${result.status}`);
      const params = { path, query: { wait: POLL_SECONDS } };
      result = unwrapResult(await client.GET("/v1/calls/{call_id}", { params }));
    }
  }
  return result;
}

const [tool, argumentsJson, key] = process.argv.slice(2);
if (!tool || !argumentsJson) throw new Error("usage: node call.ts TOOL ARGUMENTS_JSON [IDEMPOTENCY_KEY]");
const result = await callTool(tool, JSON.parse(argumentsJson), key);
console.log(result.for_model);
process.exitCode = result.status === "OK" ? 0 : 1;
