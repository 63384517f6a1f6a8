// Backbones and recurrent unrolling.
#include "test/support/engines.h"
#include "test/support/expect.h"
#include "test/support/models.h"

namespace trestle::test {
namespace {

using ::testing::ElementsAre;
using enum ReferenceLayersType;
using Strings = std::vector<std::string>;

/// Each layer as "name<inputs".
Strings wiring(const Model& model) {
  Strings lines;
  for (const auto& layer : model.layers())
    lines.push_back(layer->getName() + "<" + layer->getProperty("input_layers"));
  return lines;
}

TEST(ReferenceLayers, ABackboneIsTheCopiedStretchFromItsStartsToItsEnds) {
  const auto reference = modelOf({}, {"input|name=in|input_shape=9", "fully_connected|name=a|unit=2",
                                      "fully_connected|name=b|unit=2|shared_from=a", "flatten|name=after"});
  const auto model = modelOf({}, {"input|name=x|input_shape=2"});
  model->addWithReferenceLayers(reference->layers(), "One", {"x"}, {"a"}, {"b"}, BACKBONE);
  model->addWithReferenceLayers(reference->layers(), "two", {"one/b"}, {"a"}, {"a"}, BACKBONE);
  EXPECT_THAT(wiring(*model), ElementsAre("x<", "one/a<x", "one/b<one/a", "two/a<one/b"));
  EXPECT_THAT(model->weightNames(), ElementsAre("one/a:weight", "one/a:bias", "two/a:weight", "two/a:bias"));
  EXPECT_THAT(model->findLayer("one/b")->weightNames(), ElementsAre("one/a:weight", "one/a:bias"));
}

TEST(ReferenceLayers, StepsAreNamedAsInNntrainer) {
  const auto reference =
      modelOf({}, {"addition|name=sum|input_layers=p,q", "fully_connected|name=fc|unit=1"});
  const auto model = modelOf(
      {}, {"input|name=r/x/0|input_shape=1", "input|name=r/x/1|input_shape=1", "input|name=h|input_shape=1"});
  model->addWithReferenceLayers(
      reference->layers(), "r", {"x", "h"}, {"sum(0)", "sum(1)"}, {"fc"}, RECURRENT,
      {"unroll_for=2|recurrent_input=sum(1)|recurrent_output=fc|as_sequence=fc|input_is_sequence=x",
       "dynamic_time_seq=true"});
  EXPECT_THAT(wiring(*model), ElementsAre("r/x/0<", "r/x/1<", "h<", "r/sum/0<r/x/0,h", "r/fc/0<r/sum/0",
                                          "r/sum/1<r/x/1,r/fc/0", "r/fc/1<r/sum/1",
                                          "r/fc/concat_0<r/fc/0,r/fc/1", "r/fc<r/fc/concat_0"));
  EXPECT_THAT(model->weightNames(), ElementsAre("r/fc/0:weight", "r/fc/0:bias"));
  EXPECT_THAT(model->getOutputDimension(), ElementsAre(TensorDim(2, 1, 1)));
}

TEST(ReferenceLayers, AnInputOfTheModelCanFeedBack) {
  const auto reference = modelOf({}, {"pow|name=square|input_shape=1|exponent=2"});
  const auto model = createModel();
  model->addWithReferenceLayers(reference->layers(), "", {}, {"square"}, {"square"}, RECURRENT,
                                {"unroll_for=3|recurrent_input=square|recurrent_output=square"});
  EXPECT_THAT(model->inference({floats({1, 1}, {2})})[0].toVector(), isNear({256}, 1e-3F));
}

TEST(ReferenceLayers, MistakesAreNamedAndAddNothing) {
  const auto reference = modelOf({}, {"fully_connected|name=fc|unit=1", "flatten|name=flat"});
  const auto model = createModel();
  const auto add = [&](const Strings& starts, const std::string& properties) {
    return [=, &model, &reference] {
      model->addWithReferenceLayers(reference->layers(), "r", {"x"}, starts, {"fc"}, RECURRENT,
                                    {"recurrent_input=fc|recurrent_output=fc", properties});
    };
  };
  EXPECT_TRUE(refuses(add({"flat"}, ""), {"[fc] has no input"}));
  EXPECT_TRUE(refuses(add({"fc", "flat"}, ""), {"2 starts, not 1"}));
  EXPECT_TRUE(refuses(add({"fc(1)"}, ""), {"no input 1"}));
  EXPECT_TRUE(refuses(add({"fc"}, "recurrent_output=flot"), {"did you mean 'flat'?"}));
  EXPECT_TRUE(refuses(add({"fc"}, "recurrent_output=fc,flat"), {"one for each"}));
  EXPECT_TRUE(refuses(add({"fc"}, "as_sequence=flat"), {"not one of the ends"}));
  EXPECT_TRUE(refuses(add({"fc"}, "input_is_sequence=y"), {"not one of the inputs"}));
  EXPECT_TRUE(refuses(add({"fc"}, "unroll_for=60000"), {"100000 layers"}));
  EXPECT_TRUE(model->layers().empty());
}

constexpr int steps = 3;
constexpr int samples = 2;

/// A cell of 2 units, run over the rows of x from the state s. One sgd step subtracts the gradient itself.
std::unique_ptr<Model> unrolled(const std::string& cell, const std::string& engine) {
  const bool hasC = cell != "grucell";
  const auto reference = modelOf(
      {}, {cell + "|name=cell|unit=2|bias_initializer=he_uniform|input_layers=x,h" + (hasC ? ",c" : "")});
  auto model = modelOf({"loss=mse|batch_size=2|input_layers=x,s|engine=" + engine},
                       {"input|name=x|input_shape=3:4", "input|name=s|input_shape=2"});
  model->addWithReferenceLayers(
      reference->layers(), "r", hasC ? Strings{"x", "s", "s"} : Strings{"x", "s"},
      hasC ? Strings{"cell(0)", "cell(1)", "cell(2)"} : Strings{"cell(0)", "cell(1)"}, {"cell"}, RECURRENT,
      {"unroll_for=3|input_is_sequence=x|as_sequence=cell",
       hasC ? "recurrent_input=cell(1),cell(2)|recurrent_output=cell(0),cell(1)"
            : "recurrent_input=cell(1)|recurrent_output=cell"});
  model->setOptimizer(createOptimizer("sgd", {"learning_rate=1"}));
  return model;
}

const Array x = randomFloats({samples, 1, steps, 4}, 1);
const Array start = randomFloats({samples, 1, 1, 2}, 2);
const Array label = randomFloats({samples, steps, 1, 2}, 3);

/// The loss by the textbook's formulas, in double. `w` is weight_ih, weight_hh, bias_ih and bias_hh.
double plainLoss(bool isGru, const std::vector<double>& w) {
  const int width = isGru ? 6 : 8;
  const auto sigmoid = [](double v) { return 1 / (1 + std::exp(-v)); };
  double sum = 0;
  for (int sample = 0; sample < samples; ++sample) {
    std::array<double, 2> h{start.values<float>()[sample * 2L], start.values<float>()[sample * 2L + 1]};
    std::array<double, 2> c = h;
    for (int row = sample * steps; row < (sample + 1) * steps; ++row) {
      std::vector<double> a(width);
      std::vector<double> q(width);
      for (int j = 0; j < width; ++j) {
        a[j] = w[6 * width + j];
        for (int k = 0; k < 4; ++k) a[j] += x.values<float>()[row * 4 + k] * w[k * width + j];
        q[j] = w[7 * width + j] + h[0] * w[4 * width + j] + h[1] * w[5 * width + j];
      }
      for (int u = 0; u < 2; ++u) {
        const auto gate = [&](int number) { return sigmoid(a[2 * number + u] + q[2 * number + u]); };
        if (isGru) {
          h[u] = gate(0) * h[u] + (1 - gate(0)) * std::tanh(a[4 + u] + gate(1) * q[4 + u]);
        } else {
          c[u] = gate(1) * c[u] + gate(0) * std::tanh(a[4 + u] + q[4 + u]);
          h[u] = gate(3) * std::tanh(c[u]);
        }
        sum += std::pow(h[u] - label.values<float>()[row * 2 + u], 2);
      }
    }
  }
  return sum / static_cast<double>(label.count());
}

TRESTLE_ON_EVERY_ENGINE(Unrolled);

TEST_P(Unrolled, CellsHaveTheLossAndTheFiniteDifferencesOfThePlainRecurrence) {
  for (const std::string cell : {"grucell", "lstmcell", "zoneout_lstmcell"}) {
    const auto model = unrolled(cell, engine());
    model->setDataset(DatasetMode::train, createDataset({x, start}, {label}));
    const std::vector<float> before = allWeights(*model);
    const auto lossWith = [&](size_t weight, double change) {
      std::vector<double> weights(before.begin(), before.end());
      weights[weight] += change;
      return plainLoss(cell == "grucell", weights);
    };
    EXPECT_NEAR(model->train().at(0).train.loss, lossWith(0, 0), 1e-5) << cell;
    std::vector<float> expected = before;
    for (size_t i = 0; i < expected.size(); ++i)
      expected[i] -= static_cast<float>((lossWith(i, 1e-5) - lossWith(i, -1e-5)) / 2e-5);
    EXPECT_THAT(allWeights(*model), isNear(expected)) << cell;
    if (isSampled(engine())) break;
  }
}

TEST(ReferenceLayers, AnUnrolledModelReopensFromEachFormat) {
  const TempDir folder;
  const auto model = unrolled("zoneout_lstmcell", "cpu");
  model->setDataset(DatasetMode::train, createDataset({x, start}, {label}));
  model->train();
  model->save(folder.path() / "m.safetensors");
  model->save(folder.path() / "m.ini", ModelFormat::MODEL_FORMAT_INI_WITH_BIN);
  Model fromCheckpoint;
  fromCheckpoint.loadFromConfig(folder.path() / "m.safetensors");
  Model fromIni;
  fromIni.load(folder.path() / "m.ini", ModelFormat::MODEL_FORMAT_INI_WITH_BIN);
  for (Model* again : {&fromCheckpoint, &fromIni}) {
    EXPECT_EQ(again->inference({x, start})[0].toVector(), model->inference({x, start})[0].toVector());
    EXPECT_EQ(again->findLayer("r/cell/2")->getProperty("timestep"), "2");
  }
}

TEST(ReferenceLayers, ALayerThatSharesFromItselfOwnsItsWeights) {
  EXPECT_THAT(modelOf({}, {"fully_connected|name=fc/0|input_shape=1|unit=1|shared_from=fc/0"})->weightNames(),
              ElementsAre("fc/0:weight", "fc/0:bias"));
}

}  // namespace
}  // namespace trestle::test
