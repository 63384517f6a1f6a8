#include "convert/marian_json.h"

#include "convert/json_fields.h"

namespace trestle {
namespace {

using namespace config_json;

bool isId(const json& value, int64_t tokens) {
  return value.is_number_unsigned() && value.get<uint64_t>() < static_cast<uint64_t>(tokens);
}

/// It may be a list of one.
int64_t readId(const Fields& config, const std::string& key, int64_t tokens,
               std::optional<int64_t> fallback = {}) {
  const json& value = config[key].is_array() && config[key].size() == 1 ? config[key][0] : config[key];
  if (value.is_null() && fallback) return *fallback;
  if (!isId(value, tokens)) throw config.error(key, fmt::format("expected one id below {}", tokens));
  return value.get<int64_t>();
}

Marian::Half readHalf(const Fields& config, const std::string& name, int64_t tokens, int64_t width) {
  const Marian::Half half{tokens, config.size(name + "_layers", {}, mostBlocks),
                          config.size(name + "_attention_heads"), config.size(name + "_ffn_dim")};
  if (width % half.heads != 0) throw config.error(name + "_attention_heads", "it must divide d_model");
  return half;
}

std::vector<int64_t> readBanned(const Fields& config, int64_t tokens, int64_t endId) {
  std::vector<int64_t> ids;
  for (const json& word : config["bad_words_ids"]) {
    if (!word.is_array() || word.size() != 1 || !isId(word[0], tokens))
      throw config.error("bad_words_ids", fmt::format("only words of one id below {} are supported", tokens));
    // As in `transformers`, a text can always end.
    if (word[0] != endId) ids.push_back(word[0].get<int64_t>());
  }
  return ids;
}

void refuseOtherSearches(const Fields& config) {
  config.supportOnly("do_sample", false);
  for (const char* key : {"min_length", "min_new_tokens", "no_repeat_ngram_size",
                          "encoder_no_repeat_ngram_size", "diversity_penalty", "penalty_alpha"})
    config.supportOnly(key, 0);
  for (const char* key : {"repetition_penalty", "encoder_repetition_penalty", "num_beam_groups",
                          "num_return_sequences", "guidance_scale"})
    config.supportOnly(key, 1);
  for (const char* key : {"forced_bos_token_id", "forced_decoder_ids", "force_words_ids", "constraints",
                          "sequence_bias", "suppress_tokens", "begin_suppress_tokens",
                          "exponential_decay_length_penalty", "stop_strings", "watermarking_config"}) {
    if (!config[key].empty()) throw config.error(key, "it is not supported; remove it");
  }
}

json tokenIds(const Marian& marian) {
  const Marian::Search& search = marian.search;
  return {{"pad_token_id", marian.padId},
          {"decoder_start_token_id", search.startId},
          {"eos_token_id", search.endId},
          {"forced_eos_token_id", search.forceEnd ? json(search.endId) : json()}};
}

}  // namespace

std::optional<Marian> marianFromConfig(std::string_view text) {
  const json file = parse(text);
  const Fields config(file);
  if (config.text("model_type") != "marian") return {};
  checkIsPlain(config);
  for (const char* key : {"is_encoder_decoder", "tie_word_embeddings", "static_position_embeddings"})
    config.supportOnly(key, true);
  for (const char* key : {"normalize_before", "normalize_embedding", "add_final_layer_norm"})
    config.supportOnly(key, false);

  Marian m{.width = config.size("d_model"),
           .positions = config.size("max_position_embeddings", 1024),
           .activation = readActivation(config, "activation_function", "gelu"),
           .scaled = config.flag("scale_embedding", false),
           .shared = config.flag("share_encoder_decoder_embeddings", true)};
  const int64_t tokens = config.size("vocab_size");
  m.encoder = readHalf(config, "encoder", tokens, m.width);
  m.decoder =
      readHalf(config, "decoder", m.shared ? tokens : config.size("decoder_vocab_size", tokens), m.width);
  m.padId = readId(config, "pad_token_id", std::min(tokens, m.decoder.tokens));
  m.search.startId = readId(config, "decoder_start_token_id", m.decoder.tokens, m.padId);
  m.search.endId = readId(config, "eos_token_id", m.decoder.tokens, 0);
  if (m.search.endId == m.padId) throw config.error("pad_token_id", "it must differ from eos_token_id");
  return m;
}

std::string toConfig(const Marian& marian) {
  json config = tokenIds(marian);
  config.update({{"model_type", "marian"},
                 {"architectures", json::array({"MarianMTModel"})},
                 {"torch_dtype", "float32"},
                 {"is_encoder_decoder", true},
                 {"d_model", marian.width},
                 {"max_position_embeddings", marian.positions},
                 {"activation_function", theirActivation(marian.activation)},
                 {"scale_embedding", marian.scaled},
                 {"share_encoder_decoder_embeddings", marian.shared},
                 {"vocab_size", marian.encoder.tokens},
                 {"decoder_vocab_size", marian.decoder.tokens}});
  for (const auto& [name, half] :
       {std::pair<std::string, Marian::Half>("encoder", marian.encoder), {"decoder", marian.decoder}}) {
    config[name + "_layers"] = half.blocks;
    config[name + "_attention_heads"] = half.heads;
    config[name + "_ffn_dim"] = half.hiddenWidth;
  }
  return toText(config);
}

Marian::Search searchFromConfig(std::string_view text, const Marian& marian) {
  const json file = parse(text);
  const Fields config(file);
  refuseOtherSearches(config);
  const int64_t tokens = marian.decoder.tokens;
  Marian::Search search{.startId = readId(config, "decoder_start_token_id", tokens, marian.search.startId),
                        .endId = readId(config, "eos_token_id", tokens, marian.search.endId),
                        .beams = config.size("num_beams", 1, 256),
                        .renormalize = config.flag("renormalize_logits", false),
                        .forceEnd = config.has("forced_eos_token_id")};
  if (readId(config, "forced_eos_token_id", tokens, search.endId) != search.endId)
    throw config.error("forced_eos_token_id", "only eos_token_id is supported");
  // max_length counts the start token.
  const int64_t longest = config.size("max_new_tokens", config.size("max_length", marian.positions + 1) - 1);
  if (longest < 1) throw config.error("max_length", "it leaves no room for a token");
  search.maxTokens = std::min(longest, marian.positions);
  if (config.has("length_penalty")) {
    if (!config["length_penalty"].is_number()) throw config.error("length_penalty", "expected a number");
    search.lengthPenalty = config["length_penalty"].get<double>();
  }
  search.earlyStopping =
      config["early_stopping"] == "never" ? "never" : fmt::format("{}", config.flag("early_stopping", false));
  search.bannedIds = readBanned(config, tokens, search.endId);
  return search;
}

std::string toGenerationConfig(const Marian& marian) {
  const Marian::Search& search = marian.search;
  json config = tokenIds(marian);
  config.update({{"max_length", search.maxTokens + 1},
                 {"num_beams", search.beams},
                 {"renormalize_logits", search.renormalize}});
  // `transformers` complains of these two if there are no beams.
  if (search.beams > 1) {
    config["length_penalty"] = search.lengthPenalty;
    config["early_stopping"] =
        search.earlyStopping == "never" ? json("never") : json(search.earlyStopping == "true");
  }
  for (const int64_t id : search.bannedIds) config["bad_words_ids"].push_back(json::array({id}));
  return toText(config);
}

PieceSettings pieceSettingsFromConfig(std::string_view text) {
  const json file = parse(text);
  const Fields config(file);
  if (!config["sp_model_kwargs"].empty())
    throw config.error("sp_model_kwargs", "settings for SentencePiece are not supported");
  const auto token = [&](const std::string& key, const std::string& fallback) {
    return config[key].is_object() ? config.object(key).text("content") : config.text(key, fallback);
  };
  const PieceSettings usual;
  return {token("unk_token", usual.unknown), token("eos_token", usual.end), token("pad_token", usual.pad),
          config.flag("separate_vocabs", false)};
}

std::string toTokenizerConfig(const PieceSettings& settings, int64_t positions) {
  return toText({{"tokenizer_class", "MarianTokenizer"},
                 {"unk_token", settings.unknown},
                 {"eos_token", settings.end},
                 {"pad_token", settings.pad},
                 {"separate_vocabs", settings.separate},
                 {"model_max_length", positions}});
}

PieceSpec pieceSpecFromVocabulary(std::string_view text, const PieceSettings& settings, int64_t tokens) {
  const json file = parse(text);
  const Fields vocabulary(file);
  PieceSpec spec;
  for (const auto& [piece, value] : file.get_ref<const json::object_t&>()) {
    if (!isId(value, tokens)) throw vocabulary.error(piece, fmt::format("expected an id below {}", tokens));
    const auto id = value.get<size_t>();
    spec.pieces.resize(std::max(spec.pieces.size(), id + 1));
    if (!spec.pieces[id].empty()) throw vocabulary.error(piece, "another piece has that id");
    spec.pieces[id] = piece;
  }
  spec.unknown = static_cast<TokenId>(readId(vocabulary, settings.unknown, tokens));
  spec.end = static_cast<TokenId>(readId(vocabulary, settings.end, tokens));
  spec.pad = static_cast<TokenId>(readId(vocabulary, settings.pad, tokens));
  return spec;
}

std::string toVocabulary(const PieceSpec& spec) {
  json vocabulary = json::object();
  for (size_t id = 0; id < spec.pieces.size(); ++id) {
    if (!spec.pieces[id].empty()) vocabulary[spec.pieces[id]] = id;
  }
  return toText(vocabulary);
}

}  // namespace trestle
