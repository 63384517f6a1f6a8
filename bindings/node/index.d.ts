// The types of index.js. The manual is docs/node.md.

declare namespace trestle {
  type DType =
    | 'f32' | 'f64' | 'f16' | 'bf16' | 'i64' | 'i32' | 'u32' | 'i8' | 'u8' | 'bool' | 'f8e4m3'
    | 'f8e5m2' | 'f4e2m1' | 'i2' | 'u2' | 'u1';
  type TypedArray =
    | Float32Array | Float64Array | BigInt64Array | Int32Array | Uint32Array | Int8Array | Uint8Array
    | Uint8ClampedArray;
  type Operand = Tensor | TypedArray | number | bigint | boolean | readonly Operand[];
  type Shape = number | readonly number[];
  type Nested = number | bigint | boolean | Nested[];
  /** A position, a slice, null for a new axis, '...' for all other axes, positions, or a mask. */
  type Index = Operand | { start?: number; stop?: number; step?: number } | null | '...';
  type Setting = string | number | boolean | undefined | readonly Setting[];
  /** The keys of a section of an INI file, as they are spelt there. */
  type Keys = { readonly [key: string]: Setting };
  /** Options, and any keys besides. */
  type WithKeys<Options> = Options & { readonly [key: string]: unknown };

  type Unary =
    | 'square' | 'cube' | 'abs' | 'sign' | 'relu' | 'floor' | 'ceil' | 'round' | 'sqrt' | 'cbrt' | 'exp'
    | 'expm1' | 'log' | 'log1p' | 'log2' | 'log10' | 'sin' | 'cos' | 'tan' | 'cot' | 'asin' | 'acos'
    | 'atan' | 'acot' | 'tanh' | 'sigmoid' | 'erf' | 'neg' | 'copy' | 'softmax' | 'contiguous' | 'isNan'
    | 'logicalNot' | 'zerosLike' | 'onesLike' | 'detach';
  type Binary =
    | 'add' | 'sub' | 'mul' | 'div' | 'pow' | 'maximum' | 'minimum' | 'eq' | 'ne' | 'lt' | 'le' | 'gt'
    | 'ge' | 'logicalAnd' | 'logicalOr' | 'logicalXor' | 'matmul';
  type Reduction = 'sum' | 'mean' | 'max' | 'min';

  /** Each is a method of tensors, and also a function that takes the tensor first. */
  interface Ops
    extends Record<Unary, () => Tensor>,
      Record<Binary, (y: Operand) => Tensor>,
      Record<Reduction, (axis?: Shape | null, keepdims?: boolean) => Tensor> {
    var(axis?: Shape | null, keepdims?: boolean, correction?: number): Tensor;
    any(axis?: Shape): Tensor;
    all(axis?: Shape): Tensor;
    argmax(axis?: number): Tensor;
    argmin(axis?: number): Tensor;
    cumsum(axis: number, reverse?: boolean): Tensor;
    sort(axis?: number, descending?: boolean): Tensor;
    argsort(axis?: number, descending?: boolean): Tensor;
    topK(k: number, axis?: number, largest?: boolean): [values: Tensor, positions: Tensor];
    clip(low: Operand, high: Operand): Tensor;
    cast(dtype: DType): Tensor;
    reshape(shape: Shape, ...more: number[]): Tensor;
    permute(axes: Shape, ...more: number[]): Tensor;
    expand(shape: Shape, ...more: number[]): Tensor;
    transpose(axis?: number, other?: number): Tensor;
    squeeze(axis?: number): Tensor;
    unsqueeze(axis: number): Tensor;
    flip(axis: number): Tensor;
    assign(value: Operand): void;
    on(engine: string): Tensor;
    /** A boolean for the dtype bool, and a bigint from 2^53 on. */
    item(): number;
    toList(): Nested;
    requireGrad(required?: boolean): Tensor;
    zeroGrad(): void;
    backward(seed?: Operand | null, keepGraph?: boolean): void;
  }
  type OpFunctions = { [Name in keyof Ops]: (x: Operand, ...rest: Parameters<Ops[Name]>) => ReturnType<Ops[Name]> };

  interface Tensor extends Ops {
    readonly shape: number[];
    readonly dtype: DType;
    readonly engine: string;
    readonly grad: Tensor | null;
    readonly requiresGrad: boolean;
    get(...index: Index[]): Tensor;
    set(index: readonly Index[], value: Operand): void;
    /** A row-major copy. Floats narrower than f32 are widened. */
    data(): TypedArray;
    dispose(): void;
    toString(): string;
    toJSON(): Nested;
  }

  interface Random {
    uniform(shape: Shape, dtype?: DType): Tensor;
    normal(shape: Shape, dtype?: DType): Tensor;
    integers(low: number, high: number, shape: Shape): Tensor;
    permutation(count: number): Tensor;
  }

  interface Module {
    forward<Outputs extends Tensor | Tensor[] = Tensor>(...inputs: Operand[]): Outputs;
    loss(x: Operand, label: Operand): Tensor;
    setTraining(training: boolean): void;
    weights(): Record<string, Tensor>;
  }

  interface Descent {
    step(parameters: Iterable<Module | Tensor>): void;
    setRateFactor(factor: number): void;
  }

  interface Score {
    loss: number;
    accuracy: number | null;
    mae: number | null;
    rmse: number | null;
    samples: number;
  }

  interface Epoch {
    epoch: number;
    loss: number;
    samples: number;
    seconds: number;
    step: number;
    learning_rate: number;
    valid: Score | null;
  }

  interface Completion {
    text: string;
    tokens: number[];
    end: 'stop' | 'length' | 'context' | 'cancelled';
  }

  interface Abortable {
    /** An AbortSignal. */
    signal?: { readonly aborted: boolean };
  }

  interface Data extends Abortable {
    x?: Operand;
    y?: Operand;
    data?: Keys;
  }

  /** A callback may be async, and stops the work by returning false. */
  interface FitOptions extends Data {
    validation?: { x: Operand; y: Operand } | Keys;
    onEpoch?: (epoch: Epoch) => unknown;
    onProgress?: (soFar: Epoch) => unknown;
    log?: string;
  }

  interface GenerateOptions extends Abortable {
    maxTokens?: number;
    temperature?: number;
    topK?: number;
    topP?: number;
    repetitionPenalty?: number;
    seed?: number;
    stop?: string | readonly string[];
    onText?: (text: string) => unknown;
  }

  interface Model {
    fit(options?: WithKeys<FitOptions>): Promise<Epoch[]>;
    evaluate(options?: Data): Promise<Score>;
    predict<Outputs extends Tensor | Tensor[] = Tensor>(
      x: Operand | string | readonly string[],
      options?: Abortable,
    ): Promise<Outputs>;
    classify(
      files: string | readonly string[],
      options?: Abortable & { top?: number },
    ): Promise<{ name: string; score: number }[][]>;
    generate(
      prompt: string | readonly { role: string; content: string }[],
      options?: GenerateOptions,
    ): Promise<Completion>;
    translate(texts: readonly string[], options?: Abortable & { maxTokens?: number }): Promise<string[]>;
    save(path: string, options?: { type?: string }): Promise<void>;
    loadWeights(
      path: string,
      options?: { partial?: boolean; rename?: readonly string[]; layout?: 'out-in' | 'in-out' },
    ): Promise<string[]>;
    weights(): Promise<Record<string, Tensor>>;
    setWeight(name: string, values: Operand): Promise<void>;
    summary(): Promise<string>;
    dispose(): void;
  }

  type Tensors = Tensor | readonly Tensor[];

  interface Package extends OpFunctions {
    readonly version: string;
    Tensor: abstract new () => Tensor;
    Random: new (seed: number) => Random;
    Module: new (type: string, keys?: Keys) => Module;
    Descent: new (type: string, keys?: Keys) => Descent;
    Model: new (
      layers: readonly (string | Keys)[],
      options?: WithKeys<{ optimizer?: string | Keys | null; schedule?: Keys }>,
    ) => Model;
    TrestleError: new (message?: string) => Error;
    InputError: new (message?: string) => Error;

    load(source: string, options?: WithKeys<Abortable & { weights?: string }>): Promise<Model>;

    tensor(values: Operand, shape?: Shape | null, dtype?: DType): Tensor;
    wrap(array: TypedArray, shape?: Shape): Tensor;
    zeros(shape: Shape, dtype?: DType): Tensor;
    ones(shape: Shape, dtype?: DType): Tensor;
    full(shape: Shape, value: number, dtype?: DType): Tensor;
    arange(start: number, stop?: number, step?: number, dtype?: DType): Tensor;
    where(condition: Operand, yes: Operand, no: Operand): Tensor;
    concat(parts: readonly Operand[], axis?: number): Tensor;
    stack(parts: readonly Operand[], axis?: number): Tensor;

    grad(outputs: Tensors, inputs: Tensors, seeds?: Tensors, createGraph?: boolean, keepGraph?: boolean): Tensor[];
    withGradient<Outputs extends Tensors>(
      inputs: Tensors,
      forward: (...inputs: Tensor[]) => Outputs,
      backward: (inputs: Tensor[], outputs: Tensor[], upstream: Tensor[]) => Tensor | (Tensor | null)[],
    ): Outputs;
    compile<Action extends (...tensors: Tensor[]) => Tensors | void>(action: Action): Action;
    tidy<Result>(action: () => Result): Result;
    noGrad<Result>(action: () => Result): Result;
    engine<Result>(name: string, action: () => Result, productDtype?: DType): Result;

    engines(): { name: string; available: boolean; detail: string }[];
    loadPlugin(library: string): void;
    synchronize(engine: string): void;
    memoryInUse(engine?: string): number;
    setRunOptions(threads?: number, tf32?: boolean, deterministic?: boolean): void;
  }
}

declare const trestle: trestle.Package;
export = trestle;
