#include "convert/gguf_tokenizer.h"

#include <algorithm>
#include <unordered_map>

#include "convert/text_format.h"

namespace trestle {
namespace {

const std::string prefix = "tokenizer.ggml.";
const std::string templateKey = "tokenizer.chat_template";
constexpr std::array endKeys{"eos_token_id", "eot_token_id", "eom_token_id"};
/// Llama 3's, of which its files name only one.
constexpr std::array endTexts{"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"};

enum TokenType : uint8_t { normal = 1, unknown, control, userDefined, unused };

/// A file has only a name for how text is split into words.
struct Splitting {
  /// The first is the one that is written.
  std::vector<std::string> names;
  std::vector<std::string> patterns;
  bool gpt2Pattern = false;
  /// Whole words are looked up before any merge, and by default a text starts with BOS.
  bool isLlama3 = false;
};

const std::vector<Splitting>& splittings() {
  const auto withDigits = [](const std::string& digits) {
    return R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|)" + digits +
           R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
  };
  static const std::vector<Splitting> all{
      {{"gpt-2", "olmo"}, {}, true},
      {{"smollm", "starcoder", "refact"}, {R"(\p{N})"}, true},
      {{"qwen2", "deepseek-r1-qwen"}, {withDigits(R"(\p{N})")}},
      {{"llama-bpe", "llama3", "llama-v3"}, {withDigits(R"(\p{N}{1,3})")}, false, true},
      {{"smaug-bpe", "dbrx"}, {withDigits(R"(\p{N}{1,3})")}}};
  return all;
}

const Splitting& readSplitting(const GgufFile& file) {
  const std::string_view name = file.text(prefix + "pre", "");
  std::vector<std::string> names;
  for (const Splitting& splitting : splittings()) {
    if (std::ranges::count(splitting.names, name) > 0) return splitting;
    names.insert(names.end(), splitting.names.begin(), splitting.names.end());
  }
  throw file.error(prefix + "pre", "the supported pre-tokenizers are " + join(names));
}

const Splitting& splittingOf(const TokenizerSpec& spec) {
  for (const Splitting& known : splittings()) {
    const bool isSame = spec.patterns == known.patterns && spec.gpt2Pattern == known.gpt2Pattern;
    // With no merges, it makes no difference where words end.
    if ((isSame || (spec.merges.empty() && !spec.ignoreMerges)) && spec.ignoreMerges == known.isLlama3 &&
        !spec.prefixSpace)
      return known;
  }
  throw InputError(
      "the tokenizer splits text in a way that GGUF has no name for; it must do so as GPT-2, SmolLM2, Qwen 2 "
      "or Llama 3 does");
}

void readVocabulary(const GgufFile& file, const std::vector<std::string_view>& tokens, TokenizerSpec& spec) {
  const std::vector<int64_t> types = file.has(prefix + "token_type")
                                         ? file.integers(prefix + "token_type", std::ssize(tokens))
                                         : std::vector<int64_t>(tokens.size(), normal);
  std::unordered_map<std::string_view, TokenId> ids(tokens.size());
  spec.vocabulary.resize(tokens.size());
  for (TokenId id = 0; id < std::ssize(tokens); ++id) {
    const std::string_view text = tokens[id];
    if (types[id] == unused) continue;
    if (text.empty() || !ids.emplace(text, id).second)
      throw file.error(prefix + "tokens", fmt::format("token {} is empty, or the same as another", id));
    const bool isAdded =
        types[id] == unknown || types[id] == control || types[id] == userDefined || spec.bos == id;
    if (isAdded) spec.added.push_back({std::string(text), id, types[id] != userDefined});
    // The text of an added token is not spelled, and so may read as other bytes.
    if (!isAdded || unspell(text).value_or(std::string(text)) == text) spec.vocabulary[id] = text;
  }
  const std::string key = prefix + "merges";
  const auto find = [&](std::string_view token) {
    const auto found = ids.find(token);
    if (found != ids.end() && !spec.vocabulary[found->second].empty()) return found->second;
    throw file.error(key, fmt::format("merge {} needs '{:.80}', which is not in the vocabulary",
                                      spec.merges.size() + 1, token));
  };
  std::string joined;
  for (const std::string_view merge : file.texts(key, mostTokens)) {
    const size_t space = merge.find(' ');
    if (space == std::string_view::npos)
      throw file.error(key, fmt::format("merge {} is not two tokens", spec.merges.size() + 1));
    joined.assign(merge).erase(space, 1);
    spec.merges.push_back({find(merge.substr(0, space)), find(merge.substr(space + 1)), find(joined)});
  }
}

void writeVocabulary(GgufWriter& file, const TokenizerSpec& spec, int64_t count) {
  std::vector<std::string> tokens = spec.vocabulary;
  tokens.resize(count);
  std::vector<int32_t> types(count, normal);
  for (const TokenizerSpec::Added& token : spec.added) {
    tokens[token.id] = token.text;
    types[token.id] = token.special ? control : userDefined;
  }
  for (int64_t id = 0; id < count; ++id) {
    if (tokens[id].empty()) std::tie(tokens[id], types[id]) = std::pair(fmt::format("[PAD{}]", id), unused);
  }
  std::vector<std::string> merges;
  merges.reserve(spec.merges.size());
  for (const TokenizerSpec::Merge& merge : spec.merges)
    merges.push_back(tokens[merge.left] + " " + tokens[merge.right]);
  file.set(prefix + "tokens", std::move(tokens));
  file.set(prefix + "token_type", std::move(types));
  file.set(prefix + "merges", std::move(merges));
}

}  // namespace

FieldProfile readTokenizer(const GgufFile& file, int64_t tokens) {
  const std::string_view model = file.text(prefix + "model", "none");
  if (model == "none" || model == "no_vocab") return {};
  if (model != "gpt2") throw file.error(prefix + "model", "only gpt2, which is byte-level BPE, is supported");
  if (file.flag(prefix + "add_eos_token", false))
    throw file.error(prefix + "add_eos_token", "only false is supported");
  const Splitting& splitting = readSplitting(file);
  const std::vector<std::string_view> texts = file.texts(prefix + "tokens", tokens);
  const auto idOf = [&](const std::string& key) {
    return static_cast<TokenId>(file.integer(prefix + key, 0, std::ssize(texts) - 1));
  };
  const auto textOf = [&](const std::string& key) { return file.has(prefix + key) ? texts[idOf(key)] : ""; };

  FieldProfile profile;
  TextFormat& format = profile.text;
  format.chatTemplate = file.text(templateKey, "");
  format.bosToken = textOf("bos_token_id");
  format.eosToken = textOf(endKeys[0]);
  format.startsWithBos = file.flag(prefix + "add_bos_token", splitting.isLlama3);
  TokenizerSpec spec{.patterns = splitting.patterns,
                     .gpt2Pattern = splitting.gpt2Pattern,
                     .ignoreMerges = splitting.isLlama3};
  if (format.startsWithBos) spec.bos = idOf("bos_token_id");
  readVocabulary(file, texts, spec);

  const auto endAt = [&](TokenId id) {
    if (std::ranges::count(format.endTokens, id) == 0) format.endTokens.push_back(id);
  };
  for (const char* key : endKeys) {
    if (file.has(prefix + key)) endAt(idOf(key));
  }
  for (const TokenizerSpec::Added& token : spec.added) {
    if (std::ranges::count(endTexts, token.text) > 0) endAt(token.id);
  }
  profile.names.tokenizer = toJson(spec);
  return profile;
}

void writeTokenizer(GgufWriter& file, FieldProfile profile, int64_t tokens) {
  file.set(prefix + "model", std::string(profile.names.tokenizer.empty() ? "no_vocab" : "gpt2"));
  if (profile.names.tokenizer.empty()) return;
  const Tokenizer tokenizer = completeForExport(profile);
  if (tokenizer.size() > tokens)
    throw InputError("the tokenizer has {} tokens, but the model only {}", tokenizer.size(), tokens);
  file.set(prefix + "pre", splittingOf(tokenizer.spec()).names[0]);
  writeVocabulary(file, tokenizer.spec(), tokens);

  const TextFormat& format = profile.text;
  std::optional<TokenId> bos = tokenizer.find(format.bosToken);
  if (format.startsWithBos || !bos) bos = tokenizer.bos();
  if (bos) file.set(prefix + "bos_token_id", static_cast<uint32_t>(*bos));
  file.set(prefix + "add_bos_token", format.startsWithBos && bos);
  std::vector<TokenId> ends = format.endTokens;
  std::erase_if(ends, [&](TokenId id) { return id >= tokens; });
  std::ranges::stable_partition(ends, [&](TokenId id) { return tokenizer.find(format.eosToken) == id; });
  for (size_t i = 0; i < std::min(ends.size(), endKeys.size()); ++i)
    file.set(prefix + endKeys.at(i), static_cast<uint32_t>(ends[i]));
  if (ends.size() > endKeys.size())
    warn(fmt::format("GGUF keeps only {} of the model's {} end tokens", endKeys.size(), ends.size()));
  if (!format.chatTemplate.empty()) file.set(templateKey, format.chatTemplate);
}

}  // namespace trestle
