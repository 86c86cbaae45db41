// k6 makes a JSON call, or a streamed MCP call if the URL ends with /mcp. It parses and checks each reply.
import http from "k6/http";

const url = __ENV.HTTP_URL;
const streamed = JSON.parse(open("streamed_call.json"));
const json = { headers: { "Content-Type": "application/json" } };

export const options = { vus: Number(__ENV.SESSIONS), duration: "5m" };

function step() {
  const reply = http.post(`${url}/step`, JSON.stringify({ action: { wait_seconds: 0 } }), json);
  if (!reply.json().observation) throw new Error(reply.body);
}

function callTool() {
  const reply = http.post(url, JSON.stringify(streamed.message), { headers: streamed.headers });
  const lines = reply.body.split("\n").filter((line) => line.startsWith("data:"));
  if (!lines.map((line) => JSON.parse(line.slice(5))).pop().result) throw new Error(reply.body);
}

const call = url.endsWith("/mcp") ? callTool : step;

export default function () {
  for (let turn = 0; turn < Number(__ENV.TURNS); turn++) call();
}
