#include "language/translator.h"

#include "language/beams.h"
#include "layers/translation.h"
#include "model/model.h"
#include "model/runner.h"

namespace trestle {
namespace {

template <class Action>
void forEachText(size_t count, const Action& action) {
  for (size_t i = 0; i < count; ++i) {
    try {
      action(i);
    } catch (const InputError& problem) {
      throw InputError("text {}: {}", i + 1, problem.what());
    }
  }
}

}  // namespace

bool Translator::takes(const Model& model) { return findInput<TranslationTarget>(model.layers()) != nullptr; }

Translator::Translator(Model& model, const Options& options)
    : beams_(std::make_unique<Beams>(model, options.batch)),
      maxTokens_(std::min(options.maxTokens, beams_->longestTarget())),
      sourceTokens_(model.runner().network.inputFields()[0].idCount) {
  if (options.maxTokens < 1)
    throw InputError("a translation needs at least 1 token, not {}", options.maxTokens);
  for (const Field& input : model.runner().network.inputFields()) {
    const std::string& json = model.runner().profile.of(input).names.tokenizer;
    if (!json.empty()) tokenizers_.emplace_back(pieceSpecFromJson(json));
  }
  if (tokenizers_.size() < 2) tokenizers_.clear();
}

Translator::~Translator() = default;

double Translator::setupSeconds() const { return beams_->setupTime().count(); }

void Translator::check(const std::vector<TokenId>& source) const {
  if (std::ssize(source) > beams_->longestSource()) {
    throw InputError("it has {} tokens, and the model takes {}; translate it a sentence at a time",
                     source.size(), beams_->longestSource());
  }
  for (const TokenId id : source) {
    if (id < 0 || id >= sourceTokens_)
      throw InputError("it has the id {}, and the model takes those from 0 to {}", id, sourceTokens_ - 1);
  }
}

std::vector<TokenId> Translator::encode(std::string_view text) const {
  if (tokenizers_.empty()) throw InputError("the model has no tokenizers, so it takes only ids");
  std::vector<TokenId> source = tokenizers_[0].encode(text);
  // Given only the end token, a model would make something up.
  if (source.size() == 1) source.clear();
  check(source);
  return source;
}

std::vector<Translation> Translator::translate(const std::vector<std::string>& texts) {
  std::vector<std::vector<TokenId>> sources;
  forEachText(texts.size(), [&](size_t i) { sources.push_back(encode(texts[i])); });
  return translateIds(sources);
}

std::vector<Translation> Translator::translateIds(const std::vector<std::vector<TokenId>>& sources) {
  std::vector<size_t> order;
  forEachText(sources.size(), [&](size_t i) {
    check(sources[i]);
    if (!sources[i].empty()) order.push_back(i);
  });
  // Those of a batch then need about as many steps. The longest come first, so that the cache grows once.
  std::ranges::stable_sort(order, std::greater(), [&](size_t i) { return sources[i].size(); });

  std::vector<Translation> translations(sources.size());
  for (std::span<const size_t> left = order; !left.empty();) {
    const size_t count = std::min<size_t>(left.size(), beams_->textsFor(std::ssize(sources[left[0]])));
    std::vector<std::vector<TokenId>> batch;
    for (const size_t i : left.first(count)) batch.push_back(sources[i]);
    std::vector searches(count, BeamSearch(beams_->target(), maxTokens_));
    beams_->search(batch, searches);
    for (size_t i = 0; i < count; ++i) {
      const Hypothesis& best = searches[i].best();
      translations[left[i]] = {tokenizers_.empty() ? "" : tokenizers_[1].decode(best.tokens), best.tokens,
                               best.score, std::ssize(best.tokens) == maxTokens_};
    }
    left = left.subspan(count);
  }
  return translations;
}

}  // namespace trestle
