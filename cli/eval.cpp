#include <nlohmann/json.hpp>

#include "cli/models.h"
#include "model/datasets.h"

namespace trestle::cli {

void eval(const Options& options) {
  const std::unique_ptr<Model> model = openTrainedModel(options);
  const bool validates = !hasSamples(*model, DatasetMode::test) && hasSamples(*model, DatasetMode::valid);
  const RunStats stats = model->evaluate(validates ? DatasetMode::valid : DatasetMode::test);
  if (!std::isfinite(stats.loss)) throw Error("the model cannot be scored");
  if (options.json) {
    printJson(fieldsOf("", stats));
  } else {
    print(fmt::format("{}  on {} samples", describe("", stats), grouped(stats.samples)));
  }
}

}  // namespace trestle::cli
