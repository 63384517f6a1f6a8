// A model seen as one that predicts tokens.
#pragma once

#include "data/tokenizer.h"
#include "formats/text_file.h"

namespace trestle {

class Model;
class Tensor;
struct Trace;

using Tokens = std::vector<TokenId>;

/// It refers to the model, which must outlive it and keep its shapes. The weights may change.
class LanguageModel {
 public:
  /// The tokenizer is by default that of the model's checkpoint or training set, and otherwise bytes.
  /// Throws InputError unless the model takes 1:1:T ids, gives 1:T:V scores, and has no attention that looks
  /// ahead.
  explicit LanguageModel(Model& model, const std::optional<Tokenizer>& tokenizer = {});

  /// The start of a document, as in training. The text of a special token stays text.
  Tokens prompt(std::string_view text) const;
  /// A conversation, up to where the assistant's next answer starts, by the model's chat template if it has
  /// one.
  Tokens chatPrompt(const std::vector<Message>& messages) const;
  /// The tokens that end a document or a turn.
  Tokens endTokens() const;

  Model& model() const { return *model_; }
  const Tokenizer& tokenizer() const { return tokenizer_; }
  /// T: the most tokens that it can look at.
  int64_t context() const { return context_; }
  /// The name of a layer that mixes rows in a way that no cache can follow; empty if there is none.
  const std::string& uncachedLayer() const { return uncachedLayer_; }
  /// f32 [B * H, tokens of the tokenizer], before any softmax.
  Tensor scores(const Trace& trace) const;

 private:
  Model* model_;
  int64_t context_;
  Tokenizer tokenizer_;
  std::string uncachedLayer_;
};

}  // namespace trestle
