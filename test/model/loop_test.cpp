// Layers and optimizers in hand-written loops.
#include <set>

#include "layers/loss.h"
#include "model/descent.h"
#include "test/support/models.h"
#include "test/tensor/support.h"

namespace trestle::test {
namespace {

struct LayerCase {
  std::string layer;
  /// Of the inputs, and for a loss of the label too.
  std::vector<Dims> shapes{{3, 4, 4, 6}};
  /// The input that holds ids, if any.
  size_t ids = SIZE_MAX;
};

std::vector<LayerCase> layerCases() {
  const Dims image{3, 4, 4, 6};
  const Dims row{3, 5};
  const Dims sequence{3, 4, 6};
  std::vector<LayerCase> cases{
      {"activation|activation=gelu"},
      {"attention|causal_mask=true", {sequence, sequence}},
      {"channel_shuffle|split_number=2"},
      {"centroid_knn|num_class=3", {row}},
      {"concat|axis=2", {image, image}},
      {"conv1d|filters=3|kernel_size=2", {{3, 4, 1, 6}}},
      {"conv2d|filters=6|kernel_size=3,3|padding=same|groups=2|activation=tanh"},
      {"conv2d|filters=5|kernel_size=2,3|stride=2,1|flatten=true"},
      {"conv2dtranspose|filters=2|kernel_size=2,2|stride=2,2"},
      {"dropout|dropout_rate=0.3"},
      {"embedding|in_dim=4|out_dim=3", {row}, 0},
      {"fully_connected|unit=7|lora_rank=2", {sequence}},
      {"feed_forward|unit=5|gated=true", {sequence}},
      {"token_head|unit=4|soft_cap=2|biased=true", {sequence}},
      {"translation_source|pad_id=3", {row}, 0},
      {"translation_target|start_id=3|end_id=0", {row}},
      {"transformer_attention|num_heads=3|num_kv_heads=1|rotary=halves|qk_norm=true|window=2|extra_inputs="
       "lengths",
       {sequence, {3}},
       1},
      {"gather|axis=3", {row, row}, 1},
      {"gru|unit=3|reset_after=false", {sequence}},
      {"grucell|unit=5", {row, row}},
      {"layer_normalization|axis=3"},
      {"lstm|unit=3|bidirectional=true|return_sequences=true|dropout_rate=0.2", {sequence, {3}}, 1},
      {"lstmcell|unit=5", {row, row, row}},
      {"matmul", {image, {3, 4, 6, 2}}},
      {"mol_attention|unit=4|mol_k=5", {row, sequence, row}},
      {"multi_head_attention|num_heads=2", {sequence, sequence, sequence}},
      {"permute|direction=3,1,2"},
      {"pooling2d|pooling=max|pool_size=2,2|stride=2,2"},
      {"pooling2d|pooling=average|pool_size=3,3|padding=same"},
      {"pow|exponent=1.5"},
      {"preprocess_translate|random_translate=0.2"},
      {"reduce_mean|axis=2"},
      {"reduce_sum|axis=3"},
      {"reshape|target_shape=2:2:24"},
      {"rnn|unit=3", {sequence}},
      {"rnncell|unit=5", {row, row}},
      {"slice|axis=3|start_index=2|end_index=4"},
      {"split|axis=1|split_number=2"},
      {"upsample2d|upsample=bilinear|kernel_size=2,2"},
      {"weight|dim=2:3"},
      {"zoneout_lstmcell|unit=5|hidden_state_zoneout_rate=0.3", {row, row, row}},
  };
  for (const char* type : {"batch_normalization",
                           "cast",
                           "cos",
                           "flatten",
                           "identity",
                           "input",
                           "multiout",
                           "negative",
                           "output",
                           "position_embedding",
                           "positional_encoding",
                           "prelu",
                           "preprocess_flip",
                           "preprocess_l2norm",
                           "rectifier|negative_slope=0.1|max_value=6",
                           "rescale|scale=2|offset=1",
                           "rms_norm",
                           "rmsnorm",
                           "rotary_embedding",
                           "sin",
                           "sqrt",
                           "tan",
                           "transpose",
                           "zero_padding2d|padding=0,1,2,1"})
    cases.push_back({type});
  for (const char* type :
       {"add", "addition", "divide", "multiply", "subtract", "swiglu", "constant_derivative", "cross_sigmoid",
        "cross_softmax", "cross_tokens", "huber", "mse"})
    cases.push_back({type, {row, row}});
  return cases;
}

/// A layer, its inputs, and a random weighting of its outputs. All are the same in every dtype, up to
/// rounding.
class Trial {
 public:
  /// The inputs and the trained weights are first moved `nudge` along one random direction.
  Trial(const LayerCase& test, DType dtype, double nudge = 0) {
    std::shared_ptr<Layer> layer = conformance::fromText(createLayer, test.layer + "|name=tried");
    const bool isLoss = dynamic_cast<Loss*>(layer.get()) != nullptr && test.shapes.size() == 2;
    const Module module(layer, {.dtype = dtype});
    const Random random(5);
    Tensors inputs;
    for (const Dims& shape : test.shapes) {
      const bool holdsIds = inputs.size() == test.ids;
      inputs.push_back(holdsIds ? random.integers(1, 4, shape)
                                : cast(0.25 + random.uniform(shape, DType::bf16), dtype));
      if (!holdsIds) leaves.push_back(inputs.back().requireGrad());
    }
    const auto call = [&] { return isLoss ? Tensors{module.loss(inputs[0], inputs[1])} : module(inputs); };
    if (layer->getType() == "centroid_knn") module.loss(inputs[0] + 1, arange(3));
    call();
    for (const Parameter& parameter : module.parameters()) leaves.push_back(parameter.value);
    for (const Tensor& leaf : leaves) {
      const NoGrad noGrad;
      directions.push_back(random.normal(leaf.shape()));
      if (nudge != 0) leaf += nudge * cast(directions.back(), dtype);
    }
    loss = zeros({});
    for (const Tensor& y : call()) loss = loss + (y * random.uniform(y.shape())).sum();
  }

  double slope() const {
    if (!loss.requiresGrad()) return 0;
    double total = 0;
    const Tensors gradients = grad({loss}, leaves);
    for (size_t i = 0; i < leaves.size(); ++i) {
      EXPECT_EQ(gradients[i].type(), leaves[i].type());
      total += (gradients[i] * directions[i]).sum().item();
    }
    return total;
  }

  Tensors leaves;
  Tensors directions;
  Tensor loss;
};

TRESTLE_EAGERLY(Loops);

TEST(Loops, EveryLayerIsTried) {
  std::set<std::string> tried{"onnx"};  // It works only in a model; convert/onnx_test.py trains it.
  for (const LayerCase& test : layerCases()) tried.insert(test.layer.substr(0, test.layer.find('|')));
  for (const auto& entry : layerTypes().entries()) EXPECT_TRUE(tried.contains(entry.first)) << entry.first;
}

TEST(Loops, EveryLayerHasTheGradientOfFiniteDifferencesInF64) {
  for (const LayerCase& test : layerCases()) {
    SCOPED_TRACE(test.layer);
    // One rounds to f32, and the other's gradient is by definition not its loss's.
    if (test.layer == "cast" || test.layer == "constant_derivative") continue;
    constexpr double nudge = 1e-9;
    const double rise = (Trial(test, DType::f64, nudge).loss - Trial(test, DType::f64, -nudge).loss).item();
    // Pooling ties have no one slope.
    const double tolerance = test.layer.find("=max") != std::string::npos ? 3 : 1e-3;
    EXPECT_NEAR(Trial(test, DType::f64).slope(), rise / (2 * nudge), tolerance);
  }
}

TEST_P(Loops, EveryLayerWorksInEveryDtype) {
  const std::vector<LayerCase> cases = layerCases();
  const bool compiles = !Engine::Global().getRegisteredContext(engine()).isHost();
  for (size_t i = 0; i < cases.size(); ++i) {
    SCOPED_TRACE(cases[i].layer);
    std::optional<EngineScope> host("cpu");
    const Trial exact(cases[i], DType::f64);
    const double slope = exact.slope();
    host.reset();
    const std::vector<std::pair<DType, double>> all{
        {DType::f16, 0.02}, {DType::f32, 1e-4}, {DType::f64, 1e-5}};
    // Where kernels must be compiled, the layers with settings take the dtypes in turn.
    for (size_t k = 0; k < all.size(); ++k) {
      const auto [dtype, tolerance] = all[k];
      if (compiles && (k != i % all.size() || cases[i].layer.find('|') == std::string::npos)) continue;
      if (dtype == DType::f64 && !hasDoubles()) continue;
      const Trial trial(cases[i], dtype);
      EXPECT_NEAR(trial.loss.item(), exact.loss.item(), tolerance * (1 + std::abs(exact.loss.item())))
          << toString(dtype);
      EXPECT_NEAR(trial.slope(), slope, tolerance * (10 + std::abs(slope))) << toString(dtype);
    }
  }
}

const std::string clipped = "|clip_grad_by_norm=0.2";
const std::vector<std::string> network{
    "conv2d|name=c|input_shape=2:5:5|filters=4|kernel_size=3,3|weight_decay=0.1|disable_bias=true" + clipped,
    "batch_normalization|name=b|activation=tanh|flatten=true", "dropout|name=d|dropout_rate=0.3",
    "fully_connected|name=f|unit=3|weight_regularizer=l2norm|weight_regularizer_constant=0.05" + clipped,
    "cross_softmax|name=l|label_smoothing=0.1"};
const Array images = randomFloats({6, 2, 5, 5}, 1);
const Array classes({6}, std::vector<int64_t>{0, 2, 1, 1, 0, 2});

/// Every weight after four steps.
std::map<std::string, std::vector<float>> trainByHand(const std::string& optimizer, DType dtype,
                                                      bool compiled) {
  std::vector<Module> modules;
  for (const std::string& layer : network)
    modules.emplace_back(conformance::fromText(createLayer, layer), ModuleOptions{dtype, 9});
  const Descent descent(conformance::fromText(createOptimizer, optimizer));
  const auto step = [&](Tensor x, const Tensor& labels) {
    for (size_t i = 0; i + 1 < modules.size(); ++i) x = modules[i](x);
    modules.back().loss(x, labels).backward();
    descent.step(parametersOf(modules));
  };
  const auto fast = compile(step);
  const Tensor x = cast(tensor(images), dtype);
  for (int i = 0; i < 4; ++i) compiled ? fast(x, tensor(classes)) : step(x, tensor(classes));
  std::map<std::string, std::vector<float>> weights;
  for (size_t i = 0; i < modules.size(); ++i) {
    for (const auto& [name, weight] : modules[i].weights())
      weights["cbdfl"[i] + (":" + name)] = weight.toVector();
  }
  return weights;
}

TEST_P(Loops, EveryOptimizerTrainsAsInAModel) {
  for (const auto& entry : optimizerTypes().entries()) {
    if ((engine() != "cpu" && entry.first != "adam") || entry.first == "muon") continue;
    const std::string optimizer = entry.first + "|learning_rate=0.02|warmup_steps=3" +
                                  (entry.first == "sgd" ? "|momentum=0.9" : "|epsilon=0.01");
    const auto model = modelOf({"seed=9", "batch_size=6", "epochs=4"}, network);
    model->setOptimizer(conformance::fromText(createOptimizer, optimizer));
    std::shared_ptr<Dataset> data = createDataset({images}, {classes});
    data->setProperty({"shuffle=false"});
    model->setDataset(DatasetMode::train, data);
    model->train();
    for (const DType dtype : {DType::f32, DType::f64, DType::f16}) {
      if (dtype == DType::f64 && !hasDoubles()) continue;
      for (const bool compiled : {false, true}) {
        const auto weights = trainByHand(optimizer, dtype, compiled);
        EXPECT_EQ(weights.size(), model->weightNames().size());
        for (const auto& [name, values] : weights) {
          EXPECT_THAT(values, isNear(model->getWeight(name).toVector(), dtype == DType::f16 ? 2e-3F : 2e-5F))
              << optimizer << ' ' << name << ' ' << toString(dtype) << (compiled ? " compiled" : "");
        }
      }
    }
  }
}

TEST(Loops, SmallUpdatesOfHalvesAddUpAndAnAssignedWeightCounts) {
  const Tensor w = ones({1}, DType::f16).requireGrad();
  const Descent sgd("sgd", {"learning_rate=0.0001"});
  const auto descend = [&](int steps) {
    for (int i = 0; i < steps; ++i) {
      w.sum().backward();
      sgd.step({w});
    }
    return w.item();
  };
  EXPECT_NEAR(descend(100), 0.99, 1e-3);
  w.detach().assign(2);
  sgd.setRateFactor(100);
  EXPECT_NEAR(descend(1), 1.99, 1e-3);
  EXPECT_EQ(sgd.state({w})[0].item(), 101);
}

TEST(Loops, ACompiledFunctionNoticesTheMode) {
  const Module dropout("dropout", {"dropout_rate=0.5"});
  const auto drop = compile([&](const Tensor& x) { return dropout(x); });
  const Tensor x = ones({2, 50});
  EXPECT_NE(drop(x).toVector(), drop(x).toVector());
  dropout.setTraining(false);
  EXPECT_EQ(drop(x).toVector(), x.toVector());
}

TEST(Loops, LayersHaveSecondGradients) {
  const Module conv("conv2d", {"filters=2|kernel_size=2,2|activation=tanh"}, {.dtype = DType::f64});
  const Module norm("batch_normalization", {}, {.dtype = DType::f64});
  const Random random(2);
  const Tensor x = random.normal({3, 2, 4, 4}, DType::f64);
  const Tensor direction = random.normal(x.shape(), DType::f64);
  const auto penalty = [&](const Tensor& at) {
    return square(grad({cube(norm(conv(at.requireGrad()))).sum()}, {at}, {.createGraph = true})[0]).sum();
  };
  const double expected = (penalty(x + 1e-6 * direction) - penalty(x - 1e-6 * direction)).item() / 2e-6;
  const Tensor loss = penalty(x);
  EXPECT_NEAR((grad({loss}, {x})[0] * direction).sum().item(), expected, 1e-6 * std::abs(expected));
}

TEST(Loops, OutputsHaveTheAxesThatInputsHad) {
  EXPECT_EQ(Module("dropout", {"dropout_rate=0.5"})(ones({4})).shape(), (Dims{4}));
  EXPECT_EQ(Module("fully_connected", {"unit=3"})(ones({2, 5})).shape(), (Dims{2, 3}));
  EXPECT_EQ(Module("fully_connected", {"unit=3"})(ones({2, 1, 5})).shape(), (Dims{2, 1, 3}));
  EXPECT_EQ(Module("lstm", {"unit=3"})(ones({2, 4, 5})).shape(), (Dims{2, 3}));
  EXPECT_EQ(Module("embedding", {"in_dim=2|out_dim=3"})(ones({2, 4}, DType::i32)).shape(), (Dims{2, 4, 3}));
  EXPECT_EQ(Module("conv2d", {"filters=1|kernel_size=2,2"})(ones({2, 3, 4, 4})).shape(), (Dims{2, 1, 3, 3}));
}

TEST(Loops, AFrozenParameterWaitsUntilItIsThawed) {
  const Tensor a = zeros({1}).requireGrad();
  const Tensor b = zeros({1});
  const Descent sgd("sgd", {"learning_rate=1"});
  for (const bool trains : {false, true, false, true}) {
    (a + b.requireGrad(trains)).backward();
    sgd.step({a, b});
  }
  EXPECT_TRUE(holds(concat({a, b}), {-4, -2}));
}

TEST(Loops, MistakesAreNamed) {
  const Module dense("fully_connected", {"name=fc", "unit=3"});
  EXPECT_TRUE(refuses([&] { dense.parameters(); }, {"[fc]", "before its first call"}));
  const Tensor scores = dense(ones({2, 5}));
  EXPECT_TRUE(refuses([&] { dense(ones({2, 4})); }, {"[fc]", "1:1:4:3", "made as 1:1:5:3"}));
  EXPECT_TRUE(refuses([&] { dense(ones({2, 5}).on("reference")); }, {"[fc]", "on()"}));
  EXPECT_TRUE(refuses([&] { dense(Tensors{scores, scores}); }, {"cannot take 2 inputs"}));
  EXPECT_TRUE(refuses([&] { dense.loss(scores, scores); }, {"not a loss"}));
  EXPECT_TRUE(refuses([&] { Module("cross_softmax").loss(scores, tensor({0, 3})); }, {"is 3", "0 to 2"}));
  EXPECT_TRUE(refuses([&] { Module("mse").loss(scores, ones({2})); }, {"f32[2] does not fit f32[2, 3]"}));
  EXPECT_TRUE(refuses([&] { Module("fully_connected"); }, {"unit"}));
  EXPECT_TRUE(refuses([&] { Descent("sgd").step({scores}); }, {"requireGrad"}));
  EXPECT_TRUE(refuses([&] { Descent("sgd").step(parametersOf({dense, dense})); }, {"twice"}));
}

}  // namespace
}  // namespace trestle::test
