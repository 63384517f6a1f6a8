// What scripts/fuzz feeds to each parser. A parser may take its input or throw InputError; anything else is a
// finding. $TRESTLE_FUZZ names the target, and seeds.py has examples for each.
#include <cstdlib>
#include <numeric>

#include "convert/gguf_settings.h"
#include "convert/gguf_tokenizer.h"
#include "convert/hugging_face_json.h"
#include "convert/keras_layers.h"
#include "convert/marian_json.h"
#include "convert/onnx/document.h"
#include "convert/renames.h"
#include "data/dataset.h"
#include "formats/description_json.h"
#include "formats/idx.h"
#include "formats/image.h"
#include "formats/ini.h"
#include "formats/nntrainer_bin.h"
#include "formats/npy.h"
#include "formats/torch_file.h"
#include "language/chat_template.h"
#include "language/openai.h"
#include "model/model.h"
#include "model/network.h"

namespace trestle {
namespace {

struct Input {
  std::string_view bytes;
  /// A file with the same bytes.
  std::string path;
};

/// AddressSanitizer does not guard a mapped file, so a view that leaves one must be noticed here.
void expectInside(std::span<const std::byte> part, std::span<const std::byte> whole) {
  if (!part.empty() &&
      (part.data() < whole.data() || part.data() + part.size() > whole.data() + whole.size()))
    throw Error("a view leaves its file");
}

void ini(const Input& input) {
  const Description sections = readIni(input.path);
  toIni(descriptionFromJson(toJson(sections), {}));
}

void layers(const Input& input) {
  const Description sections = readIni(input.path);
  if (sections.size() > 100) return;  // Right, but slow.
  Model model;
  model.apply(sections);
  const Network network(model.layers(), model);
}

void csv(const Input& input) {
  const Field numbers{"numbers", {1, 1, 2}};
  const Field words{"word", {1, 1, 1}, Field::Role::input, 8};
  const Field classes{"out", {1, 1, 3}, Field::Role::classes};
  const std::array<std::vector<Field>, 4> models{{{numbers, classes},
                                                  {words, numbers, {"out", {1, 1, 1}, Field::Role::binary}},
                                                  {numbers, {"out", {1, 1, 1}, Field::Role::values}},
                                                  {numbers}}};
  const size_t choice = input.bytes.size();
  const auto table =
      createDataset("csv", {"path=" + input.path, choice % 8 < 4 ? "cache_mib=0" : "cache_mib=1"});
  const std::unique_ptr<Samples> samples = table->open(models.at(choice % models.size()), 0);
  std::vector<int64_t> rows(samples->size());
  std::iota(rows.begin(), rows.end(), 0);
  for (size_t i = 0; const Column& column : samples->columns())
    samples->gather(rows, i++, std::vector<std::byte>(rows.size() * column.sampleBytes()).data());
}

void text(const Input& input) {
  using enum TextFile::Unit;
  for (const TextFile::Unit unit : {file, paragraph, line, json}) {
    const TextFile documents(input.path, unit, "text");
    for (const std::string_view block : documents.blocks()) documents.read(block, [](const Document&) {});
  }
}

void npy(const Input& input) {
  mapNpy(input.path);
  readNpy(input.path);
}

void idx(const Input& input) {
  mapIdx(input.path);
  readIdx(input.path);
}

void image(const Input& input) {
  if (imageShape(input.path).count() > 1 << 20) return;  // Right, but slow.
  const Dims shape{std::array{1, 3, 4}.at(input.bytes.size() % 3), 5, 7};
  std::vector<std::byte> pixels(shape.count());
  readImage(input.path, shape, pixels);
}

void safetensors(const Input& input) {
  for (const auto& [name, tensor] : mapSafetensors(input.path))
    expectInside(tensor.bytes, tensor.file->bytes());
  readSafetensors(input.path);
}

void description(const Input& input) { toIni(descriptionFromJson(std::string(input.bytes), {})); }

void profile(const Input& input) { toJson(profileFromJson(std::string(input.bytes))); }

void pieces(const Input& input) { toJson(pieceSpecFromJson(std::string(input.bytes))); }

void gguf(const Input& input) {
  const GgufFile file(std::make_shared<const MappedFile>(input.path));
  for (const auto& [name, tensor] : file.tensors()) expectInside(tensor.bytes, tensor.file->bytes());
  readTokenizer(file, readDecoder(file).tokens);
}

void torch(const Input& input) {
  for (const auto& [name, tensor] : mapTorchFile(input.path)) tensor.decode();
}

void bin(const Input& input) { readBin(input.path, {{2, 3}, {3}}, {true, true}); }

void tokenizer(const Input& input) {
  const Tokenizer tokenizer(tokenizerFromJson(input.bytes));
  Tokenizer::Decoder decoder(tokenizer);
  const std::string_view end =
      input.bytes.substr(input.bytes.size() - std::min<size_t>(input.bytes.size(), 400));
  for (const TokenId id :
       tokenizer.encode(fmt::format("{}e\u0301 \xff<|endoftext|> 12", end), Specials::asTokens))
    decoder.push(id);
  toJson(tokenizer.spec());
}

void onnxFile(const Input& input) {
  onnx::Document document =
      onnx::parse(std::as_bytes(std::span(input.bytes)), nullptr,
                  [](const std::string&, int64_t, int64_t) -> std::shared_ptr<const std::byte> {
                    throw InputError("no file");
                  });
  onnx::prune(document.graph);
  for (const auto& [name, constant] : document.graph.constants) constant.array();
  for (const onnx::Port& port : document.graph.inputs) toString(port);
}

/// The template, then roles and contents in turn, with zero bytes between.
void chat(const Input& input) {
  static const Tokenizer tokenizer = [] {
    TokenizerSpec spec = Tokenizer::bytes().spec();
    for (const char* token : {"<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"})
      spec.added.push_back({token, spec.added.back().id + 1});
    return Tokenizer(spec);
  }();
  const std::vector<std::string> parts = split(input.bytes, '\0');
  std::vector<Message> messages;
  for (size_t i = 1; i + 1 < parts.size(); i += 2) messages.push_back({parts[i], parts[i + 1]});
  applyChatTemplate({parts[0], std::string(documentToken)}, messages, tokenizer);
}

void keras(const Input& input) { describeKeras(config_json::parse(input.bytes), {}); }

/// One object stands for each file of a Hugging Face folder in turn.
void config(const Input& input) {
  endTokensIn(input.bytes);
  formatFromTokenizerConfig(input.bytes);
  pieceSettingsFromConfig(input.bytes);
  if (input.bytes.find("weight_map") != std::string_view::npos) {
    shardsInIndex(input.bytes);
  } else if (input.bytes.find("<unk>") != std::string_view::npos) {
    pieceSpecFromVocabulary(input.bytes, {}, 8);
  } else if (const std::optional<Marian> marian = marianFromConfig(input.bytes)) {
    searchFromConfig(input.bytes, *marian);
  } else {
    decoderFromConfig(input.bytes);
  }
}

void renames(const Input& input) {
  Renames rules({input.path});
  for (const char* name : {"", "a", "features.0.weight", "encoder.layer.11.attention.query.bias"})
    rules.apply(name);
}

void request(const Input& input) {
  static Model model;
  static const LanguageModel language = [] {
    model.apply({{"in", parseSettings({"type=embedding | input_shape=256 | in_dim=259 | out_dim=2"})},
                 {"out", parseSettings({"type=fully_connected | unit=259"})}});
    return LanguageModel(model);
  }();
  try {
    const openai::Call call({language, "m", language.context(), 0},
                            input.bytes.find("messages") != std::string_view::npos, input.bytes);
  } catch (const openai::Problem& problem) {
    throw InputError("{}", problem.json());
  }
}

const std::map<std::string, void (*)(const Input&)> targets{
    {"bin", bin},
    {"chat", chat},
    {"config", config},
    {"csv", csv},
    {"description", description},
    {"gguf", gguf},
    {"idx", idx},
    {"image", image},
    {"ini", ini},
    {"keras", keras},
    {"layers", layers},
    {"npy", npy},
    {"onnx", onnxFile},
    {"openai", request},
    {"pieces", pieces},
    {"profile", profile},
    {"renames", renames},
    {"safetensors", safetensors},
    {"text", text},
    {"tokenizer", tokenizer},
    {"torch", torch},
};

/// Counts the inputs that are taken. None would mean that the seeds no longer reach into the parser.
struct Run {
  Run() {
    setWarningHandler([](const std::string&) {});
  }
  Run(const Run&) = delete;
  Run& operator=(const Run&) = delete;
  ~Run() { std::fprintf(stderr, "stat::accepted: %zu\n", accepted); }

  void (*target)(const Input&) = targets.at(std::getenv("TRESTLE_FUZZ"));
  size_t accepted = 0;
};

}  // namespace
}  // namespace trestle

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static trestle::Run run;
  const std::string_view bytes(reinterpret_cast<const char*>(data), size);
  const trestle::MemoryFile file(bytes);
  try {
    run.target({bytes, file.path()});
    ++run.accepted;
  } catch (const trestle::InputError&) {
    // Not kept for further changes: broken trees would crowd out the few that reach far.
    if (bytes.starts_with('{')) return -1;
  }
  return 0;
}
