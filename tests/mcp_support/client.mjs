// The official TypeScript client: node client.mjs PACKAGE DIRECTORY URL | COMMAND...
import { createRequire } from "node:module";

const [packageName, packageDirectory, target, ...args] = process.argv.slice(2);
const loadModule = (path) => createRequire(`${packageDirectory}/`)(`@modelcontextprotocol/${packageName}${path}`);
const [{ Client }, { StdioClientTransport }, { StreamableHTTPClientTransport }] = (
  packageName === "sdk" ? ["/client/index.js", "/client/stdio.js", "/client/streamableHttp.js"] : ["", "/stdio", ""]
).map(loadModule);

const headers = { Authorization: `Bearer ${process.env.GATELINE_MCP_TOKEN}` };
const client = new Client({ name: "test", version: "1" });
await client.connect(
  target.startsWith("http:")
    ? new StreamableHTTPClientTransport(new URL(target), { requestInit: { headers } })
    : new StdioClientTransport({ command: target, args, env: process.env }),
);
const { tools } = await client.listTools();
const results = [];
for (const text of ["A", "A", "forbidden"]) {
  results.push(await client.callTool({ name: "write_file", arguments: { text } }));
}
console.log(JSON.stringify({ tools, results }));
await client.close();
