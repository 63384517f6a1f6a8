#include "language/streams.h"

#include <bit>
#include <numeric>
#include <set>

#include "engine/stored.h"
#include "engine/variable.h"
#include "graph/lists.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/index.h"
#include "graph/ops/shape.h"
#include "model/runner.h"
#include "tensor/evaluate.h"

namespace trestle {
namespace {

constexpr int64_t pageRows = PageTable::pageRows;
/// A prompt goes in by chunks of this many tokens, or fewer. Short ones go together, up to the second number.
constexpr int64_t longestChunk = 128;
constexpr int64_t tokensInFill = 512;
/// The host's last chunk is cut down to a multiple of this.
constexpr int64_t hostGrain = 32;
/// Steps that a device is given at once. Those after a stop are wasted, and each wait leaves it idle.
constexpr int64_t deviceBurst = 8;
/// They share the weights and the arena. A busy server meets about half as many.
constexpr size_t mostPlans = 64;

int64_t bucket(int64_t count, int64_t most) {
  return std::min<int64_t>(std::bit_ceil<uint64_t>(count), most);
}

/// Small batches are bound by reading the weights, so a few sizes do for them. On the host 16 rows are not.
int64_t batchFor(bool onHost, int64_t rows, int64_t most) {
  return bucket(rows == 2 || (!onHost && rows > 4 && rows <= 8) ? 2 * rows : rows, most);
}

/// Its products round their operands to 8 bits, so it gains nothing from a cache of 32.
bool isQuantized(const Network& network) {
  return std::ranges::any_of(network.weights(), [](const Weight* weight) {
    const auto& stored = weight->variable->stored();
    return stored && !stored->value && stored->pieces[0].quantization != Quantization::none;
  });
}

/// How many prompts go in at once, and how many tokens of each. A device needs four times the tokens to be
/// busy, and has time for more padding, which saves plans.
std::pair<int64_t, int64_t> fillShape(bool onHost, int64_t prompts, int64_t longest, int64_t slots) {
  const int64_t growth = onHost ? 2 : 4;
  const int64_t scale = onHost ? 1 : 4;
  int64_t chunk = onHost ? pageRows : 2 * pageRows;
  while (chunk < std::min(longest, scale * longestChunk)) chunk *= growth;
  int64_t batch = 1;
  while (batch < prompts) batch *= growth;
  return {std::min({batch, slots, scale * tokensInFill / chunk}), chunk};
}

}  // namespace

Streams::Streams(const LanguageModel& language, int64_t slots, int64_t context, bool sharesPages)
    : language_(language),
      slots_(slots),
      context_(context),
      sharesPages_(sharesPages && language.uncachedLayer().empty()),
      pages_(slots, pagesPerSlot_, sharesPages_),
      cache_{Dims{slots, pagesPerSlot_}.count(), pageRows},
      plans_(language.model().runner(), mostPlans) {
  const SiteScope scope(language.model().runner().network.home());
  tokens_ = std::make_shared<Variable>("the tokens so far",
                                       TensorType{DType::i64, {Dims{slots, context + 1}.count()}});
  if (isQuantized(language.model().runner().network)) cache_.hostType = DType::f16;
  burst_ = tokens_->context.isHost() ? 1 : deviceBurst;
}

Tensor Streams::tokenIndex(const Tensor& slots, const Tensor& places) const {
  const auto index = [&](Scalar slot, Scalar place) {
    return select((slot < 0) | (place < 0), -1, slot * static_cast<double>(context_ + 1) + place);
  };
  return map(index, slots, places);
}

std::vector<Array> Streams::chunkInputs(std::span<const Piece> pieces, int64_t batch, int64_t start,
                                        int64_t chunk) {
  std::vector<Array> inputs{unused({batch, 1}), unused({batch, chunk}), Array(DType::i64, {batch, chunk})};
  for (int64_t i = 0; i < std::ssize(pieces); ++i) {
    inputs[0].values<int64_t>()[i] = pieces[i].slot;
    for (int64_t j = 0; j < std::min(chunk, pieces[i].size() - start); ++j) {
      const int64_t place = pieces[i].first + start + j;
      inputs[1].values<int64_t>()[(i * chunk) + j] = place;
      inputs[2].values<int64_t>()[(i * chunk) + j] = pieces[i].tokens[place];
    }
  }
  return inputs;
}

Array Streams::pagesInput(const Array& slots) const {
  Array pages = unused(slots.shape().with(1, pagesPerSlot_));
  for (int64_t i = 0; const int64_t slot : slots.values<int64_t>()) {
    if (slot >= 0) std::ranges::copy(pages_.pagesOf(slot), &pages.values<int64_t>()[i * pagesPerSlot_]);
    ++i;
  }
  return pages;
}

Tensor Streams::cachedScores(Program& program, const Tensor& pages, const Tensor& places, const Tensor& ids) {
  PagedDecoding cache(cache_, program, pages, places, language_.context());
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

Program Streams::fillProgram(const std::vector<Array>& inputs, bool withCache) {
  Program program;
  const Tensors in = addInputs(program, inputs);
  overwrite(program, tokens_, tokenIndex(in[0], in[1]), in[2]);
  // Nothing reads the scores, so the planner drops all that comes after the last keys and values.
  if (withCache) cachedScores(program, in[3], in[1], in[2]);
  return program;
}

const std::shared_ptr<Variable>& Streams::placesOf(int64_t batch) {
  std::shared_ptr<Variable>& places = places_[batch];
  if (!places)
    places = std::make_shared<Variable>("the places of the last tokens", TensorType{DType::i64, {batch, 1}});
  return places;
}

Program Streams::stepProgram(const std::vector<Array>& inputs, const Choice& choice, bool withScores) {
  Program program;
  const Tensors in = addInputs(program, inputs);
  const int64_t batch = in[0].size(0);
  const Tensor& slots = in[0];
  const std::shared_ptr<Variable>& lastPlaces = placesOf(batch);
  const Tensor places = lastPlaces->tensor();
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
  const Tensor scores = isCached ? cachedScores(program, in[1], places, slice(recent, 1, 0, 1))
                                 : recomputedScores(places, history);
  const Tensor next = choice.choose(scores, part(in, 2), places, history);
  overwrite(program, tokens_, tokenIndex(slots, places + 1), next);
  program.updates.push_back(
      {lastPlaces, map([](Scalar place) { return select(place < 0, place, place + 1); }, places)});
  program.outputs = {concat({next, recent}, 1)};
  if (withScores) program.outputs.push_back(scores);
  return program;
}

void Streams::recall(const Piece& piece) {
  const std::vector<Array> idle = chunkInputs({}, 1, 0, context_);
  run(plans_.get("recall", idle, [&] { return fillProgram(idle, false); }),
      chunkInputs({&piece, 1}, 1, 0, context_));
}

void Streams::fillChunk(std::span<const Piece> pieces, int64_t batch, int64_t start, int64_t chunk) {
  const auto inputsOf = [&](std::span<const Piece> some) {
    std::vector<Array> inputs = chunkInputs(some, batch, start, chunk);
    inputs.push_back(pagesInput(inputs[0]));
    return inputs;
  };
  const std::vector<Array> idle = inputsOf({});
  run(plans_.get(fmt::format("fill {} {}", batch, chunk), idle,
                 [&] { return fillProgram(idle, language_.uncachedLayer().empty()); }),
      inputsOf(pieces));
}

void Streams::fillTogether(std::vector<Piece> pieces) {
  // The longest first, so that those that go together need as many chunks.
  std::ranges::stable_sort(pieces, std::greater(), &Piece::size);
  for (std::span<const Piece> left = pieces; !left.empty();) {
    const int64_t longest = left[0].size();
    const bool onHost = tokens_->context.isHost();
    const auto [batch, mostTokens] = fillShape(onHost, std::ssize(left), longest, slots_);
    const std::span together = left.first(std::min<size_t>(batch, left.size()));
    for (int64_t start = 0; start < longest; start += mostTokens) {
      // On the host, padding takes as long as tokens do.
      const int64_t needed = roundUp(longest - start, hostGrain);
      fillChunk(together, batch, start, onHost ? std::min(needed, mostTokens) : mostTokens);
    }
    left = left.subspan(together.size());
  }
  language_.model().runner().runtime.synchronize();
  for (const Piece& piece : pieces) pages_.settle(piece.slot, piece.tokens);
}

std::vector<int64_t> Streams::fill(std::span<const Row> rows) {
  std::vector<int64_t> cached(rows.size());
  std::vector<size_t> left(rows.size());
  std::iota(left.begin(), left.end(), 0);
  while (!left.empty()) {
    // All take their known pages before any takes a new one, which may be a known one given up.
    for (const size_t i : left) cached[i] = pages_.start(rows[i].slot, rows[i].tokens);
    std::vector<Piece> pieces;
    std::set<Tokens> starts;
    for (const size_t i : std::exchange(left, {})) {
      const auto& [slot, tokens, sampling] = rows[i];
      // If another is about to compute its next page, it waits for that.
      const int64_t next = cached[i] + pageRows;
      if (sharesPages_ && next < std::ssize(tokens) &&
          !starts.emplace(tokens.begin(), tokens.begin() + next).second) {
        left.push_back(i);
        continue;
      }
      pages_.reserve(slot, std::ssize(tokens));
      if (cached[i] > 0) recall({slot, tokens.first(cached[i]), 0});
      pieces.push_back({slot, tokens, cached[i]});
    }
    fillTogether(std::move(pieces));
  }
  return cached;
}

Streams::Extension Streams::extend(std::span<const Row> rows, int64_t steps, bool withScores) {
  std::vector<Sampling> settings;
  for (const Row& row : rows) settings.push_back(row.sampling);
  const int64_t vocabulary = language_.tokenizer().size();
  const Choice choice(settings, vocabulary);
  const int64_t batch = batchFor(tokens_->context.isHost(), std::ssize(rows), slots_);
  // Slots, their pages, and the settings of the choice.
  std::vector<Array> inputs =
      joined<Array>({unused({batch, 1}), unused({batch, pagesPerSlot_})}, Choice::settings(settings, batch));
  Plan& step = plans_.get(
      fmt::format("step {} {} {} {} {}", batch, choice.penalizes, choice.draws, choice.sorted, withScores),
      inputs, [&] { return stepProgram(inputs, choice, withScores); });
  Array places = unused({batch, 1});
  for (size_t i = 0; i < rows.size(); ++i) {
    places.values<int64_t>()[i] = std::ssize(rows[i].tokens) - 1;
    pages_.reserve(rows[i].slot, std::ssize(rows[i].tokens) - 1 + steps);
    inputs[0].values<int64_t>()[i] = rows[i].slot;
  }
  inputs[1] = pagesInput(inputs[0]);
  language_.model().runner().write(*placesOf(batch), places);
  run(step, inputs);
  for (int64_t done = 1; done < steps; ++done) step.run();
  // Each row has its newest token first.
  const Array newest = fetch(step, 0, {DType::i64, {batch, burst_ + 1}});
  Extension extension;
  for (int64_t i = 0; i < std::ssize(rows) * steps; ++i)
    extension.tokens.push_back(
        static_cast<TokenId>(newest.values<int64_t>()[(i / steps * (burst_ + 1)) + steps - 1 - (i % steps)]));
  for (int64_t i = 0; sharesPages_ && i < std::ssize(rows); ++i)
    pages_.settle(rows[i].slot, joined(Tokens(rows[i].tokens.begin(), rows[i].tokens.end()),
                                       part(extension.tokens, i * steps, (i + 1) * steps)));
  if (withScores) extension.scores = fetch(step, 1, {DType::f32, {batch, vocabulary}}).toVector();
  return extension;
}

}  // namespace trestle
