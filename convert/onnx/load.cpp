// An ONNX file as a whole model, or run on its own.
#include "convert/onnx/importer.h"
#include "convert/onnx/layer.h"
#include "convert/onnx/onnx.h"
#include "convert/onnx/ports.h"
#include "convert/onnx/weights.h"
#include "formats/ini.h"
#include "formats/npy.h"
#include "model/model.h"
#include "tensor/evaluate.h"

namespace trestle {
namespace {

using namespace onnx;

constexpr const char* layerName = "onnx";
constexpr const char* guessed = "a guess";

/// The usual size of an image, or length of a text.
Dims guessSizes(Dims sizes) {
  const bool isImage = sizes.size() == 3;
  if (isImage && sizes[0] < 0) sizes[0] = 3;
  std::ranges::replace(sizes, -1, isImage ? 224 : 128);
  return sizes;
}

/// The sizes of a sample in an array that has the port's axes, with or without the batch.
std::optional<Dims> sizesIn(const std::string& file, const Dims& stated) {
  if (!toLower(file).ends_with(".npy")) return std::nullopt;
  const std::optional<MappedArray> mapped = mapNpy(file);
  const Dims shape = mapped ? mapped->type.shape : readNpy(file).shape();
  if (shape.size() < stated.size() || shape.count() == 0) return std::nullopt;
  const Dims sizes = shape.slice(shape.size() - stated.size(), shape.size());
  const auto fits = [](int64_t wanted, int64_t size) { return wanted < 0 || wanted == size; };
  return std::ranges::equal(stated, sizes, fits) ? std::optional(sizes) : std::nullopt;
}

}  // namespace

void loadOnnx(Model& model, const std::filesystem::path& path, const std::vector<std::string>& overrides) {
  const Origin origin{path.string(), {}};
  const auto isForGraph = [](const std::string& text) {
    return toLower(trim(text.substr(0, text.rfind('.', text.find('='))))) == layerName;
  };
  // The graph's own settings come first, since they decide which inputs there are.
  Description own{
      {layerName, {{"type", "onnx"}, {"model_path", path.string()}, {"name", layerName}}, origin}};
  for (const std::string& text : overrides) {
    if (isForGraph(text)) applyOverride(own, text);
  }
  const std::shared_ptr<Layer> layer = layerTypes().create(own[0]);
  const auto* imported = dynamic_cast<const GraphLayer*>(layer.get());
  if (imported == nullptr) throw layer->error("must keep its type");
  const Graph& graph = imported->graph();

  Description sections{{"model", {}, origin}};
  std::set<std::string> taken{layerName};
  std::vector<std::string> inputs;
  for (const Port& port : graph.inputs) {
    const Dims sizes = sampleSizes(graph, port);
    const std::string& name = inputs.emplace_back(
        plainName(isReservedSection(toLower(port.name)) ? port.name + "_in" : port.name, taken));
    const Setting shape{"input_shape",
                        toColonString(asSample(guessSizes(sizes))),
                        {sizes.contains(-1) ? guessed : origin.place}};
    sections.push_back({name, {{"type", "input"}, shape}, origin});
  }
  sections[0].set({"input_layers", join(inputs), origin});
  if (!layer->inputLayers.has()) layer->set({"input_layers", join(inputs), origin});
  const auto before = std::ssize(sections);
  for (const std::string& text : overrides) {
    if (!isForGraph(text)) applyOverride(sections, text);
  }
  // Layers that the overrides add come after the graph.
  const auto added =
      std::stable_partition(sections.begin() + before, sections.end(),
                            [](const Section& section) { return isReservedSection(section.name); });
  model.apply({sections.begin(), added});
  model.addLayer(layer);
  if (added != sections.end()) model.apply({added, sections.end()});
}

void fitOnnxInputs(Model& model, const std::vector<std::string>& files) {
  const std::vector<std::string> order = model.inputLayers.valueOr({});
  for (const std::shared_ptr<Layer>& layer : model.layers()) {
    const auto* imported = dynamic_cast<const GraphLayer*>(layer.get());
    if (imported == nullptr || !layer->inputLayers.has()) continue;
    const Graph& graph = imported->graph();
    for (size_t i = 0; i < std::min(graph.inputs.size(), layer->inputLayers->size()); ++i) {
      const std::shared_ptr<Layer> input = model.findLayer((*layer->inputLayers)[i].layer);
      if (!input || input->getType() != "input" || input->inputShape.given() == nullptr) continue;
      const Dims stated = sampleSizes(graph, graph.inputs[i]);
      const size_t number = std::ranges::find(order, input->getName()) - order.begin();
      // Only a model that is nothing but the graph is sure to work for other sizes.
      const bool follows = stated.contains(-1) && files.size() == order.size() && number < files.size() &&
                           model.layers().size() == order.size() + 1;
      if (const std::optional<Dims> sizes = follows ? sizesIn(files[number], stated) : std::nullopt) {
        input->set({"input_shape", toColonString(asSample(*sizes)), {files[number]}});
      } else if (const Setting& shape = *input->inputShape.given(); shape.origin.place == guessed) {
        warn(fmt::format("the input {} has open sizes, taken as {}; choose with --set {}.input_shape=C:H:W",
                         toString(graph.inputs[i]), shape.value, input->getName()));
      }
    }
  }
}

std::vector<Constant> onnx::run(Document document, const std::vector<Constant>& inputs,
                                const std::string& engine) {
  prune(document.graph);
  checkSupported(document);
  const SiteScope scope(Site{layerName, engine});
  Importer importer(document.opset);
  Tensors arguments;
  std::vector<Feed> feeds;
  for (const Constant& input : inputs)
    feeds.push_back({arguments.emplace_back(importer.input(input)), input.array()});
  const Tensors outputs = importer.run(document.graph, arguments);
  std::vector<Constant> results;
  for (Array& values : evaluate(outputs, feeds)) {
    const ElementType& element = importer.elementOf(outputs[results.size()]);
    results.emplace_back(Constant::of(std::move(values))).element = &element;
  }
  return results;
}

}  // namespace trestle
