import ws from "k6/ws";

export const options = {
  scenarios: {
    sessions: { executor: "per-vu-iterations", vus: Number(__ENV.SESSIONS), iterations: 1, maxDuration: "5m" },
  },
};

export default function () {
  const thinkMs = Number(__ENV.THINK_S) * 1000;
  let left = Number(__ENV.TURNS);
  ws.connect(__ENV.URL, (socket) => {
    const step = () => socket.send(JSON.stringify({ type: "step", data: { wait_seconds: Number(__ENV.WAIT_S) } }));
    socket.on("open", () => socket.send(JSON.stringify({ type: "reset", data: {} })));
    socket.on("message", (text) => {
      if (JSON.parse(text).type !== "observation") throw new Error(text);
      if (left-- === 0) socket.send(JSON.stringify({ type: "close" }));
      else if (thinkMs) socket.setTimeout(step, thinkMs);
      else step();
    });
  });
}
