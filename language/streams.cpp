#include "language/streams.h"

#include <bit>

#include "engine/planner/rewrites.h"
#include "engine/variable.h"
#include "graph/lists.h"
#include "graph/ops/cached_attention.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/index.h"
#include "graph/ops/shape.h"
#include "layers/decoding.h"
#include "model/runner.h"
#include "tensor/evaluate.h"

namespace trestle {
namespace {

constexpr int64_t pageRows = 16;
/// A prompt goes in by chunks of this many tokens, or fewer. Short ones go together, up to the second number.
constexpr int64_t longestChunk = 128;
constexpr int64_t tokensInFill = 512;
/// Steps that a device is given at once. Those after a stop are wasted, and each wait leaves it idle.
constexpr int64_t deviceBurst = 8;
constexpr size_t mostPlans = 16;

int64_t bucket(int64_t count, int64_t most) {
  return std::min<int64_t>(std::bit_ceil<uint64_t>(count), most);
}

/// Small batches are bound by reading the weights, so a few sizes do for them.
int64_t batchFor(int64_t rows, int64_t most) {
  return bucket(rows == 2 || (rows > 4 && rows <= 8) ? 2 * rows : rows, most);
}

/// Has the program replace rows of a variable. The index has no repeats, and its negative entries are
/// dropped.
void overwrite(Program& program, const std::shared_ptr<Variable>& variable, const Tensor& index,
               const Tensor& rows) {
  const Tensor old = variable->tensor();
  const Tensor places = reshape(index, {-1});
  const Tensor values = reshape(cast(rows, old.dtype()), old.shape().with(0, index.count()));
  Tensor updated = makeNode(assignOp, {old, places, values}, {{"axis", int64_t{0}}}, {old.type()})[0];
  if (!isClaimed(updated.node())) {
    const Tensor ones = full({DType::f32, Dims::filled(old.rank(), 1).with(0, index.count())}, 1);
    updated = mapAs(old.type(), select, scatterAdd(ones, places, 0, old.size(0)),
                    scatterAdd(values, places, 0, old.size(0)), old);
  }
  program.updates.push_back({variable, updated});
}

Array unused(const Dims& shape) { return {shape, std::vector<int64_t>(shape.count(), -1)}; }

Tensors addInputs(Program& program, const std::vector<Array>& examples) {
  for (const Array& example : examples) program.inputs.push_back(placeholder(example.type()));
  return program.inputs;
}

void run(Plan& plan, const std::vector<Array>& inputs) {
  std::vector<std::span<const std::byte>> bytes;
  for (const Array& input : inputs) bytes.push_back(input.bytes());
  plan.feed(bytes);
  plan.run();
}

/// Slots, the places of the chunk's tokens, and their ids.
std::vector<Array> fillInputs(std::span<const Streams::Row> rows, int64_t batch, int64_t start,
                              int64_t chunk) {
  std::vector<Array> inputs{unused({batch, 1}), unused({batch, chunk}), Array(DType::i64, {batch, chunk})};
  for (int64_t i = 0; i < std::ssize(rows); ++i) {
    inputs[0].values<int64_t>()[i] = rows[i].slot;
    for (int64_t place = start; place < std::min(start + chunk, std::ssize(rows[i].tokens)); ++place) {
      inputs[1].values<int64_t>()[(i * chunk) + place - start] = place;
      inputs[2].values<int64_t>()[(i * chunk) + place - start] = rows[i].tokens[place];
    }
  }
  return inputs;
}

/// Slots, the places of their last tokens, and the settings of a Choice.
std::vector<Array> stepInputs(int64_t batch, std::span<const Sampling> settings = {}) {
  return joined(std::vector(2, unused({batch, 1})), Choice::settings(settings, batch));
}

}  // namespace

/// Attention reads the cache as it was and the new rows beside it, which then go in where they belong.
class Streams::Cache final : public Decoding {
 public:
  Cache(Streams& streams, Program& program, const Tensor& slots, const Tensor& places)
      : Decoding(places, streams.language_.context()),
        streams_(streams),
        program_(program),
        pages_(mapAs(
            {DType::i64, {slots.size(0), pagesPerSlot_}},
            [&](Scalar slot) { return slot * static_cast<double>(pagesPerSlot_) + indexAlong(-1); }, slots)) {
  }

  Tensor attend(const Tensor& query, const Tensor& key, const Tensor& value, const Attending& how) override {
    const std::shared_ptr<Variable> keys = nextVariable(key);
    const std::shared_ptr<Variable> values = nextVariable(value);
    const Past past{reshape(keys->tensor(), {-1, key.size(1), pageRows, key.size(3)}),
                    reshape(values->tensor(), {-1, key.size(1), pageRows, value.size(3)}), pages_,
                    squeeze(slice(places, 1, 0, 1), 1)};
    const Tensor rows = transpose(cacheRows(past, places));
    overwrite(program_, keys, rows, transpose(cast(key, keys->type.dtype), 1, 2));
    overwrite(program_, values, rows, transpose(cast(value, keys->type.dtype), 1, 2));
    return cachedAttention(query, key, value, past, how);
  }

 private:
  std::shared_ptr<Variable> nextVariable(const Tensor& heads) {
    if (used_ == streams_.caches_.size()) {
      // The host's kernel takes only f32.
      const DType dtype = contextOf(heads.node()).isHost() ? DType::f32 : SiteScope::current()->productType;
      const Dims pages{streams_.slots_, pagesPerSlot_, heads.size(1), pageRows};
      streams_.caches_.push_back(std::make_shared<Variable>(
          "the cache of " + SiteScope::current()->layer, TensorType{dtype, {pages.count(), heads.size(3)}}));
    }
    return streams_.caches_[used_++];
  }

  Streams& streams_;
  Program& program_;
  int64_t pagesPerSlot_ = (streams_.context_ + pageRows - 1) / pageRows;
  /// A slot has pages of its own, though the op would let streams share them.
  Tensor pages_;
  size_t used_ = 0;
};

Streams::Streams(const LanguageModel& language, int64_t slots, int64_t context)
    : language_(language), slots_(slots), context_(context) {
  const SiteScope scope(language.model().runner().network.home());
  tokens_ = std::make_shared<Variable>("the tokens so far",
                                       TensorType{DType::i64, {Dims{slots, context + 1}.count()}});
  burst_ = tokens_->context.isHost() ? 1 : deviceBurst;
}

Tensor Streams::tokenIndex(const Tensor& slots, const Tensor& places) const {
  const auto index = [&](Scalar slot, Scalar place) {
    return select((slot < 0) | (place < 0), -1, slot * static_cast<double>(context_ + 1) + place);
  };
  return map(index, slots, places);
}

Tensor Streams::cachedScores(Program& program, const Tensor& slots, const Tensor& places, const Tensor& ids) {
  Cache cache(*this, program, slots, places);
  const Tensor input = reshape(cast(ids, DType::f32), {ids.size(0), 1, 1, ids.size(1)});
  return language_.scores(language_.model().runner().network.trace({input}, false, {}, &cache));
}

Tensor Streams::recomputedScores(const Tensor& places, const Tensor& history) {
  const Tensor ids = mapAs({DType::f32, history.shape()}, [](Scalar id) { return maximum(id, 0); }, history);
  const Trace trace =
      language_.model().runner().network.trace({reshape(ids, {ids.size(0), 1, 1, ids.size(1)})}, false);
  const Tensor rows =
      map([&](Scalar place) { return indexAlong(-2) * static_cast<double>(ids.size(1)) + place; }, places);
  return gather(language_.scores(trace), squeeze(rows, 1), 0);
}

Program Streams::fillProgram(int64_t batch, int64_t chunk) {
  Program program;
  const Tensors in = addInputs(program, fillInputs({}, batch, 0, chunk));
  overwrite(program, tokens_, tokenIndex(in[0], in[1]), in[2]);
  // Nothing reads the scores, so the planner drops all that comes after the last keys and values.
  if (language_.uncachedLayer().empty()) cachedScores(program, in[0], in[1], in[2]);
  return program;
}

Program Streams::stepProgram(int64_t batch, const Choice& choice, bool withScores) {
  Program program;
  const Tensors in = addInputs(program, stepInputs(batch));
  const Tensor& slots = in[0];
  const Tensor& places = in[1];
  const auto tokensAt = [&](int64_t count, const std::function<Scalar(Scalar)>& place) {
    const Tensor index = tokenIndex(slots, mapAs({DType::i64, {batch, count}}, place, places));
    return map([](Scalar index, Scalar id) { return select(index < 0, -1, id); }, index,
               reshape(gather(tokens_->tensor(), reshape(index, {-1}), 0), index.shape()));
  };
  const bool isCached = language_.uncachedLayer().empty();
  const Tensor recent = tokensAt(burst_, [](Scalar last) { return last - indexAlong(-1); });
  const Tensor history = tokensAt(isCached ? context_ : language_.context(), [](Scalar last) {
    return select(indexAlong(-1) <= last, indexAlong(-1), -1);
  });
  const Tensor scores = isCached ? cachedScores(program, slots, places, slice(recent, 1, 0, 1))
                                 : recomputedScores(places, history);
  const Tensor next = choice.choose(scores, part(in, 2), places, history);
  overwrite(program, tokens_, tokenIndex(slots, places + 1), next);
  program.outputs = {concat({next, recent}, 1)};
  if (withScores) program.outputs.push_back(scores);
  return program;
}

Plan& Streams::plan(const std::string& key, const std::vector<Array>& idle,
                    const std::function<Program()>& write) {
  if (const auto found = std::ranges::find_if(plans_, [&](const auto& entry) { return entry.first == key; });
      found != plans_.end()) {
    plans_.splice(plans_.begin(), plans_, found);
    return found->second;
  }
  const auto began = std::chrono::steady_clock::now();
  Runner& runner = language_.model().runner();
  const SiteScope scope(runner.network.home());
  if (plans_.size() == mostPlans) plans_.pop_back();
  Plan& made = plans_
                   .emplace_front(std::piecewise_construct, std::tuple(key),
                                  std::forward_as_tuple(runner.runtime, write()))
                   .second;
  run(made, idle);
  runner.runtime.synchronize();
  setupTime_ += std::chrono::steady_clock::now() - began;
  return made;
}

void Streams::fill(std::span<const Row> rows) {
  // The longest first, so that those that go together need as many chunks.
  std::vector<Row> sorted(rows.begin(), rows.end());
  std::ranges::stable_sort(sorted, std::greater(), [](const Row& row) { return row.tokens.size(); });
  for (std::span<const Row> left = sorted; !left.empty();) {
    const int64_t longest = std::ssize(left[0].tokens);
    const int64_t chunk = bucket(std::max(longest, pageRows), longestChunk);
    const int64_t batch = bucket(std::ssize(left), std::min(slots_, tokensInFill / chunk));
    const std::span together = left.first(std::min<size_t>(batch, left.size()));
    Plan& filling = plan(fmt::format("fill {} {}", batch, chunk), fillInputs({}, batch, 0, chunk),
                         [&] { return fillProgram(batch, chunk); });
    for (int64_t start = 0; start < longest; start += chunk)
      run(filling, fillInputs(together, batch, start, chunk));
    left = left.subspan(together.size());
  }
  language_.model().runner().runtime.synchronize();
}

Streams::Extension Streams::extend(std::span<const Row> rows, int64_t steps, bool withScores) {
  std::vector<Sampling> settings;
  for (const Row& row : rows) settings.push_back(row.sampling);
  const int64_t vocabulary = language_.tokenizer().size();
  const Choice choice(settings, vocabulary);
  const int64_t batch = batchFor(std::ssize(rows), slots_);
  std::vector<Array> inputs = stepInputs(batch, settings);
  Plan& step = plan(
      fmt::format("step {} {} {} {} {}", batch, choice.penalizes, choice.draws, choice.sorted, withScores),
      inputs, [&] { return stepProgram(batch, choice, withScores); });
  for (int64_t done = 0; done < steps; ++done) {
    for (size_t i = 0; i < rows.size(); ++i) {
      inputs[0].values<int64_t>()[i] = rows[i].slot;
      inputs[1].values<int64_t>()[i] = std::ssize(rows[i].tokens) - 1 + done;
    }
    run(step, inputs);
  }
  // Each row has its newest token first.
  const Array newest = fetch(step, 0, {DType::i64, {batch, burst_ + 1}});
  Extension extension;
  for (int64_t i = 0; i < std::ssize(rows) * steps; ++i)
    extension.tokens.push_back(
        static_cast<TokenId>(newest.values<int64_t>()[(i / steps * (burst_ + 1)) + steps - 1 - (i % steps)]));
  if (withScores) extension.scores = fetch(step, 1, {DType::f32, {batch, vocabulary}}).toVector();
  return extension;
}

}  // namespace trestle
