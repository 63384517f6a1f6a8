// Trains and runs neural networks. The manual is docs/node.md, and index.d.ts has the types.
'use strict';

const { markAsUntransferable } = require('node:worker_threads');

// Not require, whose cache would have two copies of this file, as test runners make them, share one addon.
const addon = { exports: {} };
process.dlopen(addon, require.resolve('./trestle.node'));
const native = addon.exports;

const ops = native.operations;

class TrestleError extends Error {
  name = 'TrestleError';
}
class InputError extends TrestleError {
  name = 'InputError';
}
const makeError = (kind, message) => new ({ type: TypeError, input: InputError }[kind] ?? TrestleError)(message);

// Tensors

/** The tensors made so far in the innermost `tidy`. */
let made = null;

class Tensor {
  constructor() {
    made?.push(this);
  }
  get shape() {
    return ops._shape(this);
  }
  get dtype() {
    return ops._dtype(this);
  }
  get engine() {
    return ops._engine(this);
  }
  get grad() {
    return ops._grad(this);
  }
  get requiresGrad() {
    return ops._requires_grad(this);
  }
  get(...index) {
    return ops._get(this, index);
  }
  set(index, value) {
    ops._set(this, index, value);
  }
  data() {
    return native.toTypedArray(this);
  }
  dispose() {
    native.dispose(this);
  }
  toString() {
    return ops._text(this);
  }
  toJSON() {
    return this.toList();
  }
  [Symbol.for('nodejs.util.inspect.custom')]() {
    return native.isDisposed(this) ? 'a tensor that has been disposed of' : this.toString();
  }
  /** Or `loss < 0.1` would compare with NaN, and always be false. */
  [Symbol.toPrimitive](hint) {
    return hint === 'number' ? Number(this.item()) : this.toString();
  }
}

for (const [name, op] of Object.entries(ops)) {
  if (name.startsWith('_')) continue;
  const camelCase = name.replace(/_(.)/g, (_, letter) => letter.toUpperCase());
  exports[camelCase] = op;
  if (op.isMethod) {
    Tensor.prototype[camelCase] = function (...rest) {
      return op(this, ...rest);
    };
  }
}

// JavaScript cannot tell 1 from 1.0, so plain numbers make f32.
exports.tensor = (values, shape, dtype) => {
  const isTyped = ArrayBuffer.isView(values) || values instanceof Tensor;
  const copy = () => ops.tensor(values, dtype ?? (isTyped ? null : 'f32'));
  return shape ? tidy(() => copy().reshape(shape)) : copy();
};
exports.full = (shape, value, dtype = 'f32') => ops.full(shape, value, dtype);
exports.arange = (start, stop, step, dtype = 'f32') => ops.arange(start, stop, step, dtype);

exports.wrap = (array, shape = [-1]) => {
  if (array?.buffer?.resizable) throw new InputError('a resizable buffer cannot be shared; use tensor() to copy it');
  if (ArrayBuffer.isView(array)) markAsUntransferable(array.buffer);
  return native.wrap(array, shape);
};

function synchronous(result, name) {
  if (result instanceof Promise) throw new TypeError(`${name} cannot take an async function`);
  return result;
}

function tidy(action) {
  const outer = made;
  const own = (made = []);
  const kept = new Set();
  const keep = (value) => {
    if (typeof value !== 'object' || value === null || ArrayBuffer.isView(value) || kept.has(value)) return;
    kept.add(value);
    (value instanceof Map || value instanceof Set ? value : Object.values(value)).forEach((each) => keep(each));
  };
  try {
    const result = synchronous(action(), 'tidy');
    keep(result);
    return result;
  } finally {
    made = outer;
    for (const x of own) kept.has(x) ? outer?.push(x) : x.dispose();
  }
}

function within(scope, action, name) {
  try {
    return synchronous(action(), name);
  } finally {
    ops._leave(scope);
  }
}

exports.tidy = tidy;
exports.noGrad = (action) => within(ops._no_grad(), action, 'noGrad');
exports.engine = (name, action, productDtype) => within(ops._on_engine(name, productDtype), action, 'engine');
exports.compile = (action) => {
  const compilation = ops._compilation();
  return (...tensors) => ops._compiled(compilation, action, tensors);
};

class Random {
  #handle;
  constructor(seed) {
    this.#handle = ops._random(seed);
  }
  uniform(shape, dtype) {
    return ops._uniform(this.#handle, shape, dtype);
  }
  normal(shape, dtype) {
    return ops._normal(this.#handle, shape, dtype);
  }
  integers(low, high, shape) {
    return ops._integers(this.#handle, low, high, shape);
  }
  permutation(count) {
    return ops._permutation(this.#handle, count);
  }
}

const handle = Symbol('handle');

class Module {
  constructor(type, { dtype, seed, ...keys } = {}) {
    this[handle] = ops._module(type, keys, dtype, seed);
  }
  forward(...inputs) {
    return ops._forward(this[handle], inputs);
  }
  loss(x, label) {
    return ops._loss(this[handle], x, label);
  }
  setTraining(training) {
    ops._set_training(this[handle], training);
  }
  weights() {
    return ops._module_weights(this[handle]);
  }
}

class Descent {
  #handle;
  constructor(type, keys) {
    this.#handle = ops._descent(type, keys);
  }
  step(parameters) {
    ops._step(this.#handle, Array.from(parameters, (each) => each?.[handle] ?? each));
  }
  setRateFactor(factor) {
    ops._set_rate_factor(this.#handle, factor);
  }
}

// Models

/** The calls that lanes have not finished, by their numbers. */
const jobs = new Map();
let lastJob = 0;

const createLane = () => Object.assign(native.createLane(), { waiting: 0, inCallback: false, isDisposed: false });

/** The collector would end its threads too, but it cannot see what they cost. */
function closeIfDone(lane) {
  if (lane.isDisposed && lane.waiting === 0) lane.close();
}

async function receive(number, callback, failed, value) {
  const job = jobs.get(number);
  if (callback === null) {
    jobs.delete(number);
    native.keepAlive(jobs.size > 0);
    job.lane.waiting -= 1;
    closeIfDone(job.lane);
    return failed ? job.reject(value) : job.resolve(value);
  }
  let goesOn = false;
  job.lane.inCallback = true;
  try {
    const answer = job.callbacks[callback](...value);
    // Only fit lends the model out. Others' calls, such as a server's next request, must queue.
    job.lane.inCallback = job.name === '_fit';
    goesOn = (await answer) !== false;
  } catch (error) {
    job.thrown.push(error);
  }
  job.lane.inCallback = false;
  job.lane.answer(goesOn);
}

/** The arguments are copied before this returns, so the caller may reuse them at once. */
async function run(lane, name, args, signal) {
  signal?.throwIfAborted();
  const number = ++lastJob;
  const job = { lane, name, thrown: [], callbacks: lane.submit(number, name, args, lane.inCallback) };
  const cancel = () => lane.cancel(number);
  const finished = new Promise((resolve, reject) => jobs.set(number, Object.assign(job, { resolve, reject })));
  lane.waiting += 1;
  native.keepAlive(true);
  signal?.addEventListener('abort', cancel);
  try {
    const result = await finished;
    if (job.thrown.length > 0) throw job.thrown[0];
    return result;
  } catch (error) {
    throw signal?.aborted ? signal.reason : error;
  } finally {
    signal?.removeEventListener('abort', cancel);
  }
}

/** Destructuring would take a tensor or a number for no options at all. */
function optionsOf(name, options = {}) {
  const isData = options instanceof Tensor || Array.isArray(options) || ArrayBuffer.isView(options);
  if (typeof options === 'object' && options !== null && !isData && !(options instanceof Promise)) return options;
  throw new TypeError(`${name} takes its options as one object${isData ? ', such as { x, y }' : ''}`);
}

/** So that a misspelt option is not ignored. */
function refuse(others) {
  const [key] = Object.keys(others);
  if (key !== undefined) throw new TypeError(`there is no option '${key}'`);
}

const opened = Symbol('opened');

class Model {
  #lane;
  #handle;

  constructor(layers, options) {
    if (typeof layers === 'string') throw new TypeError('Model takes an array of layers; to open a file, call load');
    const { optimizer = 'adam', schedule, [opened]: parts, ...settings } = optionsOf('Model', options);
    this.#handle = parts?.handle ?? ops._model(layers, optimizer, schedule, settings);
    this.#lane = parts?.lane ?? createLane();
  }
  #run(name, args, signal) {
    return run(this.#lane, name, [this.#handle, ...args], signal);
  }

  async fit(options) {
    const { x, y, data, validation, onEpoch, onProgress, log, signal, ...keys } = optionsOf('fit', options);
    const train = { ...optionsOf('data', data ?? {}), x, y };
    return this.#run('_fit', [train, validation, keys, onEpoch, onProgress, log], signal);
  }
  async evaluate(options) {
    const { x, y, data, signal, ...others } = optionsOf('evaluate', options);
    refuse(others);
    return this.#run('_evaluate', [{ ...optionsOf('data', data ?? {}), x, y }], signal);
  }
  async predict(x, options) {
    const { signal, ...others } = optionsOf('predict', options);
    refuse(others);
    return this.#run('_predict', [x], signal);
  }
  async classify(files, options) {
    const { top, signal, ...others } = optionsOf('classify', options);
    refuse(others);
    return this.#run('_classify', [files, top], signal);
  }
  async generate(prompt, options) {
    const { maxTokens, temperature, topK, topP, repetitionPenalty, seed, stop, onText, signal, ...others } =
      optionsOf('generate', options);
    refuse(others);
    const args = [prompt, maxTokens, temperature, topK, topP, repetitionPenalty, seed, stop, onText];
    return this.#run('_generate', args, signal);
  }
  async translate(texts, options) {
    const { maxTokens, signal, ...others } = optionsOf('translate', options);
    refuse(others);
    return this.#run('_translate', [texts, maxTokens], signal);
  }
  async save(path, options) {
    const { type, ...others } = optionsOf('save', options);
    refuse(others);
    return this.#run('_save', [path, type]);
  }
  async loadWeights(path, options) {
    const { partial, rename, layout, ...others } = optionsOf('loadWeights', options);
    refuse(others);
    return this.#run('_load_weights', [path, partial, rename, layout]);
  }
  weights() {
    return this.#run('_weights', []);
  }
  setWeight(name, values) {
    return this.#run('_set_weight', [name, values]);
  }
  summary() {
    return this.#run('_summary', []);
  }
  /** Calls that were made earlier still finish. */
  dispose() {
    native.dispose(this.#handle);
    this.#lane.isDisposed = true;
    closeIfDone(this.#lane);
  }
}

exports.load = async (source, options) => {
  const { weights, signal, ...settings } = optionsOf('load', options);
  const lane = createLane();
  let model;
  try {
    model = new Model(null, { [opened]: { lane, handle: await run(lane, '_load', [source, settings], signal) } });
    if (weights !== undefined) await model.loadWeights(weights);
    return model;
  } catch (error) {
    model ? model.dispose() : lane.close();
    throw error;
  }
};

exports.Tensor = Tensor;
exports.Random = Random;
exports.Module = Module;
exports.Descent = Descent;
exports.Model = Model;
exports.TrestleError = TrestleError;
exports.InputError = InputError;

native.start(Tensor, makeError, receive);
exports.version = ops._version();
// A lane must not be at work while the library's statics are destroyed. A run that has a save_path saves.
process.on('exit', native.closeLanes);
