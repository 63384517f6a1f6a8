// The two inputs of a translation model. Their keys tell a Translator what to put into them.
#pragma once

#include "layers/layer.h"

namespace trestle {

class TranslationInput : public Layer {
 public:
  Property<int64_t> maxTokens{
      this, "max_tokens", unset,
      "The most tokens in translating, with the one that ends the text; by default W.",
      kinds::integer(1, int64_t{1} << 24)};

 protected:
  static Kind<int64_t> idKind() { return kinds::integer(0, INT32_MAX); }
};

class TranslationSource final : public TranslationInput {
 public:
  Property<int64_t> padId{this, "pad_id", required, "Fills a sample after its text.", idKind()};

 private:
  Tensors forward(Pass& pass, const Tensors& inputs) const override;
};

class TranslationTarget final : public TranslationInput {
 public:
  Property<int64_t> startId{this, "start_id", required, "Comes before the first token.", idKind()};
  Property<int64_t> endId{this, "end_id", required, "Ends a translation.", idKind()};
  Property<int64_t> beams{this, "beams", "1",
                          "How many translations of each text are followed; 1 takes the likeliest token.",
                          kinds::integer(1, 256)};
  Property<double> lengthPenalty{this, "length_penalty", "1",
                                 "A translation's log-probability is divided by its length to this power.",
                                 kinds::number(-10, 10)};
  Property<std::string> earlyStopping{
      this, "early_stopping", "false",
      "Once `beams` translations have ended: `true` stops, `false` goes on while another is better at its "
      "present length, and `never` while one could be at any length.",
      kinds::oneOf({"false", "true", "never"})};
  Property<std::vector<int64_t>> bannedIds{this, "banned_ids", unset, "Tokens that are never chosen.",
                                           kinds::listOf(idKind())};
  Property<bool> renormalize{this, "renormalize", "false",
                             "The other tokens share the probability of the banned ones.", kinds::boolean()};
  Property<bool> forceEnd{this, "force_end", "false", "The last of max_tokens is always end_id.",
                          kinds::boolean()};

 private:
  Tensors forward(Pass& /*pass*/, const Tensors& inputs) const override { return inputs; }
};

/// The first layer of that class; null if there is none.
template <class Input>
const Input* findInput(const std::vector<std::shared_ptr<Layer>>& layers) {
  for (const auto& layer : layers) {
    if (const auto* found = dynamic_cast<const Input*>(layer.get())) return found;
  }
  return nullptr;
}

}  // namespace trestle
