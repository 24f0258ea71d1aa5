// The model runs in this thread, and gives the same bytes in a browser and in Node.

async function bytesOf(source) {
  if (source instanceof ArrayBuffer || ArrayBuffer.isView(source)) return source;
  const isNode = globalThis.process?.versions?.node;
  if (isNode && !/^(https?|data|blob):/.test(source)) {
    const name = "node:fs/promises"; // in a variable, so that bundlers leave it alone
    return (await import(/* webpackIgnore: true */ /* @vite-ignore */ name)).readFile(source);
  }
  const response = await fetch(source);
  if (!response.ok) throw new Error(`cannot fetch ${source}: ${response.status} ${response.statusText}`);
  return response.arrayBuffer();
}

function check(port, array) {
  const kind = array?.[Symbol.toStringTag]?.replace("Clamped", "");
  if (kind !== port.array || array.length !== port.data.length) {
    const given = kind ? `${kind}(${array.length})` : typeof array;
    throw new TypeError(`the input ${JSON.stringify(port.name)} takes ${port.array}(${port.data.length}), not ${given}`);
  }
}

/** A new instance. `source` is the .wasm file: a URL, a path in Node, or its bytes. By default it lies beside this. */
export async function load(source = WASM) {
  const { module, instance: { exports } } = await WebAssembly.instantiate(await bytesOf(source));
  if (!WebAssembly.Module.customSections(module, MODEL.mark).length) {
    throw new Error("the .wasm file and this module come from different exports");
  }
  const port = ({ offset, length, ...rest }) => ({
    ...rest,
    data: new globalThis[rest.array](exports.memory.buffer, MODEL.arena + offset, length),
  });
  const model = {
    inputs: MODEL.inputs.map(port),
    outputs: MODEL.outputs.map(port),
    arena: new Uint8Array(exports.memory.buffer, MODEL.arena, MODEL.arenaBytes),

    /** Sets the model's state back to its start. */
    reset() {
      exports[MODEL.init](MODEL.arena);
    },

    /** Takes a typed array for each input, or none if their `data` has been filled. Gives copies of the outputs. */
    run(...arrays) {
      if (arrays.length && arrays.length !== model.inputs.length) {
        throw new TypeError(`the model takes ${model.inputs.length} inputs, not ${arrays.length}`);
      }
      arrays.forEach((array, at) => check(model.inputs[at], array));
      const apart = arrays.map((array) => (array.buffer === exports.memory.buffer ? array.slice() : array));
      apart.forEach((array, at) => model.inputs[at].data.set(array));
      const status = exports[MODEL.run](MODEL.arena);
      if (status) throw Object.assign(new Error(MODEL.failures[status - 1]), { status });
      return model.outputs.map((output) => output.data.slice());
    },
  };
  model.reset();
  return model;
}
