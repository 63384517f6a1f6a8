#include "convert/marian_folder.h"

#include "convert/folder.h"
#include "convert/marian_json.h"
#include "layers/translation.h"
#include "model/model.h"
#include "model/runner.h"

namespace trestle {
namespace {

namespace fs = std::filesystem;

/// The source's and the target's, as a checkpoint keeps them.
using Tokenizers = std::array<std::string, 2>;

constexpr std::array modelFiles{"source.spm", "target.spm"};

const char* vocabularyFile(size_t side, const PieceSettings& settings) {
  return side == 1 && settings.separate ? "target_vocab.json" : "vocab.json";
}

Tokenizers readTokenizers(ModelFiles& files, const Marian& marian) {
  if (!files.find(modelFiles[0])) return {};
  const auto needed = [&](const std::string& file) {
    const std::optional<fs::path> path = files.find(file);
    if (!path) files.throwMissing(file, "it is part of the tokenizer");
    return *path;
  };
  const std::optional<fs::path> config = files.find("tokenizer_config.json");
  const PieceSettings settings = config ? parseFile(*config, pieceSettingsFromConfig) : PieceSettings{};
  Tokenizers tokenizers;
  PieceSpec spec;
  for (size_t side = 0; side < tokenizers.size(); ++side) {
    if (side == 0 || settings.separate) {
      spec = parseFile(needed(vocabularyFile(side, settings)), [&](std::string_view text) {
        PieceSpec read =
            pieceSpecFromVocabulary(text, settings, (side == 0 ? marian.encoder : marian.decoder).tokens);
        if (side == 0 && read.pad != marian.padId)
          throw InputError("{} is {}, but pad_token_id is {}", settings.pad, read.pad, marian.padId);
        return read;
      });
    }
    spec.start = static_cast<TokenId>(marian.search.startId);
    spec.model = parseFile(needed(modelFiles[side]), [](const std::string& bytes) {
      return PieceTokenizer({.model = bytes}).spec().model;
    });
    tokenizers[side] = toJson(spec);
  }
  return tokenizers;
}

void writeTokenizers(const Tokenizers& tokenizers, int64_t positions, const fs::path& folder) {
  const std::array specs{pieceSpecFromJson(tokenizers[0]), pieceSpecFromJson(tokenizers[1])};
  const std::vector<std::string>& pieces = specs[0].pieces;
  const PieceSettings settings{pieces[specs[0].unknown], pieces[specs[0].end], pieces[specs[0].pad],
                               pieces != specs[1].pieces};
  for (size_t side = 0; side < specs.size(); ++side) {
    writeText(folder / modelFiles[side], specs[side].model);
    writeText(folder / vocabularyFile(side, settings), toVocabulary(specs[side]));
  }
  writeText(folder / "tokenizer_config.json", toTokenizerConfig(settings, positions));
}

std::string& tokenizerOf(Model& model, size_t side) {
  Runner& runner = model.runner();
  return runner.profile.edit(runner.network.inputFields().at(side)).names.tokenizer;
}

}  // namespace

bool loadMarian(Model& model, ModelFiles& files, const fs::path& config,
                const std::vector<std::string>& overrides) {
  std::optional<Marian> marian = parseFile(config, marianFromConfig);
  if (!marian) return false;
  marian->search = parseFile(files.find("generation_config.json").value_or(config),
                             [&](std::string_view text) { return searchFromConfig(text, *marian); });
  const Tokenizers tokenizers = readTokenizers(files, *marian);
  model.apply(describe(*marian, {config.string()}, overrides));

  StoredTensors tensors = mapTensors(files);
  const std::vector<WeightLayout> layout = layoutOf(*marian);
  namingFile(files.name, [&] {
    dropRedundant(tensors, *marian);
    checkTensors(layout, tensors);
  });
  model.compile();
  namingFile(files.name, [&] { setWeights(model, layout, tensors); });
  if (tokenizers[0].empty()) warn(fmt::format("{} has no {}", files.name, modelFiles[0]));
  for (size_t side = 0; side < tokenizers.size(); ++side) tokenizerOf(model, side) = tokenizers[side];
  return true;
}

bool saveMarian(Model& model, const fs::path& folder) {
  if (findInput<TranslationTarget>(model.layers()) == nullptr) return false;
  // What is compared with the model is what a reader will make of the files.
  const Marian guess = guessMarian(model);
  Marian marian = marianFromConfig(toConfig(guess)).value_or(guess);
  marian.search = searchFromConfig(toGenerationConfig(guess), marian);
  const std::map<std::string, std::string> names = matchWeights(marian, model);

  createFolder(folder);
  writeSafetensors(folder / "model.safetensors",
                   {tensorsOf(model, layoutOf(marian), names), {{"format", "pt"}}});
  if (const Tokenizers tokenizers{tokenizerOf(model, 0), tokenizerOf(model, 1)}; !tokenizers[0].empty())
    writeTokenizers(tokenizers, marian.positions, folder);
  writeText(folder / "generation_config.json", toGenerationConfig(marian));
  // Last, so that a folder whose writing was cut short does not load.
  writeText(folder / "config.json", toConfig(marian));
  return true;
}

}  // namespace trestle
