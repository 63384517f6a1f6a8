// nntrainer's single-layer test vectors: weights, inputs, outputs, gradients, weights again, derivatives.
#include <nlohmann/json.hpp>

#include "engine/variable.h"
#include "graph/ops/elementwise.h"
#include "model/runner.h"
#include "tensor/evaluate.h"
#include "test/support/engines.h"
#include "test/support/models.h"

namespace trestle::test {
namespace {

using nlohmann::json;

Dims shapeOf(const json& text) {
  Dims shape;
  for (const std::string& size : split(text.get<std::string>(), ':')) shape.push_back(std::stoll(size));
  return shape;
}

class Records {
 public:
  explicit Records(const std::filesystem::path& path) : file_(path, std::ios::binary) {}

  std::vector<float> next() {
    uint32_t count = 0;
    file_.read(reinterpret_cast<char*>(&count), sizeof count);
    std::vector<float> values(count);
    file_.read(reinterpret_cast<char*>(values.data()), static_cast<std::streamsize>(count * sizeof(float)));
    return values;
  }

 private:
  std::ifstream file_;
};

void expectMatch(const Array& ours, const std::vector<float>& theirs, bool randomMask) {
  std::vector<float> values = ours.toVector();
  ASSERT_EQ(values.size(), theirs.size());
  for (size_t i = 0; randomMask && i < values.size(); ++i) {
    if (values[i] == 0 || theirs[i] == 0) values[i] = theirs[i];
  }
  EXPECT_THAT(values, isNear(theirs));
}

void checkCase(const json& row, const std::filesystem::path& folder, const std::string& engine) {
  std::vector<Dims> shapes;
  std::vector<std::string> texts;
  for (const json& text : row["input_shapes"]) {
    // A channels-last fully connected layer works along C, which is what ours does along W.
    const Dims shape = shapeOf(text);
    shapes.push_back(row["format"] == "nhwc" ? Dims{shape[0], shape[2], shape[3], shape[1]} : shape);
    texts.push_back(toColonString(shapes.back()));
  }
  const auto model =
      modelOf({"engine=" + engine},
              {join({row["type"], "input_shape=" + join(texts), join(row["properties"], "|")}, "|")});
  Runner& runner = model->runner();
  const std::vector<const Weight*>& weights = runner.network.weights();
  ASSERT_EQ(weights.size(), row["weights"].size());

  Records records(folder / row["file"].get<std::string>());
  for (const Weight* weight : weights)
    runner.write(*weight->variable, Array(weight->spec.shape, records.next()));
  const SiteScope scope(runner.network.home());
  Program program;
  for (const Dims& shape : shapes) program.inputs.push_back(placeholder({DType::f32, shape}));
  const Trace trace = runner.network.trace(program.inputs, !row["inference_mode"].get<bool>());
  const Tensors& outputs = trace.outputs[0];
  Tensors seeds;
  for (const Tensor& output : outputs) seeds.push_back(full(output.type(), 2));
  Tensors wrt;
  for (size_t i = 0; i < weights.size(); ++i) {
    if (row["weights"][i]["trainable"]) wrt.push_back(weights[i]->variable->tensor());
  }
  const size_t trained = wrt.size();
  wrt.insert(wrt.end(), program.inputs.begin(), program.inputs.end());
  program.outputs = gradients(outputs, seeds, wrt);
  program.outputs.insert(program.outputs.end(), outputs.begin(), outputs.end());
  for (const auto& entry : trace.updates) program.updates.push_back(entry.second);

  Plan plan(runner.runtime, program);
  for (size_t i = 0; i < shapes.size(); ++i) plan.feed(i, Array(shapes[i], records.next()).bytes());
  for (int run = 0; run < 5; ++run) plan.run();
  const auto compare = [&](size_t number, bool skipped) {
    const std::vector<float> expected = records.next();
    if (!skipped)
      expectMatch(fetch(plan, number, program.outputs[number].type()), expected, row["dropout_match"]);
  };
  for (size_t i = 0; i < outputs.size(); ++i) compare(wrt.size() + i, false);
  for (size_t i = 0; i < trained; ++i) compare(i, row["skip_gradient"]);
  for (const Weight* weight : weights) expectMatch(runner.read(*weight->variable), records.next(), false);
  for (size_t i = trained; i < wrt.size(); ++i) compare(i, row["skip_derivative"]);
}

TRESTLE_ON_EVERY_ENGINE(Goldens);

TEST_P(Goldens, EveryCaseMatches) {
  const std::filesystem::path folder = sharedDir() / "nntrainer" / "layer-goldens";
  std::ifstream manifest(folder / "manifest.jsonl");
  if (!manifest) GTEST_SKIP() << "nntrainer's test vectors are not in ../shared";
  int checked = 0;
  for (std::string line; std::getline(manifest, line);) {
    const json row = json::parse(line);

    SCOPED_TRACE(row["name"].get<std::string>());
    checkCase(row, folder, engine());
    ++checked;
  }
  EXPECT_EQ(checked, 75);
}

}  // namespace
}  // namespace trestle::test
