// The Node.js package. node_test.py runs this in a folder where it has left the command's results.
'use strict';

const assert = require('node:assert/strict');
const { spawnSync } = require('node:child_process');
const { once } = require('node:events');
const fs = require('node:fs');
const { test } = require('node:test');
const { inspect } = require('node:util');
const { Worker } = require('node:worker_threads');
const trestle = require('trestle-nn');

const expected = JSON.parse(fs.readFileSync('expected.json'));
const x = trestle.wrap(Float32Array.from(expected.x.flat()), [-1, 6]);
const y = Int32Array.from(expected.y);

function classifier(keys) {
  const layers = [
    { type: 'fully_connected', name: 'hidden', input_shape: [1, 1, 6], unit: 8, activation: 'relu' },
    { type: 'fully_connected', name: 'out', unit: 3, activation: 'softmax' },
  ];
  return new trestle.Model(layers, { loss: 'cross', batch_size: 16, optimizer: { learning_rate: 0.05 }, ...keys });
}

function assertClose(tensor, values) {
  const flat = [values].flat(8);
  assert.equal(tensor.data().length, flat.length);
  tensor.data().forEach((value, i) => assert.ok(Math.abs(value - flat[i]) < 1e-5, `${value} is not ${flat[i]}`));
}

test('a tensor shares a typed array, or copies it', () => {
  for (const Type of [Float32Array, Float64Array, Int32Array, Uint32Array, Int8Array, Uint8Array, BigInt64Array]) {
    const array = new Type(8).subarray(2);
    const [shared, copy] = [trestle.wrap(array, [2, 3]), trestle.tensor(array, [2, 3])];
    shared.set([1, { step: 2 }], 7);
    assert.deepEqual(Array.from(array, Number), [0, 0, 0, 7, 0, 7]);
    assert.deepEqual(copy.data(), new Type(6));
    assert.deepEqual(shared.transpose().get(-1).toList(), [0, 7]);
  }
});

test('shared memory cannot be taken away', () => {
  const array = new Float32Array([1, 2]);
  const shared = trestle.wrap(array);
  try {
    structuredClone(array.buffer, { transfer: [array.buffer] });
  } catch (error) {
    assert.equal(error.name, 'DataCloneError');
  }
  array[0] = 5;
  assert.deepEqual(shared.toList(), [5, 2]);
});

test('ops and gradients are those of NumPy and PyTorch', () => {
  const w = trestle.arange(6).div(10).requireGrad();
  const loss = trestle.tanh(x.matmul(w)).square().mean();
  loss.backward();
  assertClose(loss, expected.loss);
  assertClose(w.grad, expected.gradient);
  assert.equal(trestle.noGrad(() => w.mul(2)).requiresGrad, false);
  assertClose(x.get(x.gt(2)), expected.x.flat().filter((value) => value > 2));
  assert.deepEqual(x.get(null, '...', [0, 2]).shape, [1, 100, 2]);
  assert.deepEqual(trestle.tensor([2n ** 60n, 3], null, 'i64').toList(), [2n ** 60n, 3]);
  assert.deepEqual(trestle.tensor([0.5], null, 'bf16').data(), new Float32Array([0.5]));
  assert.equal(`${trestle.full([2], 1)}`, '[1, 1] f32[2] on cpu');
});

test('a compiled step trains, and tidy frees what it leaves', () => {
  const dense = new trestle.Module('fully_connected', { unit: 3 });
  const cross = new trestle.Module('cross_softmax');
  const adam = new trestle.Descent('adam', { learning_rate: 0.1 });
  let traces = 0;
  const step = trestle.compile((batch, labels) => {
    traces += 1;
    const loss = cross.loss(dense.forward(batch), labels);
    loss.backward();
    adam.step([dense]);
    return loss;
  });
  const next = () => trestle.tidy(() => step(x.mul(1), y).item());
  const [first, used] = [next(), trestle.memoryInUse()];
  for (let i = 0; i < 50; ++i) next();
  assert.ok(next() < first / 2);
  assert.ok(trestle.memoryInUse() <= used);
  assert.ok(traces <= 2);
  assert.deepEqual(trestle.tidy(() => ({ kept: [trestle.ones(1)] })).kept[0].toList(), [1]);
});

test("training and predicting give the command's numbers", async () => {
  const [fromIni, fromLayers] = [await trestle.load('m.ini'), classifier()];
  const histories = await Promise.all([fromIni.fit(), fromLayers.fit({ x, y, epochs: 3, data: { validation_split: 0.2 } })]);
  for (const history of histories) assert.deepEqual(history.map((epoch) => epoch.loss), expected.losses);
  await fromLayers.save('node.safetensors');
  const reopened = await trestle.load('m.ini', { weights: 'node.safetensors' });
  assertClose(await reopened.predict(x), expected.predictions);
  assert.equal((await reopened.evaluate()).accuracy, histories[0][2].valid.accuracy);
  assert.deepEqual((await reopened.weights())['out:weight'].shape, [1, 1, 8, 3]);
});

test('calls run in order, on the values that they were given', async () => {
  const model = await trestle.load('m.safetensors');
  const sample = new Float32Array(6);
  const pending = expected.x.map((row) => (sample.set(row), model.predict(sample)));
  model.dispose();
  assertClose(trestle.concat(await Promise.all(pending)), expected.predictions);
  await assert.rejects(model.predict(sample), /disposed/);
});

test('the event loop runs during training, and a signal stops that', async () => {
  const model = classifier({ save_path: 'stopped.safetensors' });
  const controller = new AbortController();
  const onEpoch = () => void setTimeout(() => controller.abort(new Error('enough')), 5);
  const run = model.fit({ x, y, epochs: 1e9, onEpoch, signal: controller.signal });
  const queued = model.predict(x, { signal: controller.signal });
  await Promise.all([run, queued].map((each) => assert.rejects(each, /enough/)));
  assertClose(await (await trestle.load('stopped.safetensors')).predict(x), (await model.predict(x)).toList());
});

test('a callback may await the model, stop the run or throw', async () => {
  const model = classifier();
  const onEpoch = async (epoch) => {
    assert.deepEqual(await model.evaluate({ x, y }), epoch.valid);
    await assert.rejects(model.fit(), /while fit runs/);
    return epoch.epoch < 2;
  };
  const run = model.fit({ x, y, validation: { x, y }, epochs: 9, onEpoch });
  const after = model.evaluate({ x, y });
  assert.deepEqual((await run).map((epoch) => epoch.epoch), [1, 2]);
  assert.deepEqual(await after, (await run)[1].valid);
  await assert.rejects(model.fit({ x, y, onEpoch: () => null.x }), TypeError);
});

test("generation gives the command's text", async () => {
  const model = await trestle.load('gpt.safetensors');
  let text = '';
  const options = { maxTokens: 12, temperature: 3, topK: 9, topP: 0.9, repetitionPenalty: 1.2, seed: 4 };
  const completion = await model.generate('a', { ...options, onText: (piece) => (text += piece) });
  assert.deepEqual([completion.tokens, text], [expected.tokens, completion.text]);

  let next;
  const onText = async () => {
    await new Promise(setImmediate);
    next ??= model.generate('a', options); // As another request would, while this one waits.
  };
  const first = model.generate('a', { ...options, onText });
  assert.deepEqual([await first, await next], [completion, completion]);
});

test('a process or a worker may end during a run', async () => {
  const start = (then) => `require('trestle-nn').load('m.ini').then((m) => m.fit({ epochs: 1e9, onEpoch() { ${then} } }))`;
  assert.equal(spawnSync(process.execPath, ['-e', start('setTimeout(() => process.exit(7))')]).status, 7);
  const worker = new Worker(start("require('node:worker_threads').parentPort.postMessage(0)"), { eval: true });
  await new Promise((resolve, reject) => worker.once('message', resolve).once('error', reject));
  assert.equal(await worker.terminate(), 1);
});

test('a worker may end in the middle of an op', async () => {
  const start = (code) => new Worker(`const t = require('trestle-nn'); ${code}`, { eval: true });
  assert.deepEqual(await once(start('t.compile(() => process.exit(4))(t.ones(2))'), 'exit'), [4]);
  for (const action of ['t.ones(2).topK(1)', 'try { t.ones(2).sum(3) } catch {}']) {
    for (let turn = 0; turn < 4; ++turn) {
      const say = "if (i === 99) require('node:worker_threads').parentPort.postMessage(0)";
      const worker = start(`for (let i = 0; ; ++i) { ${action}; ${say} }`);
      await once(worker, 'message');
      assert.equal(await worker.terminate(), 1);
    }
  }
});

test('a call that waits for its turn is aborted at once', { timeout: 20000 }, async () => {
  const model = classifier();
  const [run, queued] = [new AbortController(), new AbortController()];
  const fitting = model.fit({ x, y, epochs: 1e9, signal: run.signal });
  const predicting = model.predict(x, { signal: queued.signal });
  queued.abort(new Error('too late'));
  await assert.rejects(predicting, /too late/);
  run.abort();
  await assert.rejects(fitting, { name: 'AbortError' });
});

test('disposing of a model ends its thread', { skip: process.platform !== 'linux' && 'it needs /proc' }, async () => {
  const threads = () => fs.readdirSync('/proc/self/task').length;
  const [before, kept] = [threads(), []];
  for (let i = 0; i < 20; ++i) {
    kept.push(classifier());
    const pending = kept[i].predict(x.get(0));
    if (i % 2) await pending;
    kept[i].dispose();
    await pending;
  }
  assert.ok(threads() < before + 5);
});

test('two copies of the package work side by side', async () => {
  delete require.cache[require.resolve('trestle-nn')];
  const other = require('trestle-nn');
  assert.ok(other.ones(1) instanceof other.Tensor && trestle.ones(1) instanceof trestle.Tensor);
  assert.match(await classifier().summary(), /83 parameters/);
});

test('a tensor acts as JavaScript expects', () => {
  assert.ok(trestle.tensor(0.05) < 0.1);
  assert.equal(trestle.tidy(() => new Map([['a', new Set([trestle.ones(1)])]])).get('a').values().next().value.item(), 1);
  const gone = trestle.ones(1);
  gone.dispose();
  assert.match(inspect({ gone }), /disposed/);
});

test('mistakes are errors', async () => {
  const cycle = [];
  cycle.push(cycle);
  const { InputError } = trestle;
  for (const [action, Type, words] of [
    [() => x.matmul(x), InputError, 'matmul'],
    [() => x.sum('a'), TypeError, 'sum: axis: expected a whole number, not text'],
    [() => x.get({ begin: 1 }), TypeError, "no 'begin'"],
    [() => trestle.tensor(cycle), TypeError, 'nest'],
    [() => trestle.tensor(new Int16Array(1)), TypeError, 'Float32'],
    [() => trestle.wrap([1]), TypeError, 'Float32'],
    [() => trestle.wrap(new Float32Array(5), [2, 3]), InputError, 'reshape'],
    [() => new trestle.Tensor().shape, TypeError, 'expected a tensor'],
    [() => trestle.noGrad(async () => {}), TypeError, 'async'],
    [() => trestle.compile(() => cycle.x.y)(x), TypeError, "'y'"],
    [() => trestle.load('missing.ini'), InputError, 'missing.ini'],
    [() => classifier().fit({ x, y, epoch: 2 }), InputError, "did you mean 'epochs'"],
    [() => classifier().fit({ x: x.div(0), y }), trestle.TrestleError, 'NaN'],
    [() => classifier().evaluate(x, y), TypeError, 'such as { x, y }'],
    [() => classifier().fit(x, y), TypeError, 'such as { x, y }'],
    [() => classifier().classify('a.png', 5), TypeError, 'one object'],
    [() => classifier({ epochs: 'x' }), InputError, 'the setting model.epochs=x'],
    [() => classifier().loadWeights('m.pt', { layout: 'io' }), InputError, 'use out-in'],
    [() => new trestle.Model('m.ini'), TypeError, 'call load'],
    [() => classifier().predict(Promise.resolve(x)), TypeError, 'await'],
    [() => classifier().generate('a', { max_tokens: 1 }), TypeError, "no option 'max_tokens'"],
  ]) {
    await assert.rejects(async () => action(), (error) => error instanceof Type && error.message.includes(words), words);
  }
});

test('the declarations name every function', () => {
  const declarations = fs.readFileSync(require.resolve('trestle-nn').replace(/js$/, 'd.ts'), 'utf8');
  const classes = ['Tensor', 'Model', 'Module', 'Descent', 'Random'].map((name) => trestle[name].prototype);
  for (const name of [trestle, ...classes].flatMap(Object.getOwnPropertyNames)) {
    if (name !== 'constructor') assert.ok(new RegExp(`'${name}'| ${name}[(<:]`).test(declarations), name);
  }
});
