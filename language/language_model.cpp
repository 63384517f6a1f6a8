#include "language/language_model.h"

#include "data/token_rows.h"
#include "graph/ops/attention.h"
#include "graph/ops/shape.h"
#include "language/chat_template.h"
#include "language/row_mixing.h"
#include "model/datasets.h"
#include "model/runner.h"

namespace trestle {
namespace {

/// Throws unless its input and output are a language model's.
int64_t contextOf(const Network& network) {
  const Field& input = network.inputFields()[0];
  if (network.inputFields().size() != 1 || network.resultShapes().size() != 1)
    throw InputError("a language model has one input and one output, and this has {} and {}",
                     network.inputFields().size(), network.resultShapes().size());
  if (input.idCount == 0 || input.partlyIds || input.shape.count() != input.shape[2])
    throw InputError("this is no language model: {}, must be 1:1:T and go to an embedding", toString(input));
  const std::vector<LayerGraph::Vertex>& vertices = network.graph().vertices;
  const auto last =
      std::ranges::find_if(vertices, [](const auto& vertex) { return vertex.consumers.empty(); });
  const Dims& shape = network.resultShapes()[0];
  if (shape[0] != 1 || shape[1] != input.shape[2]) {
    throw last->layer->error(
        fmt::format("gives {}, and a language model has scores for the token after each, 1:{}:V",
                    toColonString(shape), input.shape[2]));
  }
  return shape[1];
}

Tokenizer tokenizerOf(Model& model, int64_t ids) {
  const Field& input = model.runner().network.inputFields()[0];
  const std::string json = profileOf(model, true).of(input).names.tokenizer;
  if (!json.empty()) return Tokenizer(tokenizerFromJson(json));
  if (ids > Tokenizer::bytes().size())
    warn(fmt::format("the model has {} tokens but no tokenizer, so it reads and writes bytes", ids));
  return Tokenizer::bytes(ids >= Tokenizer::bytes().size());
}

const TextFormat& formatOf(Model& model) {
  return model.runner().profile.of(model.runner().network.inputFields()[0]).text;
}

int64_t idCount(const Network& network) {
  return std::min(network.inputFields()[0].idCount, network.resultShapes()[0][2]);
}

void checkCausal(Network& network, int64_t context) {
  const SiteScope scope(network.home());
  const Trace trace = network.trace({placeholder({DType::f32, {1, 1, 1, context}})}, false);
  for (const Tensor& first : sortedNodes(network.results(trace))) {
    const Node& node = first.node();
    if (node.op == &attentionOp && !Attending::of(node.attrs).causal && node.inputs[1].size(2) == context &&
        context > 1)
      throw InputError(
          "[{}] looks at later tokens, so the model cannot write text; it needs causal attention",
          node.site->layer);
  }
}

}  // namespace

LanguageModel::LanguageModel(Model& model, const std::optional<Tokenizer>& tokenizer)
    : model_(&model),
      context_(contextOf(model.runner().network)),
      tokenizer_(tokenizer ? *tokenizer : tokenizerOf(model, idCount(model.runner().network))) {
  Network& network = model.runner().network;
  if (tokenizer_.size() > idCount(network)) {
    throw InputError(
        "the tokenizer has {} tokens, but the model only {}; give the one that it was trained with",
        tokenizer_.size(), idCount(network));
  }
  const std::string& known = model.runner().profile.of(network.inputFields()[0]).names.tokenizer;
  if (tokenizer && !known.empty() && toJson(tokenizerFromJson(known)) != toJson(tokenizer_.spec()))
    warn("the tokenizer is not the one that the model was trained with");
  tokenizer_ = withControlsSpecial(tokenizer_, formatOf(model));
  uncachedLayer_ = findRowMixing(network);
  if (!uncachedLayer_.empty()) checkCausal(network, context_);
}

Tokens LanguageModel::prompt(std::string_view text) const {
  Tokenizer::Encoder encoder(tokenizer_);
  Tokens tokens;
  // Even a model that takes no BOS needs a token to start from.
  const bool bare = !formatOf(*model_).startsWithBos && !text.empty();
  appendDocument({.text = std::string(text), .continues = bare}, tokenizer_, encoder, tokens);
  return tokens;
}

Tokens LanguageModel::chatPrompt(const std::vector<Message>& messages) const {
  const TextFormat& format = formatOf(*model_);
  return format.chatTemplate.empty() ? conversationPrompt(messages, tokenizer_)
                                     : applyChatTemplate(format, messages, tokenizer_);
}

Tokens LanguageModel::endTokens() const {
  Tokens tokens = formatOf(*model_).endTokens;
  for (const std::optional<TokenId> id :
       {tokenizer_.bos(), tokenizer_.find(documentToken), tokenizer_.find(turnEndToken)}) {
    if (id && std::ranges::count(tokens, *id) == 0) tokens.push_back(*id);
  }
  return tokens;
}

Tensor LanguageModel::scores(const Trace& trace) const {
  const Tensor all = model_->runner().network.scores(trace);
  // A model's vocabulary is often rounded up.
  return slice(reshape(all, {-1, all.size(3)}), 1, 0, tokenizer_.size());
}

}  // namespace trestle
