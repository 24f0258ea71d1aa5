// What check.c does, for an ES module in Node: node check.mjs MODULE RUNS KEEPS_INPUTS.
import { readFileSync, writeFileSync } from "node:fs";

const GUARD_BYTES = 256, ARENA_GUARD = 1, INPUT_CHANGED = 4;
const [path, runs, keepsInputs] = process.argv.slice(2);
const model = await (await import(path)).load();
const { buffer, byteOffset, length } = model.arena;
const guards = [byteOffset - GUARD_BYTES, byteOffset + length].map((at) => new Uint8Array(buffer, at, GUARD_BYTES));
const bytesOf = (array) => Buffer.from(array.buffer, array.byteOffset, array.byteLength);
const file = readFileSync("inputs"), written = [];

for (const fill of [0x00, 0xff]) {
  let position = 0;
  model.arena.fill(fill);
  guards.forEach((guard) => guard.fill(0xa5 ^ fill));
  model.reset();
  for (let run = 0; run < runs; ++run) {
    const arrays = model.inputs.map(({ data }) => data.slice());
    for (const array of arrays) position += file.copy(bytesOf(array), 0, position);
    let status = 0, faults = 0, outputs = model.outputs.map(({ data }) => data.slice());
    try {
      outputs = model.run(...arrays);
    } catch (error) {
      if (!(status = error.status)) throw error;
    }
    if (guards.some((guard) => guard.some((byte) => byte !== (0xa5 ^ fill)))) faults |= ARENA_GUARD;
    const isChanged = model.inputs.some(({ data }, at) => !bytesOf(data).equals(bytesOf(arrays[at])));
    if (Number(keepsInputs) && isChanged) faults |= INPUT_CHANGED;
    written.push(Uint32Array.of(status, faults, 0), ...outputs);
  }
}
writeFileSync("outputs", Buffer.concat(written.map(bytesOf)));
