#include "model/quantize.h"

#include "engine/variable.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/index.h"
#include "graph/ops/reduce.h"
#include "graph/ops/shape.h"
#include "model/datasets.h"
#include "model/draft.h"
#include "model/quantizer.h"
#include "model/runner.h"
#include "tensor/evaluate.h"

namespace trestle {
namespace {

constexpr int64_t bins = 4096;

/// What one range has met.
struct Seen {
  double binWidth() const { return std::max((high - low) / bins, leastScale); }

  /// The squared error that `steps` steps from a to b would leave.
  double errorOf(double a, double b, double steps) const {
    const double step = (b - a) / steps;
    double error = 0;
    for (int64_t bin = 0; bin < bins; ++bin) {
      const double x = low + ((static_cast<double>(bin) + 0.5) * binWidth());
      const double outside = std::max({a - x, x - b, 0.0});
      error += counts[bin] * ((outside * outside) + (step * step / 12));
    }
    return error;
  }

  /// Draws in each end for as long as the finer steps gain more than the few values beyond it lose.
  void narrow(double steps) {
    std::array ends{low, high};
    for (const int side : {1, 0, 1}) {
      std::array next = ends;
      for (next[side] *= 0.97; errorOf(next[0], next[1], steps) < errorOf(ends[0], ends[1], steps);
           next[side] *= 0.97)
        ends = next;
    }
    std::tie(low, high) = std::pair(ends[0], ends[1]);
  }

  double low = 0;
  double high = 0;
  /// Without the zeros, which every grid has.
  std::vector<double> counts = std::vector<double>(bins);
};

class Calibration {
 public:
  Calibration(Model& model, const Samples& samples, int64_t most)
      : model_(model), samples_(samples), most_(most) {}

  void findEnds() {
    const auto ends = [](const Tensor& x, const Seen&) {
      return concat({reshape(min(x, allAxes(x.rank())), {1}), reshape(max(x, allAxes(x.rank())), {1})});
    };
    observe(ends, [&](const std::string& name, std::span<const float> found) {
      if (!std::isfinite(found[0]) || !std::isfinite(found[1]))
        throw InputError("{} meets NaN or infinite values; look for such values in the samples", name);
      seen[name].low = std::min<double>(seen[name].low, found[0]);
      seen[name].high = std::max<double>(seen[name].high, found[1]);
    });
  }

  void count() {
    const auto histogram = [](const Tensor& x, const Seen& own) {
      const auto binOf = [&](Scalar value) {
        return select(equal(value, 0), -1, minimum((value - own.low) * (1 / own.binWidth()), bins - 1));
      };
      const Tensor places = reshape(mapAs({DType::i64, x.shape()}, binOf, x), {x.count()});
      return scatterAdd(full({DType::f32, places.shape()}, 1), places, 0, bins);
    };
    observe(histogram, [&](const std::string& name, std::span<const float> found) {
      std::ranges::transform(seen[name].counts, found, seen[name].counts.begin(), std::plus());
    });
  }

  std::map<std::string, Seen> seen;

 private:
  /// Runs the samples with no activation rounded, and hands over what `measure` makes of each that would be.
  void observe(Tensor (*measure)(const Tensor&, const Seen&),
               const std::function<void(const std::string& range, std::span<const float>)>& use) {
    Runner& runner = model_.runner();
    std::vector<Column> columns = normalized(model_, samples_.columns());
    columns.resize(runner.network.inputFields().size());
    Loader loader(samples_, {.batchSize = std::min(*model_.batchSize, most_),
                             .shuffle = true,
                             .seed = static_cast<uint64_t>(*model_.seed)});
    Program program;
    std::vector<Quantizer::Point> points;
    std::optional<Plan> plan;
    const Batch* batch = nullptr;
    for (int64_t done = 0; done < most_ && (batch = loader.next()) != nullptr; done += batch->size) {
      if (!plan || batch->size != program.inputs[0].size(0)) {
        const SiteScope home(runner.network.home());
        program = {};
        const Trace trace = runner.network.trace(
            receiveInputs(program, runner.network, {batch->size, columns}, false), false);
        for (const auto& entry : trace.updates) program.updates.push_back(entry.second);
        points = runner.network.quantizer()->points(trace);
        for (const auto& [name, x] : points) {
          const SiteScope scope(x.node().site);
          program.outputs.push_back(measure(x, seen[name]));
        }
        plan.emplace(runner.runtime, program);
      }
      for (size_t i = 0; i < columns.size(); ++i) plan->feed(i, batch->columns[i]);
      plan->run();
      for (size_t i = 0; i < points.size(); ++i)
        use(points[i].range, fetch(*plan, i, program.outputs[i].type()).values<float>());
    }
    runner.checkData();
  }

  Model& model_;
  const Samples& samples_;
  int64_t most_;
};

}  // namespace

std::unique_ptr<Model> withQuantization(Model& model, const std::vector<std::string>& keys) {
  Draft draft(model);
  for (const Setting& setting : parseSettings(keys)) draft.settings().set(setting);
  return draft.build();
}

void calibrate(Model& model, const Samples& samples, int64_t most) {
  if (most < 1 || samples.size() < 1) throw InputError("calibration needs at least one sample");
  model.exchangeWeights();
  Runner& runner = model.runner();
  const Quantizer* quantizer = runner.network.quantizer();
  if (quantizer == nullptr || quantizer->ranges().empty()) return;
  Calibration calibration(model, samples, most);
  calibration.findEnds();
  // Floats lose nothing to a wide range.
  const bool narrows = !isFloat(quantizer->dtype());
  if (narrows) calibration.count();
  for (auto& [name, seen] : calibration.seen) {
    if (narrows) seen.narrow(UINT8_MAX);
    runner.write(*quantizer->ranges().at(name), Array({3}, std::vector{seen.low, seen.high, 1.0}));
  }
}

void calibrate(Model& model, int64_t most) {
  calibrate(model, *openSamples(model, DatasetMode::train), most);
}

std::unique_ptr<Model> packWeights(Model& model) {
  const Quantizer* quantizer = model.runner().network.quantizer();
  Draft draft(model);
  for (const auto& [weight, values] : draft.values) {
    if (const Coding* coding = quantizer != nullptr ? quantizer->codingOf(*weight) : nullptr) {
      const CodedWeight* held = quantizer->codesOf(*weight);
      draft.codes.emplace(weight, held != nullptr ? *held : CodedWeight::encode(values, *coding));
    }
  }
  if (draft.codes.empty()) {
    throw InputError(
        "the model has no weight to quantise: quantize_weights must name a type, and there must be an fp32 "
        "matrix, "
        "filter or table");
  }
  return draft.build();
}

int64_t weightBytes(Model& model) {
  const Network& network = model.runner().network;
  int64_t bytes = 0;
  for (const Weight* weight : network.weights()) {
    const CodedWeight* codes = network.codesOf(*weight);
    bytes += codes != nullptr ? codes->bytes() : weight->variable->type.bytes();
  }
  return bytes;
}

}  // namespace trestle
