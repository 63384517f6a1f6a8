#include "convert/gguf.h"

#include <thread>

#include "convert/gguf_blocks.h"
#include "convert/gguf_settings.h"
#include "convert/gguf_tokenizer.h"
#include "engine/stored.h"
#include "model/datasets.h"
#include "model/runner.h"

namespace trestle {
namespace {

namespace fs = std::filesystem;

/// What a matrix with rows of this length becomes when `asked` is asked for.
const GgufType& typeFor(const GgufType& asked, int64_t columns, bool isHead) {
  const GgufType& fine = ggufType("Q6_K");
  // An error in the head goes straight into the scores.
  if (isHead && asked.bytes(256) < fine.bytes(256)) return typeFor(fine, columns, false);
  if (columns % info(asked.quantization).elements == 0) return ggufType(asked.name);
  if (columns % 32 != 0) return ggufType("F16");
  return ggufType(&asked == &fine ? "Q8_0" : "Q5_0");
}

}  // namespace

void loadGguf(Model& model, const fs::path& path, const std::vector<std::string>& overrides) {
  const auto mapped = std::make_shared<const MappedFile>(path);
  const GgufFile file = namingFile(path, [&] { return GgufFile(mapped); });
  const Decoder decoder = namingFile(path, [&] { return readDecoder(file); });
  const std::vector<WeightLayout> layout = layoutOf(decoder, ggufNaming(decoder.family));
  StoredTensors tensors = file.tensors();
  tensors.erase(rotaryFactorsName);
  namingFile(path, [&] { checkTensors(layout, tensors); });
  FieldProfile text = namingFile(path, [&] { return readTokenizer(file, decoder.tokens); });

  model.apply(describe(decoder, {path.string()}, overrides));
  Runner& runner = model.runner();
  namingFile(path, [&] { setWeights(model, layout, tensors); });
  if (text.names.tokenizer.empty()) warn(path.string() + " has no tokenizer");
  runner.profile.edit(runner.network.inputFields()[0]) = std::move(text);
}

std::map<std::string, int64_t> saveGguf(Model& model, const fs::path& path, const std::string& type) {
  const GgufType* asked = type.empty() ? nullptr : &ggufType(type);
  const Decoder decoder = nearestInGguf(guessDecoder(model));
  const std::map<std::string, std::string> names = matchWeights(decoder, model);
  const Naming naming = ggufNaming(decoder.family);
  const std::vector<WeightLayout> layout = layoutOf(decoder, naming);
  const std::string head = (decoder.tied ? naming.tokens : naming.head) + ".weight";
  const int64_t threads = model.threads.valueOr(std::thread::hardware_concurrency());

  GgufWriter file;
  writeDecoder(file, decoder);
  std::map<std::string, int64_t> counts;
  std::map<std::string_view, int64_t> numbers;
  for (const WeightLayout& weight : layout) {
    for (const WeightLayout::Piece& piece : weight.pieces) {
      const ModelPiece own(model, names.at(weight.name), weight, piece);
      const StoredRows* stored = own.stored();
      const GgufType* old = stored != nullptr ? &ggufType(stored->type.dtype, stored->quantization) : nullptr;
      const GgufType* chosen = old != nullptr && asked == nullptr ? old : &ggufType(DType::f32);
      if (asked != nullptr && piece.shape.size() == 2 && piece.name != naming.positions + ".weight")
        chosen = &typeFor(*asked, piece.shape[1], piece.name == head);
      file.add(piece.name, piece.shape, *chosen, [own, old, chosen, threads, &piece] {
        if (chosen == old) return own.storedBytes();
        return namingFile(piece.name,
                          [&] { return quantize(own.values().values<float>(), *chosen, threads); });
      });
      ++counts[std::string(chosen->name)];
      numbers[chosen->name] += piece.shape.count();
    }
  }
  const auto commonest =
      std::ranges::max_element(numbers, {}, [](const auto& entry) { return entry.second; });
  file.set("general.file_type", (asked != nullptr ? *asked : ggufType(commonest->first)).fileType);
  file.set("general.quantization_version", uint32_t{2});
  writeTokenizer(file, profileOf(model, true).of(model.runner().network.inputFields()[0]), decoder.tokens);
  file.write(path);
  return counts;
}

}  // namespace trestle
