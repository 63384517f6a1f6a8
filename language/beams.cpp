#include "language/beams.h"

#include <bit>

#include "engine/planner/rewrites.h"
#include "engine/variable.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/index.h"
#include "graph/ops/reduce.h"
#include "graph/ops/shape.h"
#include "graph/ops/sort.h"
#include "language/row_mixing.h"
#include "layers/translation.h"
#include "model/model.h"
#include "model/runner.h"
#include "tensor/evaluate.h"

namespace trestle {
namespace {

constexpr int64_t shortestSource = 8;
/// A beam's list of pages has room for this many, or for a power of two above it.
constexpr int64_t fewestPages = 64;
/// Long sources go in smaller batches, as if the shorter ones had this many tokens.
constexpr int64_t usualSource = 64;
/// The memories of other lengths are kept while all have room for this many tokens, or fewer.
constexpr int64_t tokensKept = 4096;
constexpr size_t mostPlans = 96;

int64_t powerOfTwo(int64_t least) { return static_cast<int64_t>(std::bit_ceil<uint64_t>(least)); }

/// Rows are beams here, and to the cache each beam is a sample with one new row.
class BeamDecoding final : public Decoding {
 public:
  BeamDecoding(PagedCache& cache, Program& program, const Tensor& pages, const Tensor& places,
               int64_t context)
      : Decoding(places, context), paged_(cache, program, pages, reshape(places, {-1, 1}), context) {}

  Tensor attend(const Tensor& query, const Tensor& key, const Tensor& value, const Attending& how) override {
    const auto apart = [](const Tensor& x) {
      return reshape(transpose(x, 1, 2), {-1, x.size(1), 1, x.size(3)});
    };
    const Tensor y = paged_.attend(apart(query), apart(key), apart(value), how);
    return transpose(reshape(y, {query.size(0), query.size(2), y.size(1), y.size(3)}), 1, 2);
  }

 private:
  PagedDecoding paged_;
};

/// The values that come from `source` and not from the program's inputs, and meet something that does.
Tensors memoryOf(const Program& program, const Tensor& source) {
  std::set<const Node*> fromSource{&source.node()};
  std::set<const Node*> fromInputs;
  for (const Tensor& input : program.inputs) fromInputs.insert(&input.node());
  Tensors memory;
  for (const Tensor& first : sortedNodes(rootsOf(program))) {
    const Node& node = first.node();
    for (const Tensor& input : node.inputs) {
      if (fromSource.contains(&input.node())) fromSource.insert(&node);
      if (fromInputs.contains(&input.node())) fromInputs.insert(&node);
    }
    if (!fromInputs.contains(&node)) continue;
    for (const Tensor& input : node.inputs) {
      if (fromSource.contains(&input.node()) && !fromInputs.contains(&input.node()) &&
          std::ranges::count(memory, input.id(), &Tensor::id) == 0)
        memory.push_back(input);
    }
  }
  return memory;
}

/// The layers that read something, and nothing that comes from the `target`.
std::set<std::string> encoderOf(const LayerGraph& graph, const Layer* target) {
  std::vector<bool> decodes(graph.vertices.size());
  std::set<std::string> names;
  for (const int number : graph.order) {
    const LayerGraph::Vertex& vertex = graph.vertices[number];
    decodes[number] = vertex.layer.get() == target ||
                      std::ranges::any_of(vertex.inputs, [&](auto edge) { return decodes[edge.layer]; });
    if (!decodes[number] && !vertex.inputs.empty()) names.insert(*vertex.layer->name);
  }
  return names;
}

}  // namespace

Beams::Beams(Model& model, int64_t mostTexts)
    : model_(&model),
      source_(findInput<TranslationSource>(model.layers())),
      target_(findInput<TranslationTarget>(model.layers())),
      mostTexts_(mostTexts),
      plans_(model.runner(), mostPlans) {
  if (mostTexts < 1 || mostTexts > 4096) throw InputError("a batch has 1 to 4096 texts, not {}", mostTexts);
  checkModel();
  Network& network = model.runner().network;
  longestSource_ = source_->maxTokens.valueOr(network.inputFields()[0].shape[2]);
  longestTarget_ = target_->maxTokens.valueOr(network.inputFields()[1].shape[2]);
  // A beam has only one way to end, so one more than there are beams would leave enough to go on with.
  const int64_t tokens = network.resultShapes()[0][2];
  offered_ = std::min(*target_->beams == 1 ? 1 : *target_->beams + 1, tokens);
  isHost_ = network.step().context.isHost();
  if (!target_->bannedIds.has()) return;
  Array bans(DType::f32, {tokens});
  for (const int64_t id : *target_->bannedIds) {
    if (id >= tokens) throw target_->bannedIds.error(fmt::format("there are {} tokens", tokens));
    bans.values<float>()[id] = -INFINITY;
  }
  const SiteScope scope(network.home());
  bans_ = std::make_shared<Variable>("the banned tokens", bans.type());
  model.runner().write(*bans_, bans);
}

void Beams::checkModel() {
  Network& network = model_->runner().network;
  const std::vector<Field>& inputs = network.inputFields();
  if (source_ == nullptr || target_ == nullptr || inputs.size() != 2 || inputs[0].name != *source_->name ||
      inputs[1].name != *target_->name || network.resultShapes().size() != 1) {
    throw InputError(
        "this is no translation model, whose inputs are a translation_source and then a translation_target, "
        "and which has one output");
  }
  const Dims scores{1, inputs[1].shape[2], inputs[1].idCount};
  if (inputs[0].idCount == 0 || network.resultShapes()[0] != scores) {
    throw InputError(
        "both inputs must go to embeddings, and the output must be {}: scores for each next token",
        toColonString(scores));
  }
  for (const auto& [key, input] :
       {std::pair(&source_->padId, 0), {&target_->startId, 1}, {&target_->endId, 1}}) {
    if (**key >= inputs[input].idCount)
      throw key->error(fmt::format("there are {} tokens", inputs[input].idCount));
  }
  encoder_ = encoderOf(network.graph(), target_);
  if (const std::string layer = findRowMixing(network, 1, encoder_); !layer.empty())
    throw InputError("[{}] mixes the target's rows in a way that no cache can follow", layer);
}

/// A host's time grows with the rows and its plans are quickly made, so it has sizes between the powers.
int64_t Beams::bucket(int64_t count) const {
  const int64_t power = powerOfTwo(count);
  const int64_t grain = isHost_ ? std::max<int64_t>(power / 8, 1) : power;
  return roundUp(count, grain);
}

int64_t Beams::padded(int64_t tokens) const {
  return std::min(bucket(std::max(tokens, shortestSource)), longestSource_);
}

int64_t Beams::textsFor(int64_t tokens) const {
  return std::clamp<int64_t>(mostTexts_ * usualSource / padded(tokens), 1, mostTexts_);
}

int64_t Beams::batchFor(int64_t texts) const { return std::min(bucket(texts), textsFor(length_)); }

/// Only a device has work to do at a first run that is worth telling apart from the rest.
Plan& Beams::plan(const std::string& key, const std::vector<Array>& idle,
                  const std::function<Program()>& write) {
  static const std::vector<Array> none;
  return plans_.get(key, isHost_ ? none : idle, write);
}

std::vector<Array> Beams::idleStep(int64_t batch, int64_t beams, int64_t pages) {
  return {Array(DType::i64, {batch, beams}), unused({batch, beams}), unused({batch * beams, pages})};
}

/// [texts, beams, 2 * offered]: the log-probabilities of the likeliest tokens, and then their ids.
Tensor Beams::candidatesOf(const Tensor& scores) const {
  const Tensor allowed = bans_ ? scores + bans_->tensor() : scores;
  const Tensor& counted = *target_->renormalize ? allowed : scores;
  const Tensor largest = max(counted, {-1});
  const Tensor total =
      sum(map([](Scalar x, Scalar largest) { return exp(x - largest); }, counted, largest), {-1});
  const auto [values, ids] = topK(allowed, offered_);
  const auto logShare = [](Scalar x, Scalar largest, Scalar total) { return (x - largest) - log(total); };
  return concat({map(logShare, values, largest, total), cast(ids, DType::f32)}, 2);
}

Beams::Traced Beams::trace(const std::vector<Array>& step) {
  Network& network = model_->runner().network;
  const int64_t batch = step[0].shape()[0];
  Traced traced{.source = placeholder({DType::f32, {batch, 1, 1, length_}})};
  const Tensors in = addInputs(traced.program, step);
  BeamDecoding decoding(cache_, traced.program, in[2], in[1], longestTarget_);
  decoding.bystanders = encoder_;
  const Tensor target = reshape(cast(in[0], DType::f32), {batch, 1, 1, -1});
  const Tensor scores = network.scores(network.trace({traced.source, target}, false, {}, &decoding));
  traced.program.outputs = {candidatesOf(squeeze(scores, 1))};
  traced.memory = memoryOf(traced.program, traced.source);
  return traced;
}

Program Beams::encoderProgram(const std::vector<Array>& inputs) {
  const int64_t batch = inputs[0].shape()[0];
  const Traced traced = trace(idleStep(batch, 1, 1));
  Program program{.inputs = {traced.source, placeholder(inputs[1].type())}};
  std::vector<std::shared_ptr<Variable>>& variables = memories_[length_].variables;
  for (size_t i = 0; i < traced.memory.size(); ++i) {
    const Tensor& values = traced.memory[i];
    const SiteScope scope(values.node().site ? values.node().site : SiteScope::current());
    if (values.rank() == 0 || values.size(0) != batch)
      throw InputError("[{}] mixes the samples of a batch", SiteScope::current()->layer);
    if (i == variables.size()) {
      variables.push_back(std::make_shared<Variable>(
          "the memory of " + SiteScope::current()->layer,
          TensorType{values.dtype(), {memories_[length_].slots, values.count() / batch}}));
    }
    overwrite(program, variables[i], program.inputs[1], values);
  }
  return program;
}

Program Beams::stepProgram(const std::vector<Array>& inputs) {
  const Traced traced = trace(inputs);
  const std::vector<std::shared_ptr<Variable>>& variables = memories_[length_].variables;
  return rewrite(traced.program, [&](const Tensor& first, Tensors operands) {
    const Node& node = first.node();
    for (size_t i = 0; i < operands.size(); ++i) {
      const auto found = std::ranges::find(traced.memory, node.inputs[i].id(), &Tensor::id);
      if (found == traced.memory.end()) continue;
      const Tensor all = variables.at(found - traced.memory.begin())->tensor();
      operands[i] = reshape(slice(all, 0, 0, found->size(0)), found->shape());
    }
    return node.op == nullptr ? Tensors{} : makeNode(*node.op, operands, node.attrs, node.types);
  });
}

void Beams::reserveMemory(int64_t slots) {
  const int64_t had = memories_[length_].slots;
  if (had >= slots) return;
  int64_t tokens = slots * length_;
  for (const auto& [length, memory] : memories_) tokens += memory.slots * length;
  if (had > 0 || tokens > tokensKept) {
    plans_.clear();
    memories_.clear();
  }
  memories_[length_].slots = slots;
}

void Beams::encode(std::span<const std::vector<TokenId>> sources) {
  const int64_t batch = batchFor(std::ssize(sources));
  reserveMemory(batch);
  // The ids, and the slot that each sample goes to.
  std::vector<Array> inputs{
      {{batch, 1, 1, length_}, std::vector(batch * length_, static_cast<float>(*source_->padId))},
      unused({batch})};
  Plan& made =
      plan(fmt::format("encode {} {}", length_, batch), inputs, [&] { return encoderProgram(inputs); });
  for (int64_t i = 0; i < std::ssize(sources); ++i) {
    std::ranges::copy(sources[i], &inputs[0].values<float>()[i * length_]);
    inputs[1].values<int64_t>()[i] = i;
  }
  run(made, inputs);
}

/// Room for the longest translations would be many times what usual ones need, so the cache grows.
void Beams::growCache(int64_t pages) {
  if (pages <= cache_.pages) return;
  plans_.clear();
  const int64_t before = std::exchange(cache_.pages, powerOfTwo(pages));
  Runner& runner = model_->runner();
  for (std::shared_ptr<Variable>& variable : cache_.variables) {
    const SiteScope scope(variable->site);
    const Dims& shape = variable->type.shape;
    const TensorType type{variable->type.dtype, shape.with(0, shape[0] / before * cache_.pages)};
    const auto fill = [old = runner.read(*variable)](std::byte* values) {
      std::ranges::copy(old.bytes(), values);
    };
    variable = std::make_shared<Variable>(variable->name, type, fill);
  }
}

/// Most beams soon die out, and their pages are collected here.
void Beams::freePages(const std::vector<Slot>& slots, int64_t wanted) {
  if (std::ssize(freePages_) >= wanted) return;
  std::vector<bool> isHeld(cache_.pages);
  for (const Slot& slot : slots) {
    for (const Hypothesis& beam : slot.search->beams()) {
      for (const int64_t page : slot.pages[beam.parent]) isHeld[page] = true;
    }
  }
  growCache(std::ranges::count(isHeld, true) + wanted);
  isHeld.resize(cache_.pages);
  freePages_.clear();
  for (int64_t page = cache_.pages; page-- > 0;) {
    if (!isHeld[page]) freePages_.push_back(page);
  }
}

void Beams::step(std::vector<Slot>& slots, int64_t place) {
  // At first a text has one beam. Only a host with many texts gains from a plan for that.
  const int64_t beams = place == 0 && isHost_ && slots.size() > 2 ? 1 : *target_->beams;
  const int64_t batch = batchFor(std::ssize(slots));
  const int64_t room = std::min(powerOfTwo(std::max(place + 1, fewestPages)), longestTarget_);
  freePages(slots, batch * beams);
  std::vector<Array> inputs = idleStep(batch, beams, room);
  Plan& made = plan(fmt::format("step {} {} {} {}", length_, batch, beams, room), inputs,
                    [&] { return stepProgram(inputs); });
  for (int64_t i = 0; i < std::ssize(slots); ++i) {
    const std::vector<std::vector<int64_t>> before = std::exchange(slots[i].pages, {});
    for (int64_t row = i * beams; const Hypothesis& beam : slots[i].search->beams()) {
      std::vector<int64_t>& pages = slots[i].pages.emplace_back(before[beam.parent]);
      pages.push_back(freePages_.back());
      freePages_.pop_back();
      inputs[0].values<int64_t>()[row] = place == 0 ? *target_->startId : beam.tokens.back();
      inputs[1].values<int64_t>()[row] = place;
      std::ranges::copy(pages, &inputs[2].values<int64_t>()[row++ * room]);
    }
  }
  run(made, inputs);

  const Array offers = fetch(made, 0, {DType::f32, {batch * beams, 2 * offered_}});
  const std::span numbers = offers.values<float>();
  std::vector<Candidate> candidates;
  for (int64_t at = 0; at < offers.count(); at += 2 * offered_) {
    for (int64_t i = at; i < at + offered_; ++i)
      candidates.push_back({static_cast<TokenId>(numbers[i + offered_]), numbers[i]});
  }
  for (int64_t i = 0; i < std::ssize(slots); ++i) {
    if (!slots[i].isOver())
      slots[i].search->advance(std::span(candidates).subspan(i * beams * offered_), offered_);
  }
}

void Beams::compact(std::vector<Slot>& slots) {
  const int64_t left = std::ssize(slots) - std::ranges::count_if(slots, &Slot::isOver);
  if (left == 0) slots.clear();
  const int64_t batch = batchFor(left);
  if (left == 0 || batch == batchFor(std::ssize(slots))) return;
  // Where the rows come from, and where they go.
  std::vector<Array> inputs(2, unused({memories_[length_].slots}));
  Plan& made = plan(fmt::format("move {}", length_), inputs, [&] {
    Program program;
    const Tensors in = addInputs(program, inputs);
    for (const std::shared_ptr<Variable>& variable : memories_[length_].variables) {
      const SiteScope scope(variable->site);
      overwrite(program, variable, in[1], gather(variable->tensor(), in[0], 0));
    }
    return program;
  });
  // The last texts take the places of those that are over.
  for (int64_t from = left, to = 0, moves = 0; from < std::ssize(slots); ++from) {
    if (slots[from].isOver()) continue;
    while (!slots[to].isOver()) ++to;
    std::swap(slots[from], slots[to]);
    inputs[0].values<int64_t>()[moves] = from;
    inputs[1].values<int64_t>()[moves++] = to;
  }
  slots.resize(left);
  run(made, inputs);
}

void Beams::search(std::span<const std::vector<TokenId>> sources, std::span<BeamSearch> searches) {
  model_->exchangeWeights();
  length_ = padded(std::ssize(std::ranges::max(sources, {}, &std::vector<TokenId>::size)));
  freePages_.clear();
  // Enough for translations that are as long as their sources, and whose beams part near the end.
  growCache(std::max(std::ssize(sources) * (length_ + (4 * *target_->beams)), 4 * fewestPages));
  encode(sources);
  std::vector<Slot> slots;
  for (BeamSearch& search : searches) slots.push_back({&search, {{}}});
  for (int64_t place = 0; !slots.empty(); ++place) {
    step(slots, place);
    compact(slots);
  }
}

}  // namespace trestle
