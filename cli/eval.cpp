#include <nlohmann/json.hpp>

#include "cli/models.h"
#include "model/evaluation.h"
#include "model/predict.h"

namespace trestle::cli {
namespace {

void printConfusion(const Confusion& confusion) {
  std::vector<std::vector<std::string>> rows{{"actual \\ predicted"}};
  for (size_t actual = 0; actual < confusion.classes.size(); ++actual) {
    rows[0].push_back(confusion.classes[actual]);
    rows.push_back({confusion.classes[actual]});
    for (const int64_t count : confusion.counts[actual]) rows.back().push_back(grouped(count));
  }
  printTable("l" + std::string(confusion.classes.size(), 'r'), rows);
}

}  // namespace

void eval(const Options& options) {
  const std::unique_ptr<Model> model = openTrainedModel(options);
  const DatasetMode mode = scoredSet(*model);
  const RunStats stats = model->evaluate(mode);
  if (!std::isfinite(stats.loss)) throw Error("the model cannot be scored");
  const Confusion confusion = options.confusion ? confusionMatrix(*model, mode) : Confusion{};
  if (options.json) {
    Json line = fieldsOf("", stats);
    if (options.confusion) line.update({{"classes", confusion.classes}, {"confusion", confusion.counts}});
    printJson(line);
  } else {
    print(fmt::format("{}  on {} samples", describe("", stats), grouped(stats.samples)));
    if (options.confusion) printConfusion(confusion);
  }
}

}  // namespace trestle::cli
