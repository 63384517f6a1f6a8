#include "convert/hugging_face.h"

#include "convert/convert.h"
#include "convert/decoder_weights.h"
#include "convert/folder.h"
#include "convert/hugging_face_json.h"
#include "convert/marian_folder.h"
#include "convert/text_format.h"
#include "formats/utf8.h"
#include "model/datasets.h"
#include "model/runner.h"

namespace trestle {
namespace {

namespace fs = std::filesystem;

/// `bare` is for files saved from the body alone, as GPT-2's own were, whose names lack its prefix.
Naming namingOf(const Decoder& decoder, bool bare = false) {
  if (decoder.family == Decoder::Family::gpt2) {
    const std::string body = bare ? "" : "transformer.";
    return {.tokens = body + "wte",
            .positions = body + "wpe",
            .norm = body + "ln_f",
            .head = "lm_head",
            .block = body + "h.",
            .norm1 = "ln_1",
            .qkv = {"attn.c_attn"},
            .output = "attn.c_proj",
            .norm2 = "ln_2",
            .up = "mlp.c_fc",
            .down = "mlp.c_proj"};
  }
  const std::string body = bare ? "" : "model.";
  const bool isNanoChat = decoder.family == Decoder::Family::nanochat;
  return {.tokens = body + "embed_tokens",
          .norm = body + "norm",
          .head = "lm_head",
          .block = body + "layers.",
          .norm1 = "input_layernorm",
          .qkv = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"},
          .output = "self_attn.o_proj",
          .norm2 = "post_attention_layernorm",
          .gate = "mlp.gate_proj",
          .up = isNanoChat ? "mlp.fc1" : "mlp.up_proj",
          .down = isNanoChat ? "mlp.fc2" : "mlp.down_proj",
          .transposed = true,
          .pairs = isNanoChat ? Decoder::Pairs::swappedHalves : Decoder::Pairs::halves};
}

/// Older files also have masks, rotary frequencies, and a second copy of a tied table.
void dropRedundant(StoredTensors& tensors, const Decoder& decoder, const Naming& naming) {
  std::erase_if(tensors, [](const auto& entry) {
    const std::string& name = entry.first;
    return name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") ||
           name.ends_with("rotary_emb.inv_freq");
  });
  if (!decoder.tied) return;
  auto head = tensors.extract(naming.head + ".weight");
  if (head.empty()) return;
  const auto [table, isOnlyCopy] = tensors.try_emplace(naming.tokens + ".weight", head.mapped());
  if (!isOnlyCopy && !sameBytes(table->second.bytes, head.mapped().bytes))
    throw InputError("tie_word_embeddings is true, but {} differs from {}", head.key(), table->first);
}

std::string checkedTemplate(const std::string& text) {
  if (validUtf8Start(text).size() != text.size()) throw InputError("it is not UTF-8");
  return text;
}

FieldProfile readText(ModelFiles& files, const fs::path& config, const Decoder& decoder) {
  FieldProfile profile;
  TextFormat& format = profile.text;
  if (const auto path = files.find("tokenizer_config.json"))
    format = parseFile(*path, formatFromTokenizerConfig);
  if (const auto path = files.find("chat_template.jinja"))
    format.chatTemplate = parseFile(*path, checkedTemplate);
  if (const auto path = files.find("generation_config.json"))
    format.endTokens = parseFile(*path, endTokensIn);
  if (format.endTokens.empty()) format.endTokens = parseFile(config, endTokensIn);
  if (const auto path = files.find("tokenizer.json")) {
    const Tokenizer tokenizer = Tokenizer::load(*path);
    if (tokenizer.size() > decoder.tokens)
      throw InputError("{} has {} tokens, but vocab_size is {}", path->string(), tokenizer.size(),
                       decoder.tokens);
    profile.names.tokenizer = toJson(tokenizer.spec());
    format.startsWithBos = tokenizer.spec().bos.has_value();
  }
  return profile;
}

/// Returns the id of its BOS token.
std::optional<TokenId> saveTokenizer(FieldProfile& profile, const fs::path& folder) {
  const Tokenizer tokenizer = completeForExport(profile);
  const TextFormat& format = profile.text;
  TokenizerSpec spec = tokenizer.spec();
  if (format.startsWithBos) spec.bos = tokenizer.bos();
  writeText(folder / "tokenizer.json", toJson(spec) + "\n");
  writeText(folder / "tokenizer_config.json", toTokenizerConfig(format));
  return tokenizer.find(format.bosToken);
}

}  // namespace

void loadHuggingFace(Model& model, ModelFiles& files, const std::vector<std::string>& overrides) {
  const std::optional<fs::path> config = files.find("config.json");
  if (!config)
    files.throwMissing("config.json", "a model is an INI file, a checkpoint or a Hugging Face folder");
  if (loadMarian(model, files, *config, overrides)) return;
  const Decoder decoder = parseFile(*config, decoderFromConfig);
  FieldProfile text = readText(files, *config, decoder);
  model.apply(describe(decoder, {config->string()}, overrides));

  StoredTensors tensors = mapTensors(files);
  const Naming naming = namingOf(decoder, tensors.contains(namingOf(decoder, true).norm + ".weight"));
  const std::vector<WeightLayout> layout = layoutOf(decoder, naming);
  namingFile(files.name, [&] {
    dropRedundant(tensors, decoder, naming);
    checkTensors(layout, tensors);
  });
  Runner& runner = model.runner();
  namingFile(files.name, [&] { setWeights(model, layout, tensors); });
  if (text.names.tokenizer.empty()) warn(files.name + " has no tokenizer.json");
  runner.profile.edit(runner.network.inputFields()[0]) = std::move(text);
}

void saveHuggingFace(Model& model, const fs::path& folder) {
  std::error_code problem;
  if (fs::exists(folder, problem) && !(fs::is_directory(folder, problem) && fs::is_empty(folder, problem)))
    throw InputError("{} is already there; remove it, or choose another name", folder.string());
  if (saveMarian(model, folder)) return;
  // What is compared with the model is what a reader will make of the file.
  const Decoder guess = guessDecoder(model);
  Decoder decoder = decoderFromConfig(toConfig(guess, {}, {}));
  std::tie(decoder.pairs, decoder.joined) = std::pair(guess.pairs, guess.joined);
  const std::map<std::string, std::string> names = matchWeights(decoder, model);
  FieldProfile own = profileOf(model, true).of(model.runner().network.inputFields()[0]);

  createFolder(folder);
  writeSafetensors(folder / "model.safetensors",
                   {tensorsOf(model, layoutOf(decoder, namingOf(decoder)), names), {{"format", "pt"}}});
  const std::optional<TokenId> bos = own.names.tokenizer.empty() ? std::nullopt : saveTokenizer(own, folder);
  writeText(folder / "generation_config.json", toGenerationConfig(bos, own.text.endTokens));
  // Last, so that a folder whose writing was cut short does not load.
  writeText(folder / "config.json", toConfig(decoder, bos, own.text.endTokens));
}

}  // namespace trestle
