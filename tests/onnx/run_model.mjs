// Run an ONNX file in ONNX Runtime: node run_model.mjs MODEL [REPEATS] < columns.json
// Prints the outputs and, with REPEATS, the median seconds of that many more runs.
import { json } from "node:stream/consumers";
import ort from "onnxruntime-node";

const [path, repeats = 0] = process.argv.slice(2);
const session = await ort.InferenceSession.create(path);
const columns = await json(process.stdin);
const feeds = Object.fromEntries(
  session.inputMetadata.map(({ name, type }) => {
    const values = columns[name];
    const data = type === "string" ? values : Float64Array.from(values, (value) => value ?? NaN);
    return [name, new ort.Tensor(type, data, [values.length, 1])];
  }),
);
const results = await session.run(feeds);
const durations = [];
while (durations.length < repeats) {
  const start = performance.now();
  await session.run(feeds);
  durations.push((performance.now() - start) / 1000);
}
const outputs = Object.entries(results).map(([name, { data, dims }]) => [
  name,
  { data: Array.from(data), dims },
]);
console.log(
  JSON.stringify({
    outputs: Object.fromEntries(outputs),
    seconds: durations.toSorted((a, b) => a - b)[durations.length >> 1],
    peakBytes: process.resourceUsage().maxRSS * 1024,
  }),
);
