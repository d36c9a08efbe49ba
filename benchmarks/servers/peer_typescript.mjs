// The official TypeScript SDK on node:http. Its handler makes a server for each request.
import { createServer } from "node:http";
import { toNodeHandler } from "@modelcontextprotocol/node";
import { createMcpHandler, McpServer } from "@modelcontextprotocol/server";
import { z } from "zod";

const row = z.object({ id: z.int(), name: z.string(), score: z.number(), active: z.boolean() });
const rows = Array.from({ length: 1000 }, (_, id) => (
  { id, name: `row ${id}`, score: id + 0.5, active: id % 2 === 0 }
));

// Schemas are built once, outside the factory.
const tools = {
  add: [
    { inputSchema: z.object({ a: z.int(), b: z.int() }), outputSchema: z.int() },
    async ({ a, b }) => result(a + b),
  ],
  rows: [{ outputSchema: z.object({ rows: z.array(row) }) }, async () => result({ rows })],
};

function result(value) {
  return { content: [{ type: "text", text: JSON.stringify(value) }], structuredContent: value };
}

const name = process.env.BENCH_WORK;
const handle = toNodeHandler(createMcpHandler(() => {
  const server = new McpServer({ name: "bench", version: "1.0.0" });
  server.registerTool(name, ...tools[name]);
  return server;
}, { responseMode: "json", legacy: "reject", keepAliveMs: 0 }));

// Handing over a parsed body spares the SDK its web streams.
createServer({ keepAliveTimeout: 0 }, (request, response) => {
  const chunks = [];
  request.on("data", (chunk) => chunks.push(chunk));
  request.on("end", () => handle(request, response, JSON.parse(Buffer.concat(chunks))));
}).listen(Number(process.argv[2]), "127.0.0.1");
