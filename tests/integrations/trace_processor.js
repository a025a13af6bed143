// Usage: node trace_processor.js ENGINE_FOLDER TRACE SQL...
// Runs Perfetto's trace processor as its viewer's web worker would. Prints the one string that each query gives.
const fs = require("fs");
const path = require("path");
const vm = require("vm");

const [folder, trace, ...queries] = process.argv.slice(2);
const APPEND = 1, FINALIZE = 2, QUERY = 3;

const varint = (n) => (n < 128 ? [n] : [(n & 127) | 128, ...varint(n >>> 7)]);
const field = (number, data) =>
  Buffer.concat([Buffer.from([...varint((number << 3) | 2), ...varint(data.length)]), data]);

// The values at this path of field numbers in a protobuf message.
function pick(data, number, ...rest) {
  let at = 0;
  const next = () => (data[at] < 128 ? data[at++] : (data[at++] & 127) + 128 * next());
  const found = [];
  while (at < data.length) {
    const tag = next(), size = next();
    if ((tag & 7) !== 2) continue;
    if (tag >> 3 === number) found.push(data.subarray(at, at + size));
    at += size;
  }
  return rest.length ? found.flatMap((each) => pick(each, ...rest)) : found;
}

class XMLHttpRequest {
  status = 200;
  open(method, name) { this.name = name; }
  send() { this.response = fs.readFileSync(path.join(folder, this.name)); }
}
const self = { location: { href: "engine_bundle.js" } };
const worker = vm.createContext({
  self, XMLHttpRequest, WorkerGlobalScope: {}, Uint8Array, TextDecoder, console, performance, crypto, setTimeout,
});
vm.runInContext(fs.readFileSync(path.join(folder, "engine_bundle.js"), "utf8"), worker);

let replies, seq = 0;
const port = { postMessage: (data) => replies.push(data) };

function call(method, argument = Buffer.alloc(0)) {
  replies = [];
  port.onmessage({ data: field(1, Buffer.concat([Buffer.from([8, ...varint(seq++), 16, method]), argument])) });
  const reply = Buffer.concat(replies);
  for (const where of [[5], [201, 2], [203, 2], [212, 1]]) {
    for (const error of pick(reply, 1, ...where)) if (error.length) throw new Error(error.toString());
  }
  return reply;
}

setTimeout(() => {
  self.onmessage({ data: port });
  call(APPEND, field(101, fs.readFileSync(trace)));
  call(FINALIZE);
  for (const sql of queries) {
    const strings = pick(call(QUERY, field(103, field(1, Buffer.from(sql)))), 1, 203, 3, 5);
    console.log(Buffer.concat(strings).toString().replaceAll("\0", ""));
  }
});
